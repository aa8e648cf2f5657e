"""The gradients of `attention`: its forward is computed again by PyTorch's SDPA, and that is differentiated."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.ops.attend.reference import dense_cache, keys_in_reach, keys_left_by
from cutlass_ops.ops.gradients import pull_back


class BySdpa(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        run, ctx.options, *tensors = args
        ctx.save_for_backward(*tensors)
        out, lse = run()
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        seqlens, page_table, q, k, v, bias = ctx.saved_tensors
        # All of q, k and v, needed or not: SDPA's fused kernels save nothing for a gradient of the bias alone.
        sources = [q, k, v, bias] if ctx.needs_input_grad[-1] else [q, k, v]

        def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = bias) -> Tensor:
            return _by_sdpa(q, k, v, bias, seqlens, page_table, *ctx.options)

        if q.numel() == 0 or k.numel() == 0 or (page_table is not None and page_table.numel() == 0):
            results = [torch.zeros_like(x) for x in sources]
        else:
            # Each gets a node of its own, as one tensor may be passed for several.
            sources = [x.view_as(x) if torch.is_grad_enabled() else x.detach() for x in sources]
            with torch.autocast(q.device.type, enabled=False):
                results = list(pull_back(grads[0], forward, *sources))
        return None, None, None, None, *results, *[None] * (4 - len(results))


def _by_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seqlens: Tensor | None,
    page_table: Tensor | None,
    scale: float | None,
    window: int | None,
    causal: bool,
) -> Tensor:
    if scale is not None and scale <= 0:  # The fused kernels scale after masking, and -inf must stay -inf.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    group = q.shape[1] // k.shape[1]
    if bias is None and seqlens is None and window is None and (not causal or q.shape[2] == k.shape[2]):
        q, k, v = map(_contiguous_copy, (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=bool(group > 1))

    # SDPA takes a mask in the queries' dtype only.
    dtype = torch.float32 if bias is not None and bias.dtype == torch.float32 else q.dtype
    if page_table is not None:
        k, v = dense_cache(k, page_table), dense_cache(v, page_table)
    live = keys_in_reach(q, k.shape[2], seqlens, window, causal)
    in_use = live.any(2)[..., None]  # The other slots may hold NaN.
    # The one fused kernel that gives a mask's gradient has no GQA.
    k, v = (_contiguous_copy(x.to(dtype).where(in_use, 0).repeat_interleave(group, dim=1)) for x in (k, v))

    added = q.new_zeros((), dtype=dtype) if bias is None or bias.dtype == torch.bool else bias
    if bias is not None:
        live = live & keys_left_by(bias)
    # Some backends make NaN of a row with no live key. It sees every key instead, and its result is dropped.
    has_key = live.any(-1, keepdim=True)
    mask = added.where(live, -math.inf).where(has_key, 0).contiguous()
    return F.scaled_dot_product_attention(_contiguous_copy(q.to(dtype)), k, v, mask, scale=scale).where(has_key, 0)


def _contiguous_copy(x: Tensor) -> Tensor:
    """Returns a contiguous, aligned copy. Our op takes any strides and address, and SDPA's fused kernels do not."""
    return x.clone(memory_format=torch.contiguous_format)
