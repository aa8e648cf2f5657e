"""Shows a cache to our ops as pages whose size is a power of two, with no copy.

That carries what they have no argument for: a choice of rows, left padding, and pages of other sizes.
"""

import math

import torch
from torch import Tensor


def is_needed(
    k_cache: Tensor, cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None, block_table: Tensor | None
) -> bool:
    if block_table is None:
        return cache_batch_idx is not None or cache_leftpad is not None
    return k_cache.shape[1] & (k_cache.shape[1] - 1) != 0


def outer_strides(cache: Tensor) -> tuple[int, int]:
    """From row to row and from slot to slot; 0 where there is only one."""
    return cache.stride(0) if cache.shape[0] > 1 else 0, cache.stride(1) if cache.shape[1] > 1 else 0


def as_pages(
    k_cache: Tensor, v_cache: Tensor, rows: Tensor, first_slots: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of both caches, which share their outer strides, and a page table for them.

    Sequence `b` is the caches' `rows[b]`, end to end. If it is one row, it may begin at slot `first_slots[b]`.
    """
    pool, slots, kv_heads, head_size = k_cache.shape
    page_size = slots & -slots if first_slots is None else 1
    row_stride, slot_stride = outer_strides(k_cache)
    # A page begins at every multiple of `step`. Pages may overlap, and the table names only the real ones.
    step = math.gcd(row_stride, page_size * slot_stride) or 1
    per_row, per_page, pages_each = row_stride // step, page_size * slot_stride // step, slots // page_size
    shape = ((pool - 1) * per_row + (pages_each - 1) * per_page + 1, page_size, kv_heads, head_size)
    k, v = (cache.as_strided(shape, (step, slot_stride, *cache.stride()[2:])) for cache in (k_cache, v_cache))

    rows, within = rows.long()[:, :, None], torch.arange(pages_each, device=rows.device)
    if first_slots is not None:
        within = (within + first_slots[:, None, None]).clamp(max=slots - 1)
    table = (rows * per_row + within * per_page).where((rows >= 0) & (rows < pool), -1)
    return k, v, table.flatten(1)
