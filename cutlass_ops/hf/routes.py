"""What a prepared layer runs.

A route holds no tensor. It knows the names of the layer's weights and scales, and reads them at every call.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cutlass_ops
from cutlass_ops.ops import fusable
from cutlass_ops.ops.checks import FP8
from cutlass_ops.ops.scales import block_count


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
        if weight.dtype not in (FP8 if self.dtype in FP8 else (torch.int8,)):
            raise LayoutError(f"its weight is {weight.dtype}, and its inputs would be {self.dtype}")
        if (self.weights == "block") != (self.inputs == "block"):
            raise LayoutError(f"its weight is scaled by {self.weights}, but its inputs by {self.inputs}")
        if self.weights == "block" and self.dtype not in FP8:
            raise LayoutError("it has int8 in blocks")
        _arranged(weight_scale, weight, self.weights)


@dataclass(frozen=True)
class Projection:
    """The names, in its layer, of a `[N, K]` weight or a stack `[G, N, K]`, and of its scales."""

    scheme: Scheme
    weight: str
    weight_scale: str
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
class ExpertsRoute:
    """Two grouped matmuls over the (token, choice) pairs, sorted by expert."""

    up: Projection
    down: Projection
    # The settings under which the gate was found to be a plain SwiGLU, which the first matmul can apply.
    swiglu_settings: tuple[tuple[str, Any], ...] | None = None

    def is_swiglu(self, layer: Any) -> bool:
        if self.swiglu_settings is None or layer.act_fn._forward_hooks or layer.act_fn._forward_pre_hooks:
            return False
        return type(layer.act_fn).__name__ in ("SiLU", "SiLUActivation") and all(
            getattr(layer, name) == setting for name, setting in self.swiglu_settings
        )

    def forward(self, layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count = layer.down_proj.shape[0]
        experts, order = top_k_index.flatten().sort()
        offs = torch.searchsorted(experts, torch.arange(count, device=order.device), right=True, out_int32=True)

        def project(projection: Projection, x: Tensor, gather: Tensor | None, **fused: Any) -> Any:
            weight, scheme = getattr(layer, projection.weight), projection.scheme
            if weight.dtype.itemsize > 1:  # A plain weight has replaced the quantized one.
                return cutlass_ops.grouped_mm(x, weight.mT, offs, gather=gather, **fused)
            static_scale = projection.static_scale(layer)
            if static_scale is not None:
                # Each expert has its own scale, so a token is quantized once for each. An expert numbered past the
                # last one stands for none, and its rows come out zero.
                x, gather = x if gather is None else x[gather], None
                static_scale = static_scale[experts.clamp(max=count - 1), None]
            rows, scale = _quantize(x, scheme, static_scale)
            return cutlass_ops.grouped_mm(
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
        if self.is_swiglu(layer):
            inner = project(self.up, hidden_states, tokens, activation="silu", gated=True)
        else:
            inner = (layer._apply_gate if layer.has_gate else layer.act_fn)(project(self.up, hidden_states, tokens))
        out = project(self.down, inner, None, row_weight=top_k_weights.flatten()[order])
        return out[order.argsort()].unflatten(0, top_k_index.shape).sum(1)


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
    if granularity == "block" and shape == (*stack, block_count(n), block_count(k)):
        return scale.mT
    if granularity == "tensor" and not stack and scale.numel() == 1:
        return scale.reshape(1)
    if granularity == "tensor" and stack and (scale.numel() == stack[0] or shape == (*stack, 2, 1)):
        each = scale.reshape(*stack, -1)  # An expert has one, or one for its gate and one for up.
        return each.repeat_interleave(n // each.shape[1], dim=1)
    raise LayoutError(f"a scale of {list(shape)} is not one by {granularity} of a {list(weight.shape)} weight")
