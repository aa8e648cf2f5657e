"""Reads tiles `[rows, K]` of the operands, as the tensor cores take them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import GemmArguments, Grouping, View
from cutlass_ops.kernels.portable.gemm.memory import (
    align_up,
    aligned_pointer,
    element,
    load,
    pointer,
    rounded,
    stored,
    to_mma_type,
    vector_size,
)
from cutlass_ops.kernels.portable.gemm.tiles import Tile


class Indices(NamedTuple):
    """Indices along one dimension, and which of them are read."""

    at: Any
    mask: Any


@triton.jit
def indices(first: tl.tensor, count: tl.constexpr, end: tl.tensor, grain: tl.constexpr) -> Indices:
    """Returns `count` indices from `first`, masked in whole runs of `grain`. Memory must reach to the last's end."""
    at = first + tl.arange(0, count)
    return Indices(at, at < align_up(end, grain))


@triton.jit
def gathered(grouping: Grouping, rows: Indices, dtype: tl.constexpr) -> Indices:
    at = load(grouping.gather, dtype, 0, 0, rows.at, rows.mask).to(tl.int64)
    at = tl.where(at < 0, at + grouping.a_rows, at)
    mask = rows.mask & (at >= 0) & (at < grouping.a_rows)
    return Indices(tl.where(mask, at, 0), mask)


@triton.jit
def operand(
    view: View, group: tl.tensor, rows: Indices, ks: Indices, index: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Loads a tile of an operand. `index` is 0 for `a`, and 1 or 2 for a side of `b`."""
    dtype: tl.constexpr = element(spec.a if index == 0 else spec.b)
    kind: tl.constexpr = stored(dtype, spec.has_fp8)
    layout: tl.constexpr = spec.layouts[index].name
    i, k = rows.at.to(tl.int64)[:, None], ks.at.to(tl.int64)[None, :]
    if layout == "K_MAJOR":
        addresses = aligned_pointer(view, group, kind) + i * align_up(view.row_stride, vector_size(dtype)) + k
    elif layout == "ROW_MAJOR":
        addresses = aligned_pointer(view, group, kind) + i + k * align_up(view.column_stride, vector_size(dtype))
    else:
        addresses = pointer(view.address, kind) + view.group_stride * group + i * view.row_stride
        addresses += k * view.column_stride
    values = tl.load(addresses, rows.mask[:, None] & ks.mask[None, :], 0.0 if kind.is_floating() else 0)
    return to_mma_type(values, dtype)


@triton.jit
def packed_weight(
    matmul: GemmArguments, tile: Tile, columns: Indices, ks: Indices, k: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Returns `(q - zeros) * scales` for the 64 of K from `k` on, rounded to the dtype of `a`."""
    tl.static_assert(spec.tile_k == 64)
    weight = matmul.weights[0]
    if spec.packed.bits == 4:
        q = _nibbles(weight.b, tile.column, matmul.n, k, spec)
    else:
        q = operand(weight.b, 0, columns, ks, 1, spec).to(tl.uint8, bitcast=True)
        if spec.packed.signed:
            q = q ^ 0x80
    # In the low bits of 2^23 an integer is a float already, without the slow conversion unit.
    offset: tl.constexpr = 2 ** (spec.packed.bits - 1) if spec.packed.signed else 0
    values = (q.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + offset)
    if spec.packed.zeros is not None:
        values -= _by_group(weight.zeros, element(spec.packed.zeros), columns, k, tile.k_end, spec.packed.group)
    if spec.packed.group != 0:
        values *= _by_group(weight.scales, element(spec.packed.scales), columns, k, tile.k_end, spec.packed.group)
    return to_mma_type(rounded(values, element(spec.a), False), element(spec.a))


@triton.jit
def _by_group(
    view: View, dtype: tl.constexpr, columns: Indices, k: tl.tensor, end: tl.tensor, group: tl.constexpr
) -> tl.tensor:
    row = k // group if group != 0 else 0
    values = load(view, dtype, 0, row, columns.at, columns.mask).to(tl.float32)[:, None]
    if group == 32:
        second = load(view, dtype, 0, row + 1, columns.at, columns.mask & (k + 32 < end)).to(tl.float32)[:, None]
        values = tl.where(tl.arange(0, 64)[None, :] < 32, values, second)
    return values


@triton.jit
def _nibbles(view: View, column: tl.tensor, n: tl.tensor, k: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Returns one chunk of each 4-bit block. The view's groups are blocks along N, and its rows blocks along K."""
    blocks: tl.constexpr = spec.tile_n // 16
    block = column // 16 + tl.arange(0, blocks)[:, None]
    word = (k // 64 % 2) * 128 + tl.arange(0, 128)[None, :]
    if spec.layouts[1].name == "K_MAJOR":
        start = tl.multiple_of(view.address.to(tl.pointer_type(tl.int32)), 16)
        addresses = start + block * align_up(view.group_stride, 4) + (k // 128 * align_up(view.row_stride, 4) + word)
    else:
        addresses = pointer(view.address, tl.int32) + block * view.group_stride
        addresses += k // 128 * view.row_stride + word * view.column_stride
    words = tl.load(addresses, block * 16 < n, 0)
    # Each join adds a digit: odd, then the half of K, then the half of N.
    words = tl.join(words, words >> 16)
    words = tl.join(words, words >> 8)
    words = tl.join(words, words >> 4) & 15
    digits = tl.reshape(words, (blocks, 8, 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(digits, (0, 6, 1, 3, 5, 2, 4)), (spec.tile_n, 64))
