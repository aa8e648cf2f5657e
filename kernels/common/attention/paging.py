"""Where a key's row of the cache is."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import AttentionArguments, Features


@dataclass(frozen=True)
class CacheRow:
    k: Int64
    v: Int64
    exists: Boolean  # If not, the addresses must not be read.


def cache_row(features: Features, arguments: AttentionArguments, batch: Int32, kv_head: Int32, key: Int32) -> CacheRow:
    """A dense cache is one page for each sequence."""
    sizes = arguments.sizes
    page, slot, exists = batch, key, key < Int32(sizes.capacity)
    if features.page_table is not None:
        shift = Int32(sizes.page_shift)
        column = cutlass.min(key, Int32(sizes.capacity) - 1) >> shift
        page = Int64(ptx.load(features.page_table, arguments.page_table.at(features.page_table, batch, column)))
        slot = key - (column << shift)
        exists = exists & (page >= 0) & (page < sizes.pool_pages)
    k, v = (cache.at(features.cache, page, kv_head, slot) for cache in (arguments.k, arguments.v))
    return CacheRow(k, v, exists)
