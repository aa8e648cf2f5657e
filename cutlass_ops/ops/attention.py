"""`attention`: any number of queries, with a bias, dropout, a dense or paged prefix, and packed sequences."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.ops import library, limits
from cutlass_ops.ops.attend import backward, checks
from cutlass_ops.ops.attend.call import AttentionCall
from cutlass_ops.ops.attend.dropout import draw_seed
from cutlass_ops.ops.attend.packed import Packing, Tiles
from cutlass_ops.ops.checks import check_tensor, refuse_shape
from cutlass_ops.ops.decode_attention import decode_attention
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.schema import SymbolicInt, check_types, parameters_of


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
    softcap: float | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last `Q` tokens of each sequence. Query `i` sits at position `length - Q + i`.

    A row with no live key gives 0, and -inf as its log-sum-exp. Slots past `seqlens` and unused pages may hold
    anything, NaN included. The result is `[B, Hq, Q, Dv]`. It has a gradient without dropout, a softcap or
    `cu_seqlens`; the log-sum-exp has none.

    Args:
        q: `[B, Hq, Q, D]`, bf16 or fp16, with `D` a multiple of 8 up to 512.
        k: `[B, Hkv, S, D]`, or pages `[P, Hkv, page, D]`; of q's dtype, with any outer strides.
        v: like `k`, with `Dv` columns: a multiple of 8 up to `D`.
        bias: bool, or additive in q's dtype or fp32; broadcast to `[B, Hq, Q, S]`. Only False and -inf drop a key.
        dropout_p: the share of the softmax's weights to drop, from 0 to 1. It follows `torch.manual_seed`.
        causal: hide the keys after a query's own.
        window: hide the keys that are this many or more before a query's own. It does not imply `causal`.
        scale: multiplies the logits, before the bias is added; `D ** -0.5` by default.
        softcap: logits become `softcap * tanh(logit / softcap)`, before the bias is added.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        cu_seqlens: integers `[B + 1]`, where each sequence's queries begin and end in one packed `q`, `[1, Hq, T, D]`.
            It needs a `page_table`, and takes no bias, dropout or narrower values, and a window only if causal.
        return_lse: also return the natural log of the softmax's denominator, before dropout, fp32 `[B, Hq, Q]`.
    """
    if cu_seqlens is not None:
        arguments = q, k, v, bias, seqlens, page_table, scale, window, causal, dropout_p, None, return_lse, softcap
        check_types(_PARAMETERS, arguments)
        return _packed(Attention(*arguments), cu_seqlens)
    has_dropout = isinstance(q, Tensor) and isinstance(dropout_p, (int, float)) and dropout_p > 0
    seed = draw_seed(q.device) if has_dropout else None
    out, lse = OPERATOR(q, k, v, bias, seqlens, page_table, scale, window, causal, dropout_p, seed, return_lse, softcap)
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
    softcap: float | None = None

    name = "attention"

    def check(self) -> list[Output]:
        q, seed, dropout_p = self.q, self.seed, self.dropout_p
        capacity = checks.checked_capacity(
            q, self.k, self.v, self.seqlens, self.page_table, (q.dtype,), takes_narrow_values=True
        )
        if self.bias is not None:
            checks.check_mask("bias", self.bias, (torch.bool, q.dtype, torch.float32), q, capacity)
        limits.check_prefill(q, self.k, self.page_table, self.bias)
        checks.check_scale_and_window(self.scale, self.window)
        checks.check_softcap(self.softcap)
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
        return self.outputs(self.v.shape[3])

    def request(self, out: Tensor, lse: Tensor | None) -> AttentionRequest:
        fields = {name: value for name, value in vars(self).items() if name not in ("bias", "scale", "return_lse")}
        scale = self.q.shape[3] ** -0.5 if self.scale is None else self.scale
        return AttentionRequest(out=out, lse=lse, mask=self.bias, scale=scale, **fields)

    def with_gradient(self, run: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        q, k, v, bias = self.q, self.k, self.v, self.bias
        if self.dropout_p:
            return library.without_gradient("attention with dropout", run, q, k, v, bias)
        if self.softcap is not None:
            return library.without_gradient("attention with a softcap", run, q, k, v, bias)
        if any(hasattr(x, "device_mesh") for x in (q, k, v, bias)):  # The backward is written for whole tensors.
            return library.without_gradient("attention on DTensors", run, q, k, v, bias)
        options = self.scale, self.window, self.causal
        out, lse = backward.BySdpa.apply(run, options, self.seqlens, self.page_table, q, k, v, bias)
        if self.return_lse:
            return out, library.without_gradient("attention's log-sum-exp", lse.clone, q, k, bias)
        return out, lse


def _packed(call: Attention, cu_seqlens: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    q, k, v, seqlens, page_table = call.q, call.k, call.v, call.seqlens, call.page_table
    checks.check_packed(q, cu_seqlens, page_table, call.bias, call.dropout_p, call.window, call.causal)
    checks.checked_capacity(q.expand(cu_seqlens.shape[0] - 1, -1, -1, -1), k, v, seqlens, page_table, (q.dtype,))
    checks.check_scale_and_window(call.scale, call.window)
    assert seqlens is not None and page_table is not None

    def attend(part: Tensor, tiles: Tiles) -> Tensor | tuple[Tensor, Tensor]:
        op = decode_attention if tiles.is_decode else attention
        return op(
            part, k, v, seqlens=tiles.seqlens, page_table=tiles.page_table, scale=call.scale, window=call.window,
            causal=call.causal, softcap=call.softcap, return_lse=call.return_lse,
        )  # fmt: skip

    packing = Packing(cu_seqlens, q.shape[2], seqlens, page_table, k.shape[2], call.causal, q.shape[2])
    out, lse = packing.attend(q[0].transpose(0, 1), attend, call.return_lse)
    out = out.transpose(0, 1)[None]
    return out if lse is None else (out, lse.T[None])


_PARAMETERS = parameters_of(Attention)
OPERATOR = Operator(Attention)
OP = OPERATOR.overload
