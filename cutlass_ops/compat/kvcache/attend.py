"""The attention itself, as calls of `decode_attention` or `attention`.

`left` and `right` count the keys that a query sees before and after its own; a negative one sets no limit.
"""

import math

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from cutlass_ops.compat.kvcache import paging
from cutlass_ops.ops.attention import attention
from cutlass_ops.ops.decode_attention import MAX_QUERIES, decode_attention

_MASK_VALUES = 2**26  # in the mask of one call, unless `MAX_QUERIES` queries need more


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    slopes: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
    num_splits: int,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the contiguous output, and the log-sum-exp, which is empty unless asked for. It checks no argument."""
    batch, queries, heads, _ = q.shape
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    repaged = paging.is_needed(k_cache, cache_batch_idx, cache_leftpad, block_table)
    limits_right = right > 0 and right < queries - 1
    masked = limits_right or slopes is not None
    must_decode = softcap > 0 or num_splits > 1
    in_parts = queries > MAX_QUERIES and (masked or must_decode)
    if (repaged or in_parts) and _is_traced(q):
        return _untraced(
            q, k_cache, v_cache, lengths, cache_batch_idx, cache_leftpad, block_table, slopes, scale, left, right,
            softcap, num_splits, return_lse,
        )  # fmt: skip

    if masked or in_parts or cache_leftpad is not None:
        lengths = lengths.clamp(0, capacity)
    if cache_leftpad is not None:
        cache_leftpad = cache_leftpad.clamp(0, capacity)
        lengths = lengths - cache_leftpad
    if repaged:
        if block_table is None:
            rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
            block_table = rows[:, None]
        k_cache, v_cache, block_table = paging.as_pages(k_cache, v_cache, block_table, cache_leftpad)
    elif block_table is None and k_cache.shape[0] != batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    k, v, causal = k_cache.transpose(1, 2), v_cache.transpose(1, 2), bool(right == 0)

    def attend_part(part: Tensor, later: int) -> tuple[Tensor, Tensor]:
        """Attends queries that have `later` more after them. Our ops take them for their sequences' last tokens."""
        seqlens = lengths - later if causal and later else lengths
        window = None if left < 0 else min(left, capacity) + 1 + (0 if causal else later)
        mask = None
        if masked:
            positions = lengths[:, None] - later + torch.arange(-part.shape[1], 0, device=q.device)
            mask = _mask(positions, capacity, right if limits_right else None, slopes)
        if part.shape[1] <= MAX_QUERIES:
            result = decode_attention(
                part.transpose(1, 2), k, v, seqlens=seqlens, mask=mask, page_table=block_table, scale=scale,
                window=window, causal=causal, softcap=softcap if softcap > 0 else None,
                num_splits=num_splits if num_splits > 0 else None, return_lse=return_lse,
            )  # fmt: skip
        else:
            result = attention(
                part.transpose(1, 2), k, v, seqlens=seqlens, bias=mask, page_table=block_table, scale=scale,
                window=window, causal=causal, return_lse=return_lse,
            )  # fmt: skip
        out, lse = result if isinstance(result, tuple) else (result, q.new_empty(0, dtype=torch.float32))
        return out.transpose(1, 2), lse

    if not in_parts:
        out, lse = attend_part(q, 0)
        return out.contiguous(), lse
    values_a_query = max(batch * capacity * (1 if slopes is None else heads), 1)
    step = MAX_QUERIES if must_decode else max(_MASK_VALUES // values_a_query, MAX_QUERIES)
    parts = [attend_part(q[:, at : at + step], max(queries - at - step, 0)) for at in range(0, queries, step)]
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, 1).contiguous(), torch.cat(lses, -1)


def _is_traced(q: Tensor) -> bool:
    """`is_compiling()` alone also holds for real tensors while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and is_fake(q))


def _mask(positions: Tensor, capacity: int, right: int | None, slopes: Tensor | None) -> Tensor:
    """Bool `[B, 1, Q, S]`, or with slopes additive `[B, Hq, Q, S]`, for queries at `positions`, `[B, Q]`."""
    ahead = torch.arange(capacity, dtype=torch.int32, device=positions.device) - positions.int()[:, None, :, None]
    if slopes is None:
        assert right is not None
        return ahead <= right
    bias = -slopes[..., None, None] * ahead.abs()
    return bias if right is None else bias.masked_fill_(ahead > right, -math.inf)


# One node of a graph. A traced loop would compile anew for each count of queries, and a traced `as_strided` would
# depend on where the compiler puts the cache.
_untraced = torch.library.custom_op("cutlass_ops_compat::attend", attend, mutates_args=())


@_untraced.register_fake
def _(q: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, queries) if arguments[-1] else (0,), dtype=torch.float32)
