"""Quantizes the linears and experts of a loaded model, a layer at a time and without calibration."""

import dis
import functools
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from cutlass_ops.hf import adapters
from cutlass_ops.hf.checkpoints import Prepared
from cutlass_ops.hf.formats import identify
from cutlass_ops.hf.layers import (
    EXPERT_PROJECTIONS,
    Quantized,
    Scaled,
    has_experts,
    linear_sizes,
    set_experts,
    set_linear,
    stacked,
)
from cutlass_ops.hf.loading.quantizer import mark_as_ours
from cutlass_ops.hf.routes import Scheme
from cutlass_ops.ops.checks import HALF, either
from cutlass_ops.ops.packed_layout import GROUP_SIZES
from cutlass_ops.packing.linear import round_to_nearest

CHOICES = ("fp8", "int8", "int4")
_E4M3 = torch.float8_e4m3fn


def check_choice(weights: object) -> None:
    if weights is not None and weights not in CHOICES:
        raise ValueError(f"weights is {weights!r}; it must be None, {either([repr(each) for each in CHOICES])}")


@torch.no_grad()
def quantize_weights(model: Any, weights: str, device: str | None = None) -> Prepared:
    """Quantizes the decoder's layers in place, and says which. With a `device`, each weight first moves there.

    The embedding, the head, routers and adapters stay as they are. Nothing is changed if it raises `ValueError`.
    """
    modules, report = dict(model.named_modules()), Prepared()
    chosen = []
    for name in candidates(model, modules):
        if reason := why_left(name, modules, weights):
            report.skipped[name] = reason
            continue
        chosen.append(name)
        for weight in weights_of(modules[name]).values():
            if weight.dtype not in HALF:
                raise ValueError(f"{name} is in {weight.dtype}; to quantize it, the model must be in bf16 or fp16")
            if not torch.stack(weight.aminmax()).isfinite().all():
                raise ValueError(f"{name} has a weight that is NaN or infinite; it must be finite")
    for name in chosen:
        mark_as_ours(model)
        report.changed[name] = _quantize_layer(modules[name], weights, device)
        parent, _, attribute = name.rpartition(".")
        adapters.adopt(modules[parent], attribute, modules[name])
    return report


def why_none_changed(report: Prepared) -> str | None:
    return None if report.changed else "; ".join(dict.fromkeys(report.skipped.values())) or "it has no list of layers"


def candidates(model: Any, modules: dict[str, Any]) -> Iterator[str]:
    """Yields the linears and experts within the decoder's lists of layers, less routers and adapters."""
    lists = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    inside = {module for each in lists for module in each.modules()}
    for wrapper in (each for each in modules.values() if hasattr(each, "base_layer")):
        inside -= set(wrapper.modules()) - set(wrapper.base_layer.modules())
    for name, module in modules.items():
        is_router = "router" in name or hasattr(modules[name.removesuffix(".base_layer").rpartition(".")[0]], "experts")
        is_stack = name.endswith("experts") and any(x.ndim == 3 for x in module.parameters(recurse=False))
        if module in inside and (is_stack or has_experts(module) or (_is_linear(module) and not is_router)):
            yield name


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or linear_sizes(module) is not None


def why_left(name: str, modules: dict[str, Any], weights: str) -> str | None:
    layer = modules[name]
    if identify(layer) is not None:
        return "it is quantized already"
    if not (has_experts(layer) or linear_sizes(layer)) or ("forward" in vars(layer) and not hasattr(layer, "_hf_hook")):
        return f"{type(layer).__name__} has a forward of its own"
    own = weights_of(layer).values()
    if not own or (linear_sizes(layer) and layer.state_dict().keys() - {"weight", "bias"}):
        return "it has other tensors than a weight and a bias"
    if any(weight.is_meta or isinstance(weight, DTensor) for weight in own):
        return "it is offloaded or sharded"
    path = name.removesuffix(".base_layer").split(".")
    owners: list[Any] = [type(modules[".".join(path[:depth])]) for depth in range(len(path))]
    if any(path[-1] in _weights_read_by(owner) for owner in owners):
        return "the model reads its weight directly"
    if weights == "int4" and any(weight.shape[-1] % min(GROUP_SIZES) for weight in own):
        return f"its rows do not make groups of {min(GROUP_SIZES)}"
    return None


@functools.cache
def _weights_read_by(kind: type) -> frozenset[str]:
    """Returns each `name` for which a method of the class has `.name.weight`, other than to initialize it."""
    bases = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    methods = [x for base in bases for name, x in vars(base).items() if inspect.isfunction(x) and "init" not in name]
    steps = [step for method in methods for step in dis.get_instructions(inspect.unwrap(method))]
    return frozenset(
        owner.argval for owner, step in pairwise(steps) if owner.opname == "LOAD_ATTR" and step.argval == "weight"
    )


def weights_of(layer: Any) -> dict[str, Tensor]:
    """Returns a layer's weights by name, as `[N, K]` or `[G, N, K]`."""
    is_transposed = getattr(layer, "is_transposed", False) or type(layer).__name__ == "Conv1D"
    held = {name: x for name, x in layer._parameters.items() if name in ("weight", *EXPERT_PROJECTIONS)}
    return {name: x.mT if is_transposed else x for name, x in held.items() if x is not None}


def _quantize_layer(layer: Any, weights: str, device: str | None) -> str:
    """Returns the name of the layer's new format."""
    if not has_experts(layer):
        set_linear(layer, quantized := quantize_matrix(weights_of(layer)["weight"].to(device), weights))
        return quantized.format
    stacks = {
        name: stacked([[quantize_matrix(expert.to(device), weights)] for expert in stack])
        for name, stack in weights_of(layer).items()
    }
    set_experts(layer, stacks)
    return stacks["down_proj"].format


def quantize_matrix(weight: Tensor, weights: str) -> Quantized:
    if weights == "fp8":
        largest = torch.finfo(_E4M3).max
        scale = weight.abs().amax(1, keepdim=True).float() / largest
        scale = scale.where(scale > 0, 1)
        values = (weight / scale).clamp_(-largest, largest).to(_E4M3).contiguous()
        return Quantized("FP8 by row, with FP8 inputs", Scaled(values, scale, Scheme("row", "row")))
    if weights == "int8":
        return Quantized("int8 by row", round_to_nearest(weight.T, 8, 1, symmetric=True))
    size = max(size for size in GROUP_SIZES if weight.shape[1] % size == 0)
    return Quantized(
        f"int4 in groups of {size}", round_to_nearest(weight.T, 4, weight.shape[1] // size, symmetric=False)
    )
