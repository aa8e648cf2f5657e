"""Repacks the weight-only layers of a model that another package has already loaded."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cutlass_ops.hf import adapters
from cutlass_ops.hf.layers import Quantized, linear_sizes, set_linear
from cutlass_ops.hf.loading import torchao_int4
from cutlass_ops.hf.loading.quantizer import mark_as_ours
from cutlass_ops.hf.loading.readers import compressed_tensors, gptq, method_of, reader_for
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer, naming
from cutlass_ops.hf.routes import LayoutError
from cutlass_ops.ops.checks import HALF
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.checkpoints import GPTQ_FORMATS

_PROBE_ROWS, _PROBE_TOLERANCE = 4, 2**-6


def repack(model: Any) -> str | None:
    """Gives the layers packed weights, one at a time and in place. Returns why any such layer was left, or None."""
    modules = dict(model.named_modules())
    try:
        for name, quantized in _layers(model, modules):
            mark_as_ours(model)
            set_linear(modules[name], quantized)
            parent, _, attribute = name.rpartition(".")
            adapters.adopt(modules[parent], attribute, modules[name])
    except ValueError as error:
        return str(error)
    return None


def _layers(model: Any, modules: dict[str, Any]) -> Iterator[tuple[str, Quantized]]:
    config = getattr(model.config, "quantization_config", None)
    settings = None if config is None else Settings(config.to_dict() if hasattr(config, "to_dict") else config)
    if settings is not None and method_of(settings) == "compressed-tensors":
        return _compressed_layers(modules, settings, model.dtype)
    if settings is not None and method_of(settings) in ("gptq", "awq"):
        return _probed_layers(modules, settings, model.dtype)
    return torchao_int4.layers(modules)  # `quantize_` leaves no config.


def _compressed_layers(
    modules: dict[str, Any], settings: Settings, dtype: torch.dtype
) -> Iterator[tuple[str, Quantized]]:
    """The package widens all its layers at the first forward, or none. So all are read before any is changed."""
    schemes = {name: scheme for name, x in modules.items() if (scheme := getattr(x, "quantization_scheme", None))}
    layers = {name: modules[name] for name, scheme in schemes.items() if scheme.weights is not None}
    owners = [module for module in modules.values() if "ct_decompress_hook" in vars(module)]
    if not owners or all(schemes[name].input_activations and hasattr(x, "weight") for name, x in layers.items()):
        return  # It is widened already, or `prepare` takes it as it is.
    reader_for(settings)
    _check_dtype(dtype)

    def read(name: str) -> Quantized:
        with naming(name):
            if (sizes := linear_sizes(layers[name])) is None:
                raise LayoutError(f"it is a quantized {type(layers[name]).__name__}")
            group = compressed_tensors.group_of(Settings(schemes[name].model_dump(mode="json"), "its scheme"))
            assert group is not None  # Its scheme has weights.
            return _read(name, layers[name], sizes, partial(compressed_tensors.read, group=group))

    for name in layers:
        read(name)
    for owner in owners:
        vars(owner).pop("ct_decompress_hook").remove()
    yield from ((name, read(name)) for name in layers)


def _probed_layers(modules: dict[str, Any], settings: Settings, dtype: torch.dtype) -> Iterator[tuple[str, Quantized]]:
    """A backend may rearrange a checkpoint's tensors under the same names. A reading must give the layer's output."""
    layers = {name: x for name, x in modules.items() if "qweight" in x._buffers | x._parameters}
    readers = [reader_for(settings)]
    if method_of(settings) == "gptq":  # Loading may have converted one version to the other.
        readers = [gptq.reader(settings, version) for version in GPTQ_FORMATS]
    for name, layer in layers.items():
        _check_dtype(dtype)
        yield name, _probed(name, layer, readers, dtype)


def _probed(name: str, layer: Any, readers: list[Reader], dtype: torch.dtype) -> Quantized:
    n, k = (getattr(layer, f"{side}_features", None) or getattr(layer, f"{side}features", 0) for side in ("out", "in"))
    for reader in readers:
        with suppress(ValueError):
            quantized = _read(name, layer, (n, k), reader)
            if isinstance(quantized.weight, PackedWeight) and _computes(layer, quantized.weight, dtype):
                return quantized
    raise ValueError(
        f"{type(layer).__name__} does not hold its weight as the checkpoint did; load the model with "
        "cutlass_ops.hf.from_pretrained"
    )


@torch.no_grad()
def _computes(layer: Any, weight: PackedWeight, dtype: torch.dtype) -> bool:
    x = torch.randn(_PROBE_ROWS, weight.k, generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)
    product = x.float() @ weight.dequantize()
    bias = 0 if getattr(layer, "bias", None) is None else layer.bias.float()
    rounding = (product + bias).norm() * torch.finfo(dtype).eps
    return bool((layer.forward(x).float() - bias - product).norm() <= _PROBE_TOLERANCE * product.norm() + rounding)


def _read(name: str, layer: nn.Module, sizes: tuple[int, int], reader: Reader) -> Quantized:
    tensors: dict[str, Tensor] = {key: x for key, x in layer.state_dict().items() if key != "bias"}
    if any(x.is_meta or isinstance(x, DTensor) for x in tensors.values()) or hasattr(layer, "_original_forward_func"):
        raise LayoutError("it is offloaded or sharded")
    device = max(tensors.values(), key=Tensor.numel).device
    return StoredLayer([name], *sizes, tensors, device).read(reader)


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in HALF:
        raise ValueError(f"the model is in {dtype}, and packed weights need bf16 or fp16")
