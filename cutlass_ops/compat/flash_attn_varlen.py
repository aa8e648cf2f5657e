"""FlashAttention 2's `flash_attn_varlen_func`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.compat.kvcache import paging
from cutlass_ops.compat.kvcache.checks import check_options
from cutlass_ops.compat.scalars import as_flag, as_integer, as_number, as_pair
from cutlass_ops.kernels.runtime.limits import MAX_HEAD_SIZE
from cutlass_ops.ops.attend import packed
from cutlass_ops.ops.attend.checks import check_offsets
from cutlass_ops.ops.attention import attention
from cutlass_ops.ops.checks import HALF, INDICES, check_are_tensors, check_tensor, refuse_shape
from cutlass_ops.ops.decode_attention import MAX_QUERIES, decode_attention
from cutlass_ops.ops.library import refuse_gradient


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention of packed sequences. Of a sequence's `Q` queries, query `i` sits at position `length - Q + i`.

    The result is contiguous and shaped like `q`, and asking for its gradient raises. A row with no live key, or in no
    sequence, gives 0, and +inf as its log-sum-exp.

    Args:
        q: `[T, Hq, D]`, bf16 or fp16, with `D` a multiple of 8 up to 256.
        k: `[S, Hkv, D]`, or pages `[P, page, Hkv, D]` of any size; of q's dtype.
        v: like `k`.
        cu_seqlens_q: integers `[B + 1]`, where the sequences begin and end in `q`.
        cu_seqlens_k: likewise in `k`. With pages, only its differences count.
        max_seqlen_q: the most queries that a sequence has.
        max_seqlen_k: the most keys that a sequence has.
        dropout_p: must be 0.
        softmax_scale: multiplies the logits; `D ** -0.5` by default.
        causal: hide the keys after a query's own.
        window_size: how many keys a query sees before its own and after it; a negative number sets no limit.
        softcap: if above 0, logits become `softcap * tanh(logit / softcap)`.
        alibi_slopes: float32 `[Hq]` or `[B, Hq]`; a logit loses its slope times the distance from query to key.
        deterministic: the result is repeatable either way.
        return_attn_probs: also return the log-sum-exp, fp32 `[Hq, T]`, and an empty tensor, as FlashAttention does
            without dropout. If causal with no left window, ALiBi enters it as the slope times each key's index.
        block_table: integers `[B, pages]`.
    """
    _check_tensors(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table)
    max_seqlen_q, max_seqlen_k = as_integer("max_seqlen_q", max_seqlen_q), as_integer("max_seqlen_k", max_seqlen_k)
    for name, most in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if most < 0:
            raise ValueError(f"{name} is {most}; it must be at least 0")
    if as_number("dropout_p", dropout_p) != 0:
        raise ValueError(f"dropout_p is {dropout_p}; it must be 0, as this call is for inference")
    scale = None if softmax_scale is None else as_number("softmax_scale", softmax_scale)
    softcap, return_lse = as_number("softcap", softcap), as_flag("return_attn_probs", return_attn_probs)
    as_flag("deterministic", deterministic)
    left, right = (-1 if size >= max_seqlen_k else size for size in as_pair("window_size", window_size))
    if as_flag("causal", causal):
        right = 0
    check_options(cu_seqlens_q.shape[0] - 1, q, scale, softcap, alibi_slopes)
    out, lse = _attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, alibi_slopes, max_seqlen_q, max_seqlen_k, scale, left, right,
        softcap, return_lse,
    )  # fmt: skip
    return (out, lse, q.new_empty(0)) if return_lse else out


