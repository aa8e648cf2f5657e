"""What a prepared layer runs.

A route holds no tensor. It knows the names of the layer's weights and scales, and reads them at every call.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cutlass_ops
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.ops import fusable
from cutlass_ops.ops.checks import FP8
from cutlass_ops.ops.grouped.act_order import in_stored_order
from cutlass_ops.ops.grouped.gate import gate_arguments
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.ops.scales import block_count
from cutlass_ops.packing.linear import packed_linear

_SILUS = ("SiLU", "SiLUActivation")


class LayoutError(ValueError):
    """A layer is stored in a way that no route takes. The message is the reason that the user sees."""


class Route(Protocol):
    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Tensor: ...


@dataclass(frozen=True)
class Scheme:
    """How a layer's operands are scaled. A granularity is "tensor", "row" or "block"."""

    weights: str
    inputs: str
    dtype: torch.dtype = torch.float8_e4m3fn  # of the quantized inputs
    fast_accum: bool = False

    def check(self, weight: Tensor, weight_scale: Tensor) -> None:
        self.check_operands(weight.dtype)
        _arranged(weight_scale, weight, self.weights)

    def check_operands(self, weight: torch.dtype) -> None:
        if weight not in (FP8 if self.dtype in FP8 else (torch.int8,)):
            raise LayoutError(f"its weight is {weight}, and its inputs would be {self.dtype}")
        if (self.weights == "block") != (self.inputs == "block"):
            raise LayoutError(f"its weight is scaled by {self.weights}, but its inputs by {self.inputs}")
        if self.weights == "block" and self.dtype not in FP8:
            raise LayoutError("it has int8 in blocks")


@dataclass(frozen=True)
class Projection:
    """The names, in its layer, of a `[N, K]` weight or a stack `[G, N, K]`, and of its scales."""

    scheme: Any  # a `Scheme`, or None if the weight is packed or plain
    weight: str
    weight_scale: str = ""
    input_scale: str | None = None  # if it is static

    def check(self, layer: nn.Module) -> None:
        weight = getattr(layer, self.weight)
        self.scheme.check(weight, getattr(layer, self.weight_scale))
        if self.input_scale is not None:
            scale = getattr(layer, self.input_scale).float()
            if scale.numel() != weight.shape[:-2].numel():
                raise LayoutError(f"its input scale is {list(scale.shape)}, not one value a matrix")
            if not (scale.isfinite() & (scale > 0)).all():
                raise LayoutError("its input scale is not a positive number; it may be missing from the checkpoint")

    def static_scale(self, layer: nn.Module) -> Tensor | None:
        return None if self.input_scale is None else getattr(layer, self.input_scale).detach().float().flatten()


@dataclass(frozen=True)
class LinearRoute(Projection):
    input_bound: str | None = None  # names a bound on the inputs' magnitude

    def forward(self, layer: Any, input: Tensor) -> Tensor:
        weight = getattr(layer, self.weight)
        if weight.dtype.itemsize > 1:  # A plain weight has replaced the quantized one.
            return F.linear(input, weight, layer.bias)
        if self.input_bound is not None:
            bound = getattr(layer, self.input_bound).to(input.dtype)
            input = input.clamp(-bound, bound)
        weight_scale = getattr(layer, self.weight_scale)
        return scaled_linear(input, weight, weight_scale, layer.bias, self.scheme, self.static_scale(layer))


@dataclass(frozen=True)
class PackedRoute:
    """A linear whose `weight` is a `PackedWeight`."""

    def forward(self, layer: Any, input: Tensor) -> Tensor:
        multiply = packed_linear if isinstance(layer.weight, PackedWeight) else F.linear
        return multiply(input, layer.weight, layer.bias)


