"""`prepare`: points the quantized layers of a loaded model at our ops."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.quantizers.quantizer_fbgemm_fp8 import FbgemmFp8HfQuantizer

from cutlass_ops.hf import adapters
from cutlass_ops.hf.formats import COMPRESSED_TENSORS, identify
from cutlass_ops.hf.routes import LayoutError, Route

METHOD = "cutlass_ops"  # the `quant_method` of a model whose quantized layers we made
_KNOWN_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "torchao", METHOD)


@dataclass
class Prepared:
    """By a layer's name: the format of each that was changed, and why each other quantized one was left.

    The name "" stands for the model itself.
    """

    changed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{len(self.changed)} changed, {len(self.skipped)} skipped"]
        for verb, layers in (("changed", self.changed), ("skipped", self.skipped)):
            lines += [f"  {verb} {count}: {what}" for what, count in Counter(layers.values()).items()]
        return "\n".join(lines)


class _CompilableFbgemmQuantizer(FbgemmFp8HfQuantizer):
    is_compileable = True


def prepare(model: nn.Module) -> Prepared:
    """Makes the FP8 and int8 linears and experts of `model` run on our ops, for inference, and says which.

    It works in place, and leaves the parameters and the state dict as they are. A layer reads them at every call, so
    they may be changed or replaced afterwards.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    layers = dict(model.named_modules())
    routes, report = _read(layers)
    _settle_decompression(layers, report)
    for name in report.changed:
        install(layers[name], routes[name])
        parent, _, attribute = name.rpartition(".")
        adapters.adopt(layers[parent], attribute, layers[name])

    quantizer: Any = getattr(model, "hf_quantizer", None)
    if type(quantizer) is FbgemmFp8HfQuantizer and not report.skipped:
        quantizer.__class__ = _CompilableFbgemmQuantizer
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    if method is not None and method not in _KNOWN_METHODS:
        report.skipped[""] = f"{getattr(method, 'value', method)}: not a format that prepare knows"
    return report


def _read(layers: dict[str, nn.Module]) -> tuple[dict[str, Route], Prepared]:
    routes, report = {}, Prepared()
    for name, layer in layers.items():
        tensors = list(layer.parameters(recurse=False))
        found = identify(layer)
        if found is None:
            if any(tensor.element_size() == 1 or not tensor.is_floating_point() for tensor in tensors):
                report.skipped[name] = f"{type(layer).__name__}: not a layer that prepare knows"
            continue
        format_name, reader = found
        try:
            _check_are_local(tensors)
            routes[name] = reader(layer)
            report.changed[name] = format_name
        except LayoutError as reason:
            report.skipped[name] = f"{format_name}: {reason}"
    return routes, report


def _check_are_local(tensors: list[nn.Parameter]) -> None:
    if any(tensor.is_meta for tensor in tensors):
        raise LayoutError("it is offloaded")
    if any(isinstance(tensor, DTensor) for tensor in tensors):
        raise LayoutError("it is sharded")


def _settle_decompression(layers: dict[str, Any], report: Prepared) -> None:
    """At the first forward, a hook of compressed-tensors widens every weight. It must go, or nothing may change."""
    ours = [name for name, format_name in report.changed.items() if format_name.startswith(COMPRESSED_TENSORS)]
    owners = [layer for layer in layers.values() if "ct_decompress_hook" in vars(layer)]
    if not ours or not owners:
        return
    for left in report.skipped:
        if getattr(getattr(layers[left], "quantization_scheme", None), "weights", None) is not None:
            for name in ours:
                del report.changed[name]
                report.skipped[name] = f"{COMPRESSED_TENSORS}: {left} needs the whole model decompressed"
            return
    for owner in owners:
        vars(owner).pop("ct_decompress_hook").remove()


def install(layer: Any, route: Route) -> None:
    """Makes the layer run the route in place of its own forward."""
    routed = _Routed(layer)
    layer.cutlass_ops, layer._apply = route, routed.apply
    # On a model that spans devices, accelerate has wrapped the forward to move its inputs.
    setattr(layer, "_old_forward" if hasattr(layer, "_hf_hook") else "forward", routed.forward)


class _Routed:
    """The methods that a prepared layer has in place of its own.

    Dynamo guards any forward but a bound method by identity, so that no two layers could share compiled code. A
    function bound to the layer itself would not survive pickling.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self.layer.cutlass_ops.forward(self.layer, *args, **kwargs)

    def apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Moves or casts the layer. 8-bit weights and their scales keep their dtypes.

        Widened, a weight would pass for a plain one, and lose its scale.
        """
        layer = self.layer
        own = {name: x for name, x in (layer._parameters | layer._buffers).items() if x is not None}
        is_quantized = any(x.dtype.itemsize == 1 for x in own.values())
        kept = {id(x) for name, x in own.items() if is_quantized and (x.dtype.itemsize == 1 or "scale" in name)}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in kept and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return type(layer)._apply(layer, convert, recurse)
