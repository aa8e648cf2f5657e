"""Gives a linear, or a module of experts, a quantized weight in place of its own, and the route that multiplies it.

The module stays the same object, so hooks, adapters and other references to it keep working.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cutlass_ops.hf.checkpoints import install
from cutlass_ops.hf.formats import FORMAT, experts_route
from cutlass_ops.hf.routes import LayoutError, LinearRoute, PackedRoute, Projection, Scheme
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.pack import pack_weight, share_an_order, stack_weights

EXPERT_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
_KEPT_ATTRIBUTES = {*vars(nn.Module()), "_hf_hook", "_is_hf_initialized"}


@dataclass(frozen=True)
class Scaled:
    """An 8-bit `[N, K]` weight, or a stack of them, whose inputs are quantized too."""

    values: Tensor
    scale: Tensor
    scheme: Scheme
    input_scale: Tensor | None = None  # if it is static
    input_bound: Tensor | None = None


class Quantized(NamedTuple):
    format: str  # as users see it in a summary
    weight: PackedWeight | Scaled


def linear_sizes(layer: Any) -> tuple[int, int] | None:
    """Returns N and K of a module that only multiplies by its weight and adds its bias, and None for any other."""
    kind = type(layer)
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return layer.nf, layer.nx
    if isinstance(layer, nn.Linear) and (kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"):
        return layer.out_features, layer.in_features
    return None


def has_experts(layer: nn.Module) -> bool:
    """Returns whether it is a stack of experts with transformers' common interface, and does no more than ours."""
    return hasattr(layer, "is_concatenated") and not getattr(layer, "has_post_expert_norm", False)


def set_linear(layer: Any, quantized: Quantized) -> None:
    """Makes the layer an `nn.Linear` with this weight. It keeps its bias and its hooks."""
    weight, bias = quantized.weight, getattr(layer, "bias", None)
    n, k = weight.shape[::-1] if isinstance(weight, PackedWeight) else weight.values.shape
    if type(layer) is not nn.Linear or hasattr(layer, "quantization_scheme"):  # Another package's state goes.
        kept = _KEPT_ATTRIBUTES | ({"forward"} if hasattr(layer, "_hf_hook") else set())
        for name in vars(layer).keys() - kept:
            del vars(layer)[name]
    for held in (layer._parameters, layer._buffers, layer._modules, layer._non_persistent_buffers_set):
        held.clear()
    layer.__class__ = nn.Linear
    layer.in_features, layer.out_features = k, n
    layer.register_parameter("bias", bias if bias is None or isinstance(bias, nn.Parameter) else _frozen(bias))
    setattr(layer, FORMAT, quantized.format)
    if isinstance(weight, PackedWeight):
        layer.weight = weight
        install(layer, PackedRoute())
        return
    names = _set_scaled(layer, "weight", "input_scale", weight)
    if weight.input_bound is not None:
        layer.register_buffer("input_scale_ub", weight.input_bound, persistent=False)
    route = LinearRoute(weight.scheme, *names, None if weight.input_bound is None else "input_scale_ub")
    route.check(layer)
    install(layer, route)


def set_experts(layer: Any, stacks: Mapping[str, Quantized]) -> None:
    """`stacks` are by the names of the layer's projections. One that is not among them stays as it is."""

    def projection(name: str) -> Projection:
        if name not in stacks:
            return Projection(None, name)
        weight = stacks[name].weight
        delattr(layer, name)
        if isinstance(weight, PackedWeight):
            setattr(layer, name, weight)
            return Projection(None, name)
        result = Projection(weight.scheme, *_set_scaled(layer, name, f"{name}_input_scale", weight))
        result.check(layer)
        return result

    up, down = projection("gate_up_proj" if layer.has_gate else "up_proj"), projection("down_proj")
    setattr(layer, FORMAT, next(iter(stacks.values())).format)
    install(layer, experts_route(layer, up, down))


def stacked(experts: Sequence[Sequence[Quantized]]) -> Quantized:
    """Stacks experts. Each is one weight, or its gate and up projections, which are joined along N."""
    formats = {part.format for expert in experts for part in expert}
    if len(formats) > 1:
        raise LayoutError(f"its experts differ in format: {', '.join(sorted(formats))}")
    weights: list[list[Any]] = [[part.weight for part in expert] for expert in experts]
    name, first = formats.pop(), weights[0][0]
    if isinstance(first, Scaled) and first.values.dtype != torch.int8:
        return Quantized(name, _stacked_fp8(weights))
    if isinstance(first, Scaled):  # No grouped kernel takes int8 inputs.
        weights, name = (
            [list(map(_weight_only, expert)) for expert in weights],
            f"{name}, with its inputs left in 16 bits",
        )
    if not all(map(share_an_order, weights)):
        raise LayoutError("an expert's gate and up projections are in different act-orders, though they share an input")
    return Quantized(name, stack_weights(weights))


def _weight_only(weight: Scaled) -> PackedWeight:
    return pack_weight(weight.values.T, weight.scale.reshape(1, -1).expand(1, len(weight.values)), bits=8)


def _stacked_fp8(experts: list[list[Scaled]]) -> Scaled:
    first, parts = experts[0][0], [part for expert in experts for part in expert]
    (n, k), scheme = first.values.shape, first.scheme
    if first.input_bound is not None:
        raise LayoutError("its experts have a bound on their inputs, which is read only for linears")
    if scheme.weights != "block":
        scheme = replace(scheme, weights="row", inputs="row")
    elif len(experts[0]) > 1 and n % BLOCK:
        raise LayoutError(f"its gate has {n} rows, which is not a multiple of a block of {BLOCK}")
    scales = torch.cat([x.scale if scheme.weights == "block" else x.scale.reshape(-1, 1).expand(n, 1) for x in parts])
    values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(first.values.dtype)
    static = [part.input_scale.reshape(()) for part in parts if part.input_scale is not None]
    # The gate and up share their input, so the scale that clips neither serves both.
    input_scale = torch.stack(static).view(len(experts), -1).amax(1) if static else None
    return Scaled(values.view(len(experts), -1, k), scales.unflatten(0, (len(experts), -1)), scheme, input_scale)


def _set_scaled(layer: nn.Module, name: str, input_name: str, weight: Scaled) -> tuple[str, str, str | None]:
    """Returns the names that the weight, its scale and its input's scale now have."""
    layer.register_parameter(name, _frozen(weight.values))
    layer.register_parameter(f"{name}_scale", _frozen(weight.scale.float()))
    if weight.input_scale is None:
        return name, f"{name}_scale", None
    layer.register_parameter(input_name, _frozen(weight.input_scale.float()))
    return name, f"{name}_scale", input_name


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
