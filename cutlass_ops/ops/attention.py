"""`attention`: any number of queries, with a bias, dropout, and a dense or paged prefix."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.ops import library, limits
from cutlass_ops.ops.attend import backward, checks
from cutlass_ops.ops.attend.call import AttentionCall
from cutlass_ops.ops.attend.dropout import draw_seed
from cutlass_ops.ops.checks import check_tensor, refuse_shape
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.schema import SymbolicInt


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last `Q` tokens of each sequence. Query `i` sits at position `length - Q + i`.

    A row with no live key gives 0, and -inf as its log-sum-exp. Slots past `seqlens` and unused pages may hold
    anything, NaN included. The result has a gradient unless there is dropout; the log-sum-exp has none.

    Args:
        q: `[B, Hq, Q, D]`, bf16 or fp16, with `D` a multiple of 8 up to 256.
        k: `[B, Hkv, S, D]`, or pages `[P, Hkv, page, D]`; of q's dtype, with any outer strides.
        v: like `k`.
        bias: bool, or additive in q's dtype or fp32; broadcast to `[B, Hq, Q, S]`. Only False and -inf drop a key.
        dropout_p: the share of the softmax's weights to drop, from 0 to 1. It follows `torch.manual_seed`.
        causal: hide the keys after a query's own.
        window: hide the keys that are this many or more before a query's own. It does not imply `causal`.
        scale: multiplies the logits, before the bias is added; `D ** -0.5` by default.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        return_lse: also return the natural log of the softmax's denominator, before dropout, fp32 `[B, Hq, Q]`.
    """
    has_dropout = isinstance(q, Tensor) and isinstance(dropout_p, (int, float)) and dropout_p > 0
    seed = draw_seed(q.device) if has_dropout else None
    out, lse = OPERATOR(q, k, v, bias, seqlens, page_table, scale, window, causal, dropout_p, seed, return_lse)
    return (out, lse) if return_lse else out


@dataclass
class Attention(AttentionCall):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    seqlens: Tensor | None = None
    page_table: Tensor | None = None
    scale: float | None = None
    window: SymbolicInt = None
    causal: bool = False
    dropout_p: float = 0.0
    seed: Tensor | None = None  # The op is pure: the same seed drops the same weights.
    return_lse: bool = False

    name = "attention"

    def check(self) -> list[Output]:
        q, seed, dropout_p = self.q, self.seed, self.dropout_p
        capacity = checks.checked_capacity(q, self.k, self.v, self.seqlens, self.page_table, (q.dtype,))
        if self.bias is not None:
            checks.check_mask("bias", self.bias, (torch.bool, q.dtype, torch.float32), q, capacity)
        limits.check_prefill(q, self.k, self.page_table, self.bias)
        checks.check_scale_and_window(self.scale, self.window)
        if not 0 <= dropout_p <= 1:
            raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
        if seed is None:
            if dropout_p:
                raise ValueError("seed is None; it must be given with a dropout_p above 0")
        elif not dropout_p:
            raise ValueError("seed was given, but dropout_p is 0; it must be None")
        else:
            check_tensor("seed", seed, (torch.int64,), q.device)
            if seed.numel() != 1:
                refuse_shape("seed", seed, "one value")
        return self.outputs()

    def request(self, out: Tensor, lse: Tensor | None) -> AttentionRequest:
        fields = {name: value for name, value in vars(self).items() if name not in ("bias", "scale", "return_lse")}
        scale = self.q.shape[3] ** -0.5 if self.scale is None else self.scale
        return AttentionRequest(out=out, lse=lse, mask=self.bias, scale=scale, **fields)

    def with_gradient(self, run: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        q, k, v, bias = self.q, self.k, self.v, self.bias
        if self.dropout_p:
            return library.without_gradient("attention with dropout", run, q, k, v, bias)
        if any(hasattr(x, "device_mesh") for x in (q, k, v, bias)):  # The backward is written for whole tensors.
            return library.without_gradient("attention on DTensors", run, q, k, v, bias)
        options = self.scale, self.window, self.causal
        out, lse = backward.BySdpa.apply(run, options, self.seqlens, self.page_table, q, k, v, bias)
        if self.return_lse:
            return out, library.without_gradient("attention's log-sum-exp", lse.clone, q, k, bias)
        return out, lse


OPERATOR = Operator(Attention)
OP = OPERATOR.overload
