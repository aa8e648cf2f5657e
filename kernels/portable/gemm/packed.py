"""Reads a tile `[columns, 64 of K]` of a packed weight, and widens it."""

from typing import Any

import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import View, WeightViews
from cutlass_ops.kernels.gemm.formats.packed import ENCODINGS
from cutlass_ops.kernels.portable.arithmetic import from_fp8
from cutlass_ops.kernels.portable.gemm.memory import (
    align_up,
    aligned_pointer,
    element,
    load,
    pointer,
    rounded,
    to_mma_type,
)
from cutlass_ops.kernels.portable.gemm.operands import Indices, operand
from cutlass_ops.kernels.portable.gemm.tiles import Tile


@triton.jit
def packed_weight(
    weight: WeightViews, tile: Tile, first: tl.tensor, n: tl.tensor, columns: Indices, ks: Indices, k: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the weights from column `first` of `n`, and from row `k`, scaled and rounded to the dtype of `a`."""
    tl.static_assert(spec.tile_k == 64)
    if spec.packed.bits == 4:
        codes = _nibbles(weight.b, tile.group, first, n, k, spec)
    else:
        codes = operand(weight.b, tile.group, columns, ks, 1, spec).to(tl.uint8, bitcast=True)
    values = _values(codes, spec)
    if spec.packed_element == "offset":
        words = _by_group(weight.scales, tl.int32, tile, columns, k, spec.packed.group)
        values = (values - 8) * (words << 16).to(tl.float32, bitcast=True)
        values += (words & -0x10000).to(tl.float32, bitcast=True)
    if spec.packed.zeros is not None:
        values -= _by_group(weight.zeros, element(spec.packed.zeros), tile, columns, k, spec.packed.group)
    if spec.packed.group != 0 and spec.packed_element != "offset":
        values *= _by_group(weight.scales, element(spec.packed.scales), tile, columns, k, spec.packed.group)
    return to_mma_type(rounded(values, element(spec.a), False), element(spec.a))


@triton.jit
def _values(codes: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Returns what the codes stand for, in fp32."""
    if spec.packed_element == "e2m1":
        half = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 16384.0
    elif spec.packed_element == "e4m3":
        values = from_fp8(codes, "e4m3", spec.has_fp8, tl.float16).to(tl.float32)
    elif spec.packed_element == "table":
        values = _looked_up(codes, 0, 8, spec)
    else:
        if spec.packed.signed and spec.packed.bits == 8:
            codes = codes ^ 0x80
        # In the low bits of 2^23 an integer is a float already, without the slow conversion unit.
        offset: tl.constexpr = 2 ** (spec.packed.bits - 1) if spec.packed.signed else 0
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + offset)
    return values


@triton.constexpr_function
def _entry(spec: Any, code: int) -> float:
    return ENCODINGS[spec.encoding].values[code]


@triton.jit
def _looked_up(codes: tl.tensor, first: tl.constexpr, bit: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Picks among `2 * bit` entries from `first`, by a tree of selects."""
    if bit == 1:
        values = tl.where(codes & 1 != 0, _entry(spec, first + 1), _entry(spec, first))
    else:
        upper = _looked_up(codes, first + bit, bit // 2, spec)
        values = tl.where(codes & bit != 0, upper, _looked_up(codes, first, bit // 2, spec))
    return values


@triton.jit
def _by_group(
    view: View, dtype: tl.constexpr, tile: Tile, columns: Indices, k: tl.tensor, group: tl.constexpr
) -> tl.tensor:
    row = k // group if group != 0 else 0
    values = _table_row(view, dtype, tile.group, row, columns.at, columns.mask)
    for i in tl.static_range(1, 64 // group if group != 0 else 1):
        mask = columns.mask & (k + i * group < tile.k_end)
        following = _table_row(view, dtype, tile.group, row + i, columns.at, mask)
        values = tl.where(tl.arange(0, 64)[None, :] < i * group, values, following)
    return values


@triton.jit
def _table_row(
    view: View, dtype: tl.constexpr, expert: tl.tensor, row: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if dtype.is_fp8():
        values = from_fp8(load(view, tl.uint8, expert, row, columns, mask), "e4m3", False, tl.float16)
    elif dtype == tl.uint8:  # e8m0
        values = (load(view, dtype, expert, row, columns, mask).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = load(view, dtype, expert, row, columns, mask)
    return (values if dtype == tl.int32 else values.to(tl.float32))[:, None]


@triton.jit
def _nibbles(
    view: View, expert: tl.tensor, first: tl.tensor, n: tl.tensor, k: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Returns half of each 4-bit block. The view's rows are blocks along N, and its columns words."""
    width: tl.constexpr = spec.packed_block_n
    blocks: tl.constexpr = spec.tile_n // width
    block = first // width + tl.arange(0, blocks)[:, None]
    i = tl.arange(0, 8 * width)[None, :]
    if width == 16:
        word = k // 64 * 128 + i
    else:  # Two of each lane's four words.
        word = k // 128 * 128 + k // 64 % 2 * 2 + i // 2 * 4 + i % 2
    if spec.layouts[1].name == "K_MAJOR":
        addresses = aligned_pointer(view, expert, tl.int32) + block * align_up(view.row_stride, 4) + word
    else:
        addresses = pointer(view.address, tl.int32) + expert * view.group_stride + block * view.row_stride
        addresses += word * view.column_stride
    words = tl.load(addresses, block * width < n, 0)
    # Each join adds a digit, in the order of `packed_layout`.
    words = tl.join(words, words >> 16)
    words = tl.join(words, words >> 8)
    words = tl.join(words, words >> 4) & 15
    if width == 16:
        digits = tl.permute(tl.reshape(words, (blocks, 8, 4, 4, 2, 2, 2)), (0, 6, 1, 3, 5, 2, 4))
    else:
        digits = tl.permute(tl.reshape(words, (blocks, 8, 4, 2, 2, 2, 2)), (0, 1, 3, 5, 6, 2, 4))
    return tl.reshape(digits, (spec.tile_n, 64))
