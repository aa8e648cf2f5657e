"""Writes new tokens into a cache."""

import torch
from torch import Tensor


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
) -> None:
    """`positions` is int64 `[B, new]`. A token is dropped if its position, its row or its page is not in the cache."""
    batch, new = positions.shape
    if batch == 0 or new == 0:
        return
    pool, page_size = k_cache.shape[:2]
    inside = positions.clamp(0, page_size * (1 if block_table is None else block_table.shape[1]) - 1)
    fits = inside == positions
    if block_table is not None:
        pages, slots = block_table.gather(1, inside // page_size), inside % page_size
    else:
        rows = torch.arange(batch, device=k.device) if cache_batch_idx is None else cache_batch_idx
        pages, slots = rows[:, None].expand(batch, new), inside
    if block_table is not None or cache_batch_idx is not None:
        given, pages = pages, pages.clamp(0, pool - 1)
        fits = fits & (pages == given)

    # An indexed write cannot skip an entry, and two entries with one place race. So a dropped token repeats the write
    # of one that fits. If none fits, all write back what one slot already holds.
    fits = fits.flatten()
    any_fits, one_that_fits = fits.any(), fits.byte().argmax()
    source = torch.arange(batch * new, device=k.device).where(fits, one_that_fits)
    place = pages.flatten()[source], slots.flatten()[source]
    k, v = (x.flatten(0, 1)[source].where(any_fits, cache[place]) for x, cache in ((k, k_cache), (v, v_cache)))
    (_untraced if torch.compiler.is_compiling() else _write)(k_cache, v_cache, *place, k, v)


def _write(k_cache: Tensor, v_cache: Tensor, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    k_cache.index_put_((pages, slots), k)
    v_cache.index_put_((pages, slots), v)


# Given `index_put_` on a view, such as one layer's cache or the K half of one tensor, Inductor copies all of it.
_untraced = torch.library.custom_op("cutlass_ops_compat::write", _write, mutates_args=("k_cache", "v_cache"))