def _check_tensors(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor | None
) -> None:
    check_are_tensors({"q": q, "k": k, "v": v}, {"block_table": block_table})
    check_tensor("q", q, HALF, q.device)
    if q.ndim != 3 or q.shape[2] % 8 != 0 or not 0 < q.shape[2] <= MAX_HEAD_SIZE:
        refuse_shape("q", q, f"[T, Hq, D] with D a multiple of 8 from 8 to {MAX_HEAD_SIZE}")
    check_tensor("k", k, (q.dtype,), q.device)
    check_tensor("v", v, (q.dtype,), q.device)
    heads, head_size = q.shape[1:]
    dimensions, form = (3, "[S, Hkv, D]") if block_table is None else (4, "[P, page, Hkv, D]")
    if k.ndim != dimensions or k.shape[-1] != head_size or k.shape[-2] == 0 or heads % k.shape[-2] != 0:
        refuse_shape("k", k, f"{form} with D = {head_size} and Hkv a divisor of q's {heads} heads")
    if v.shape != k.shape:
        refuse_shape("v", v, f"{list(k.shape)}, as k")
    check_offsets("cu_seqlens_q", cu_seqlens_q, q.device)
    check_offsets("cu_seqlens_k", cu_seqlens_k, q.device)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        refuse_shape("cu_seqlens_k", cu_seqlens_k, f"{list(cu_seqlens_q.shape)}, as cu_seqlens_q")
    if block_table is None:
        return
    check_tensor("block_table", block_table, INDICES, q.device)
    batch = cu_seqlens_q.shape[0] - 1
    if block_table.ndim != 2 or block_table.shape[0] != batch or block_table.shape[1] == 0:
        refuse_shape("block_table", block_table, f"[B, pages] with B = {batch}, and at least one page")
    if k.numel() == 0:
        refuse_shape("k", k, f"{form}, not empty")
    if paging.is_needed(k, None, None, block_table) and paging.outer_strides(v) != paging.outer_strides(k):
        raise ValueError(
            f"v has strides {v.stride()}; it must be laid out as k, {k.stride()}, with a page size that is no power of "
            "two"
        )


# One node of a graph: a compiler would write out the overlapping pages.
@torch.library.custom_op("cutlass_ops_compat::varlen", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None,
    slopes: Tensor | None,
    most_queries: int,
    most_keys: int,
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    if block_table is None:
        cu_seqlens_k = packed.in_order(cu_seqlens_k, len(k))
        block_table = packed.row_page_table(cu_seqlens_k[:-1], min(most_keys, len(k)))
        k, v = (packed.row_pages(F.pad(x, (0, 0, 0, 0, 0, packed.ROW_PAGE)).contiguous()) for x in (k, v))
    else:
        if paging.is_needed(k, None, None, block_table):
            k, v, block_table = paging.as_pages(k, v, block_table, None)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    causal, capacity = right == 0, k.shape[2] * block_table.shape[1]

    def attend(part: Tensor, tiles: packed.Tiles) -> Tensor | tuple[Tensor, Tensor]:
        own = None if slopes is None else (slopes if slopes.ndim == 1 else slopes[tiles.sequence])[..., None]
        mask = _mask(tiles.positions, capacity, *((-1, -1) if causal else (left, right)), own)
        options: dict[str, Any] = dict(
            seqlens=tiles.seqlens, page_table=tiles.page_table, scale=scale, causal=causal,
            window=left + 1 if causal and left >= 0 else None, return_lse=return_lse,
        )  # fmt: skip
        if tiles.is_decode:
            result = decode_attention(part, k, v, mask=mask, softcap=softcap or None, **options)
        else:
            result = attention(part, k, v, bias=mask, **options)
        if return_lse and own is not None and causal and left < 0:
            # Here FlashAttention adds slope × key index, which is our bias plus slope × the query's own index.
            return result[0], result[1] + own * tiles.positions[:, None]
        return result

    most_queries = min(most_queries, MAX_QUERIES) if softcap else most_queries  # `attention` has no softcap.
    lengths = cu_seqlens_k.long().diff()
    packing = packed.Packing(cu_seqlens_q, len(q), lengths, block_table, k.shape[2], causal, most_queries)
    out, lse = packing.attend(q, attend, return_lse)
    if lse is None:
        return out, q.new_empty(0, dtype=torch.float32)
    return out, lse.where(lse != -math.inf, math.inf).T.clone(memory_format=torch.contiguous_format)


def _mask(positions: Tensor, capacity: int, left: int, right: int, slopes: Tensor | None) -> Tensor | None:
    """Bool `[N, 1, Q, S]`, or with slopes additive `[N, Hq, Q, S]`, for queries at `positions`, `[N, Q]`."""
    if left < 0 and right < 0 and slopes is None:
        return None
    key, own = torch.arange(capacity, dtype=torch.int32, device=positions.device), positions.int()[:, None, :, None]
    seen = (key >= (own - left if left >= 0 else 0)) & (key <= (own + right if right >= 0 else capacity))
    return seen if slopes is None else (-slopes[..., None] * (key - own).abs()).masked_fill_(~seen, -math.inf)


@_attend.register_fake
def _(q: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]) if arguments[-1] else (0,), dtype=torch.float32)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _refuse_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    needed = zip(ctx.inputs, ctx.needs_input_grad, strict=True)
    return tuple(
        refuse_gradient(grad, "compat.flash_attn_varlen_func", *like) if need else None for like, need in needed
    )


_attend.register_autograd(_refuse_backward, setup_context=_note_inputs)
