"""Refuses what is too large for the kernels, on every device alike, before the result is allocated.

A symbolic size is passed over, as a test of it would be a guard. It is checked when the kernel is about to run.
"""

import math

from torch import Tensor

from cutlass_ops.kernels.runtime.limits import MAX_COUNT, MAX_KEYS, MAX_SIZE, MAX_TOKENS
from cutlass_ops.ops.checks import checked_width, refuse_shape


def check_dimensions(name: str, tensor: Tensor) -> None:
    for size in tensor.shape:
        if type(size) is int and size > MAX_SIZE:
            refuse_shape(name, tensor, f"at most {MAX_SIZE} in each dimension")


def checked_sizes(a: Tensor, b: Tensor, a_name: str = "a", b_name: str = "b") -> tuple[int, int]:
    """Returns M and N of `[M, K]` by `[K, N]`."""
    if a.ndim != 2:
        refuse_shape(a_name, a, "[M, K]")
    n = checked_width(b_name, b, a.shape[1], a_name)
    check_dimensions(a_name, a)
    check_dimensions(b_name, b)
    return a.shape[0], n


def check_count(name: str, count: int, what: str, limit: int = MAX_SIZE) -> None:
    if type(count) is int and count > limit:
        raise ValueError(f"{name} has {count} {what}; it must be at most {limit}")


def check_decode(q: Tensor, k: Tensor, page_table: Tensor | None, num_splits: int | None) -> None:
    capacity, (batch, heads, queries, _), kv_heads = _checked_capacity(q, k, page_table), q.shape, k.shape[1]
    check_count("k", capacity, "keys for each sequence", MAX_KEYS)
    units = batch * kv_heads * _tiles(heads // kv_heads * queries, 16)
    check_count("k", units * _tiles(capacity, 64), "tiles of 64 keys by 16 rows of q", MAX_COUNT)
    check_count("q", units * (num_splits or 1), "blocks of 16 rows, times num_splits", MAX_COUNT)


def check_prefill(q: Tensor, k: Tensor, page_table: Tensor | None, bias: Tensor | None) -> None:
    capacity = _checked_capacity(q, k, page_table)
    check_count("k", capacity + q.shape[2], "tokens for each sequence, with those of q", MAX_TOKENS)
    if bias is not None and bias.ndim > 1:
        *outer, rows, _ = (
            1 if type(s) is int and s == 0 else n for n, s in zip(bias.shape, bias.stride(), strict=True)
        )
        tiles = math.prod(outer) * _tiles(rows, 128) * _tiles(capacity, 32)
        check_count("bias", tiles, "distinct tiles of 128 queries by 32 keys", MAX_COUNT)


def _checked_capacity(q: Tensor, k: Tensor, page_table: Tensor | None) -> int:
    check_count("q", math.prod(q.shape[:3]), "rows (B × Hq × Q)", MAX_COUNT)
    if page_table is None:
        return k.shape[2]
    check_count("k", k.shape[0], "pages", MAX_KEYS)
    return k.shape[2] * page_table.shape[1]


def _tiles(size: int, tile: int) -> int:
    return (size + tile - 1) // tile
