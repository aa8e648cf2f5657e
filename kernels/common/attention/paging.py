"""Finds a key's row in a dense or paged KV cache."""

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


def page_of(features: Features, arguments: AttentionArguments, batch: Int32, key: Int32) -> Int32 | Int64:
    """Returns the key's page unchecked, so that nothing waits for the load yet. A dense cache has a page a sequence."""
    if features.page_table is None:
        return batch
    column = cutlass.min(key, Int32(arguments.sizes.capacity) - 1) >> Int32(arguments.sizes.page_shift)
    return ptx.load(features.page_table, arguments.page_table.at(features.page_table, batch, column))


def cache_row(
    features: Features, arguments: AttentionArguments, page: Int32 | Int64, kv_head: Int32, key: Int32
) -> CacheRow:
    slot, exists = key, Boolean(True)
    if features.page_table is not None:
        slot = key & (1 << Int32(arguments.sizes.page_shift)) - 1
        exists = (page >= 0) & (page < arguments.sizes.pool_pages)
    k, v = (cache.at(features.cache, page, kv_head, slot) for cache in (arguments.k, arguments.v))
    return CacheRow(k, v, exists)
