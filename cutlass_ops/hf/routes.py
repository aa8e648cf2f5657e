"""What a prepared layer runs. A route holds the layer's scales in fp32; the weights stay where they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

import cutlass_ops
from cutlass_ops.ops import fusable
from cutlass_ops.ops.checks import FP8
from cutlass_ops.ops.scales import block_count


class LayoutError(Exception):
    """A layer is stored in a way that no route takes. The message is the reason that the user sees."""


@dataclass(frozen=True)
class Scheme:
    """How a layer's operands are scaled. A granularity is "tensor", "row" or "block"."""

    weights: str
    inputs: str
    dtype: torch.dtype = torch.float8_e4m3fn  # of the quantized inputs
    bound: float | None = None  # on the inputs' magnitude
    fast_accum: bool = False


class Projection(nn.Module):
    """The scales of a `[N, K]` weight, or of a stack `[G, N, K]`, as the ops take them."""

    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(self, scheme: Scheme, weight: Tensor, weight_scale: Tensor, input_scale: Tensor | None) -> None:
        super().__init__()
        if weight.dtype not in (FP8 if scheme.dtype in FP8 else (torch.int8,)):
            raise LayoutError(f"its weight is {weight.dtype}, and its inputs would be {scheme.dtype}")
        if (scheme.weights == "block") != (scheme.inputs == "block"):
            raise LayoutError(f"its weight is scaled by {scheme.weights}, but its inputs by {scheme.inputs}")
        if scheme.weights == "block" and scheme.dtype not in FP8:
            raise LayoutError("it has int8 in blocks")
        if input_scale is not None:
            if input_scale.numel() != weight.shape[:-2].numel():
                raise LayoutError(f"its input scale is {list(input_scale.shape)}, not one value a matrix")
            input_scale = input_scale.detach().float().flatten()
            if not (input_scale.isfinite() & (input_scale > 0)).all():
                raise LayoutError("its input scale is not a positive number; it may be missing from the checkpoint")
        self.scheme = scheme
        self.register_buffer("weight_scale", _arranged(weight_scale, weight, scheme.weights), persistent=False)
        self.register_buffer("input_scale", input_scale, persistent=False)

    def quantize(self, x: Tensor, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """`x` is `[M, K]`. A static scale is one value or `[M, 1]`."""
        scheme = self.scheme
        if static_scale is None:
            if scheme.bound is not None:
                x = x.clamp(-scheme.bound, scheme.bound)
            if torch.compiler.is_compiling():
                return fusable.QUANTIZE(x, scheme.dtype, scheme.inputs)
            return cutlass_ops.quantize(x, scheme.dtype, granularity=scheme.inputs)
        scaled = x.float() / static_scale
        if scheme.dtype == torch.int8:
            scaled = scaled.round().clamp(-128, 127)
        else:
            scaled = scaled.clamp(-torch.finfo(scheme.dtype).max, torch.finfo(scheme.dtype).max)
        if scheme.inputs == "block":
            static_scale = static_scale.expand(x.shape[0], block_count(x.shape[1]))
        return scaled.to(scheme.dtype), static_scale


class LinearRoute(Projection):
    # The values inside a wrapped weight. Read through the wrapper, they would have it checked at every compiled step.
    unwrapped: Tensor | None = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.unwrapped is not None and fn(self.weight_scale).device != self.unwrapped.device:
            self.unwrapped = None  # The layer is about to move its weight.
        return super()._apply(fn, recurse)

    def forward(self, layer: Any, input: Tensor) -> Tensor:
        weight = stored(layer.weight) if self.unwrapped is None else self.unwrapped
        rows, scale = self.quantize(input.reshape(-1, input.shape[-1]), self.input_scale)
        operands, fast_accum = (rows, weight.T, scale, self.weight_scale), self.scheme.fast_accum
        if torch.compiler.is_compiling():
            out = fusable.SCALED_MM(*operands, layer.bias, input.dtype, fast_accum)
        else:
            out = cutlass_ops.scaled_mm(*operands, bias=layer.bias, out_dtype=input.dtype, fast_accum=fast_accum)
        return out.view(*input.shape[:-1], weight.shape[0])


class ExpertsRoute(nn.Module):
    """Two grouped matmuls over the (token, choice) pairs, sorted by expert."""

    def __init__(self, up: Projection, down: Projection, is_swiglu: bool) -> None:
        super().__init__()
        self.up, self.down, self.is_swiglu = up, down, is_swiglu

    def forward(self, layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count = layer.down_proj.shape[0]
        experts, order = top_k_index.flatten().sort()
        offs = torch.searchsorted(experts, torch.arange(count, device=order.device), right=True, out_int32=True)

        def project(projection: Projection, weight: Tensor, x: Tensor, gather: Tensor | None, **fused: Any) -> Any:
            static_scale = projection.input_scale
            if static_scale is not None:
                # Each expert has its own scale, so a token is quantized once for each. An expert numbered past the
                # last one stands for none, and its rows come out zero.
                x, gather = x if gather is None else x[gather], None
                static_scale = static_scale[experts.clamp(max=count - 1), None]
            rows, scale = projection.quantize(x, static_scale)
            return cutlass_ops.grouped_mm(
                rows,
                weight.mT,
                offs,
                scale_a=scale if projection.scheme.inputs == "block" else scale[:, 0],
                scale_b=projection.weight_scale,
                gather=gather,
                out_dtype=hidden_states.dtype,
                **fused,
            )

        tokens = order // top_k_index.shape[1]
        if self.is_swiglu:
            inner = project(self.up, layer.gate_up_proj, hidden_states, tokens, activation="silu", gated=True)
        elif layer.has_gate:
            inner = layer._apply_gate(project(self.up, layer.gate_up_proj, hidden_states, tokens))
        else:
            inner = layer.act_fn(project(self.up, layer.up_proj, hidden_states, tokens))
        out = project(self.down, layer.down_proj, inner, None, row_weight=top_k_weights.flatten()[order])
        return out[order.argsort()].unflatten(0, top_k_index.shape).sum(1)


def stored(weight: Tensor) -> Tensor:
    """The 8-bit values, which torchao keeps inside a wrapper."""
    return getattr(weight, "qdata", weight)


def _arranged(scale: Tensor, weight: Tensor, granularity: str) -> Tensor:
    """A checkpoint's scale follows the weight's `[N, K]`, and the ops' follows `[K, N]`."""
    *stack, n, k = weight.shape
    scale = scale.detach().float()
    if granularity == "tensor" and scale.numel() == weight.shape[:-2].numel():
        return scale.reshape(-1, 1).repeat(1, n) if stack else scale.reshape(1)
    if granularity == "row" and scale.shape == (*stack, n, 1):
        return scale[..., 0] if stack else scale.T
    if granularity == "block" and scale.shape == (*stack, block_count(n), block_count(k)):
        return scale.mT
    raise LayoutError(f"a scale of {list(scale.shape)} is not one by {granularity} of a {list(weight.shape)} weight")
