"""The arguments that every attention kernel is given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import Sizes, Strided
from cutlass_ops.kernels.common.attention.views import broadcast_view
from cutlass_ops.kernels.portable.program import null, strided


class Problem(NamedTuple):
    sizes: Sizes
    head_size: Any
    scale: Any
    q: Strided
    k: Strided
    v: Strided
    seqlens: Strided
    mask: Strided
    page_table: Strided


class Results(NamedTuple):
    out: Strided
    lse: Strided
    sinks: Strided
    v_scale: Strided
    masked_row: Any = 0.0  # what a row with no live key and no sink gives


def capacity_of(k: Tensor, page_table: Tensor | None) -> int:
    return k.shape[2] * (1 if page_table is None else page_table.shape[1])


def problem_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None,
    mask: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    row_blocks: int,
) -> Problem:
    batch, heads, queries, head_size = q.shape
    pool_pages, kv_heads, page_size, _ = k.shape
    capacity = capacity_of(k, page_table)
    window = capacity + queries if window is None else min(window, capacity + queries)
    lookahead, page_shift = 0 if causal else queries, page_size.bit_length() - 1
    sizes = Sizes(
        batch, kv_heads, heads // kv_heads, queries, row_blocks, capacity, window, lookahead, page_shift, pool_pages
    )
    return Problem(
        sizes, head_size, float(scale), strided(q), strided(k), strided(v), strided(seqlens, torch.int32),
        broadcast(mask), strided(page_table, torch.int32),
    )  # fmt: skip


def broadcast(mask: Tensor | None) -> Strided:
    return Strided(null(torch.bool)) if mask is None else Strided(mask, *broadcast_view(mask)[1:])


def per_head(scale: Tensor | None) -> Strided:
    return strided(scale) if scale is None or scale.numel() > 1 else Strided(scale)