@dataclass(frozen=True)
class ExpertsRoute:
    """Two grouped matmuls over the (token, choice) pairs, sorted by expert."""

    up: Projection
    down: Projection
    gate: Gate | None = None  # what the layer's own was found to be, if the first matmul can apply it
    gate_settings: tuple[tuple[str, Any], ...] = ()  # under which it was

    def fused_gate(self, layer: Any) -> Gate | None:
        activation = getattr(layer, "act_fn", None)
        if self.gate is None or (self.gate.alpha is None and type(activation).__name__ not in _SILUS):
            return None
        if isinstance(activation, nn.Module) and (activation._forward_hooks or activation._forward_pre_hooks):
            return None
        return self.gate if all(getattr(layer, name) == setting for name, setting in self.gate_settings) else None

    def forward(self, layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count = layer.down_proj.shape[0]
        experts, order = top_k_index.flatten().sort()
        offs = _offsets(experts, count)

        def project(projection: Projection, x: Tensor, gather: Tensor | None, **fused: Any) -> Any:
            weight, scheme = getattr(layer, projection.weight), projection.scheme
            fused["bias"] = getattr(layer, f"{projection.weight}_bias", None)
            if isinstance(weight, PackedWeight):
                if not torch.compiler.is_compiling():
                    return cutlass_ops.grouped_mm(x, weight, offs, gather=gather, **fused)
                if weight.permutation is not None:
                    x, gather = in_stored_order(x, weight.permutation, offs, gather), None
                return fusable.GROUPED_MIXED_MM(x, *weight.operand, offs, gather=gather, **fused)
            if weight.dtype.itemsize > 1:  # It was left plain, or a plain one has replaced it.
                b = weight if getattr(layer, "is_transposed", False) else weight.mT
                return cutlass_ops.grouped_mm(x, b, offs, gather=gather, **fused)
            static_scale = projection.static_scale(layer)
            if static_scale is not None:
                # Each expert has its own scale, so a token is quantized once for each. An expert numbered past the
                # last one stands for none, and its rows come out zero.
                x, gather = x if gather is None else x[gather], None
                static_scale = static_scale[experts.clamp(max=count - 1), None]
            rows, scale = _quantize(x, scheme, static_scale)
            return (fusable.GROUPED_MM if torch.compiler.is_compiling() else cutlass_ops.grouped_mm)(
                rows,
                weight.mT,
                offs,
                scale_a=scale if scheme.inputs == "block" else scale[:, 0],
                scale_b=_arranged(getattr(layer, projection.weight_scale), weight, scheme.weights),
                gather=gather,
                out_dtype=hidden_states.dtype,
                **fused,
            )

        tokens = order // top_k_index.shape[1]
        if gate := self.fused_gate(layer):
            inner = project(self.up, hidden_states, tokens, activation="silu", gated=True, **gate_arguments(gate))
        else:
            inner = (layer._apply_gate if layer.has_gate else layer.act_fn)(project(self.up, hidden_states, tokens))
        out = project(self.down, inner, None, row_weight=top_k_weights.flatten()[order])
        places = torch.empty_like(order).index_put_((order,), torch.arange(order.shape[0], device=order.device))
        return out[places].unflatten(0, top_k_index.shape).sum(1)


def _offsets(sorted_ids: Tensor, count: int) -> Tensor:
    """Returns where each expert's rows end. A compiled graph has the form that the pass folds into its router."""
    if torch.compiler.is_compiling() and count > 1:
        ids = sorted_ids.int() if sorted_ids.is_cuda else sorted_ids.float()
        return torch.histc(ids, bins=count, min=0, max=count - 1).cumsum(0, dtype=torch.int32)
    return torch.searchsorted(sorted_ids, torch.arange(count, device=sorted_ids.device), right=True, out_int32=True)


def scaled_linear(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, scheme: Scheme, static_scale: Tensor | None
) -> Tensor:
    """Quantizes `x`, `[..., K]`, and multiplies it by an 8-bit `[N, K]` weight with a checkpoint's scale."""
    rows, scale = _quantize(x.reshape(-1, x.shape[-1]), scheme, static_scale)
    operands = rows, weight.T, scale, _arranged(weight_scale, weight, scheme.weights)
    if torch.compiler.is_compiling():
        out = fusable.SCALED_MM(*operands, bias, x.dtype, scheme.fast_accum)
    else:
        out = cutlass_ops.scaled_mm(*operands, bias=bias, out_dtype=x.dtype, fast_accum=scheme.fast_accum)
    return out.view(*x.shape[:-1], weight.shape[0])


def _quantize(x: Tensor, scheme: Scheme, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns `x`, `[M, K]`, in 8 bits, and its scale. A static scale is one value or `[M, 1]`."""
    if static_scale is None:
        if torch.compiler.is_compiling():
            return fusable.QUANTIZE(x, scheme.dtype, scheme.inputs)
        return cutlass_ops.quantize(x, scheme.dtype, granularity=scheme.inputs)
    scaled = x.float() / static_scale
    if scheme.dtype == torch.int8:
        scaled = scaled.round().clamp(-128, 127)
        if (
            scaled.requires_grad
        ):  # Integers would drop the gradient unnoticed. Through this zero, the matmul refuses it.
            static_scale = static_scale + scaled[:0].sum()
    else:
        scaled = scaled.clamp(-torch.finfo(scheme.dtype).max, torch.finfo(scheme.dtype).max)
    if scheme.inputs == "block":
        static_scale = static_scale.expand(x.shape[0], block_count(x.shape[1]))
    return scaled.to(scheme.dtype), static_scale


def _arranged(scale: Tensor, weight: Tensor, granularity: str) -> Tensor:
    """Returns a checkpoint's scale, which follows the weight's `[N, K]`, in fp32 and for `[K, N]`."""
    *stack, n, k = weight.shape
    shape = scale.shape
    if scale.requires_grad:
        scale = scale.detach()
    if scale.dtype != torch.float32:
        scale = scale.float()
    if granularity == "row" and not stack and shape in ((n, 1), (1, n)):
        return scale.reshape(1, n)
    if granularity == "row" and stack and shape == (*stack, n, 1):
        return scale.squeeze(-1)
    if granularity == "block" and shape == (*stack, block_count(n), block_count(k)):
        return scale.mT
    if granularity == "tensor" and not stack and scale.numel() == 1:
        return scale.reshape(1)
    if granularity == "tensor" and stack and (scale.numel() == stack[0] or shape == (*stack, 2, 1)):
        each = scale.reshape(*stack, -1)  # An expert has one, or one for its gate and one for up.
        return each.repeat_interleave(n // each.shape[1], dim=1)
    raise LayoutError(f"a scale of {list(shape)} is not one by {granularity} of a {list(weight.shape)} weight")
