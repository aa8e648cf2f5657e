"""`decode_attention`: a few new tokens attend to a dense or paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.decode_host import HALF_TILE_KEYS, plan_bytes
from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.ops import limits
from cutlass_ops.ops.attend import checks
from cutlass_ops.ops.attend.call import AttentionCall
from cutlass_ops.ops.checks import FLOATS, FP8, check_tensor, refuse_shape
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.schema import SymbolicInt

MAX_QUERIES = 16
MAX_SPLITS = 256


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last `Q` tokens of each sequence. Query `i` sits at position `length - Q + i`.

    A row with no live key gives 0, and -inf as its log-sum-exp. Slots that no query of a KV head sees may
    hold anything, NaN included.

    Args:
        q: `[B, Hq, Q, D]`, bf16 or fp16, with `Q` at most 16 and `D` a multiple of 8 up to 512.
        k: `[B, Hkv, S, D]`, or pages `[P, Hkv, page, D]`; of q's dtype or FP8, with any outer strides.
        v: like `k`.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        mask: bool or additive, broadcast to `[B, Hq, Q, S]`. Only False and -inf drop a key.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        scale: multiplies the logits; `D ** -0.5` by default.
        window: how many keys a query sees, counting back from and including its own.
        causal: hide the keys after a query's own. By default, on if `seqlens` or `window` is given.
        softcap: logits become `softcap * tanh(logit / softcap)`, before the mask is added.
        sinks: `[Hq]`, one more logit for each head that counts in the softmax's denominator only.
        k_scale: float32, one value or `[Hkv]`; multiplies `k`.
        v_scale: likewise for `v`.
        num_splits: cut each sequence into this many parts, so that its bits do not depend on the rest of
            the batch. By default the batch's work is shared evenly over the chip.
        return_lse: also return the natural log of the softmax's denominator, fp32 `[B, Hq, Q]`.
    """
    out, lse = OPERATOR(
        q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale, num_splits,
        return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


@dataclass
class DecodeAttention(AttentionCall):
    q: Tensor
    k: Tensor
    v: Tensor
    seqlens: Tensor | None = None
    mask: Tensor | None = None
    page_table: Tensor | None = None
    scale: float | None = None
    window: SymbolicInt = None
    causal: bool | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    num_splits: int | None = None
    return_lse: bool = False
    nan_if_masked: bool = False  # for the pass: a row with no live key and no sink gives NaN, as a plain softmax does
    mask_plan: Tensor | None = None  # for the pass: what `plan_mask` gave for this mask and `causal`

    name = "decode_attention"

    def check(self) -> list[Output]:
        q, k, sinks, softcap, num_splits = self.q, self.k, self.sinks, self.softcap, self.num_splits
        if q.ndim != 4 or q.shape[2] > MAX_QUERIES:
            refuse_shape("q", q, f"[B, Hq, Q, D] with Q at most {MAX_QUERIES}")
        capacity = checks.checked_capacity(q, k, self.v, self.seqlens, self.page_table, (q.dtype, *FP8))
        device, heads, kv_heads = q.device, q.shape[1], k.shape[1]
        if self.mask is not None:
            checks.check_mask("mask", self.mask, (torch.bool, *FLOATS), q, capacity)
        if sinks is not None:
            check_tensor("sinks", sinks, FLOATS, device)
            if sinks.shape != (heads,):
                refuse_shape("sinks", sinks, f"[Hq] = [{heads}]")
        for name, factor in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            if factor is not None:
                check_tensor(name, factor, (torch.float32,), device)
                if factor.shape != (kv_heads,) and factor.numel() != 1:
                    refuse_shape(name, factor, f"one value or [Hkv] = [{kv_heads}]")
        checks.check_scale_and_window(self.scale, self.window)
        checks.check_softcap(softcap)
        check_splits(num_splits)
        if self.mask_plan is not None:
            self._check_plan(self.mask_plan, capacity)
        limits.check_decode(q, k, self.page_table, num_splits)
        return self.outputs(q.shape[3])

    def _check_plan(self, plan: Tensor, capacity: int) -> None:
        mask, others = self.mask, (self.seqlens, self.page_table, self.window)
        is_shared = mask is not None and (mask.ndim < 3 or mask.shape[-3] == 1)
        if not is_shared or any(each is not None for each in others) or self.k.dtype in FP8:
            raise ValueError(
                "mask_plan was given; it needs a mask that all heads share, and no more, on a 16-bit cache"
            )
        check_tensor("mask_plan", plan, (torch.uint8,), self.q.device)
        if plan.shape != (plan_bytes(self.q.shape[0], capacity, HALF_TILE_KEYS),):
            refuse_shape("mask_plan", plan, "what plan_mask gives for this mask")

    def request(self, out: Tensor, lse: Tensor | None) -> AttentionRequest:
        fields = {name: value for name, value in vars(self).items() if name not in ("scale", "causal", "return_lse")}
        scale = self.q.shape[3] ** -0.5 if self.scale is None else self.scale
        causal = self.seqlens is not None or self.window is not None if self.causal is None else self.causal
        return AttentionRequest(out=out, lse=lse, scale=scale, causal=causal, **fields)


def check_splits(num_splits: int | None) -> None:
    if num_splits is not None and not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits}; it must be from 1 to {MAX_SPLITS}, or None")


OPERATOR = Operator(DecodeAttention)
OP = OPERATOR.overload
