"""Which tile of which matmul a block computes. This is all that tells the forms apart."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cutlass_ops.kernels.common.gemm_arguments import Side, View
from cutlass_ops.kernels.portable.gemm import arguments
from cutlass_ops.kernels.portable.gemm.arguments import Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.memory import INTERPRETED, element, load, pointer, run_of

_BAND = tl.constexpr(8)  # Blocks that run together cover this many tiles of rows, and so share operands in L2.
_OFFSETS_AT_ONCE = tl.constexpr(16 if INTERPRETED else 128)


class Tile(NamedTuple):
    group: Any
    row: Any  # its first, which may lie before the group's
    column: Any
    row_begin: Any  # The rows that it may write. With none, the block has no work.
    row_end: Any
    k_begin: Any
    k_end: Any
    is_live: Any  # or else it belongs to no group, and is zeros


@triton.jit
def find(args: Arguments, spec: tl.constexpr) -> tl.tuple:
    """The matmul and the tile."""
    index, matmul = tl.program_id(0), args.matmul
    if spec.form.name == "RAGGED_M":
        tile = _among_rows(args, index, spec)
    elif spec.form.name == "MERGED":
        matmul, index = _member(args, index, spec)
        tile = _whole(matmul, index, spec)
    elif spec.form.name == "LIST":
        matmul, index = _record(args, index)
        tile = _whole(matmul, index, spec)
    else:
        tile = _whole(matmul, index, spec)
        if spec.form.name == "RAGGED_K":
            tile = _along_k(args, tile)
    return matmul, tile


@triton.jit
def _count(size: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return (size.to(tl.int32) + (tile - 1)) // tile


@triton.jit
def _in_bands(index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    first = index // tiles_n // _BAND * _BAND
    height = tl.maximum(tl.minimum(tiles_m - first, _BAND), 1)
    within = index - first * tiles_n
    return first + within % height, within // height


@triton.jit
def _whole(matmul: Matmul, index: tl.tensor, spec: tl.constexpr) -> Tile:
    tiles_m, tiles_n = _count(matmul.m, spec.tile_m), _count(matmul.n, spec.tile_n)
    group = index // (tiles_m * tiles_n)
    i, j = _in_bands(index - group * tiles_m * tiles_n, tiles_m, tiles_n)
    zero, m, k = index * 0, matmul.m.to(tl.int32), matmul.k.to(tl.int32)
    return Tile(group, i * spec.tile_m, j * spec.tile_n, zero, m, zero, k, zero == 0)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _among_rows(args: Arguments, index: tl.tensor, spec: tl.constexpr) -> Tile:
    """Offsets are read as their running maximum, clamped. The rows past the last are one more group."""
    m, groups = args.matmul.m.to(tl.int32), args.groups.to(tl.int32)
    offsets, tiles_n = args.grouping.offsets, _count(args.matmul.n, spec.tile_n)
    wanted = index // tiles_n  # among all groups' tiles of rows
    group, begin, end, before = index * 0, index * 0, index * 0, index * 0
    scanned, reached, counted = index * 0, index * 0, index * 0
    while (counted <= wanted) & (scanned <= groups):
        ids = scanned + tl.arange(0, _OFFSETS_AT_ONCE)
        previous = tl.where(ids > groups, m, load(offsets, tl.int32, 0, ids - 1, 0, (ids > 0) & (ids <= groups)))
        own = tl.where(ids >= groups, m, load(offsets, tl.int32, 0, ids, 0, ids < groups))
        begins = tl.minimum(tl.maximum(tl.associative_scan(previous, 0, _larger), reached), m)
        ends = tl.minimum(tl.maximum(begins, own), m)
        counts = tl.where(ends > begins, _count(ends - begins // spec.row_grain * spec.row_grain, spec.tile_m), 0)
        afters = counted + tl.cumsum(counts, 0)
        # Every sequence here rises, so the groups up to the wanted one have its values as their maximum.
        is_reached = afters - counts <= wanted
        group, before = _last(ids, afters - counts, is_reached)
        begin, end = _last(begins, ends, is_reached)
        reached, counted = _last(ends, afters, ids >= 0)
        scanned += _OFFSETS_AT_ONCE
    first = begin // spec.row_grain * spec.row_grain
    i, j = _in_bands(index - before * tiles_n, _count(end - first, spec.tile_m), tiles_n)
    is_live = group < groups
    k = tl.where(is_live, args.matmul.k.to(tl.int32), 0)
    end = tl.where(wanted < counted, end, begin)
    return Tile(tl.minimum(group, groups - 1), first + i * spec.tile_m, j * spec.tile_n, begin, end, k * 0, k, is_live)


@triton.jit
def _last(x: tl.tensor, y: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Of two rising sequences that are not negative, in one reduction."""
    both = tl.max(tl.where(mask, x.to(tl.int64) << 32 | y.to(tl.int64), 0), 0)
    return (both >> 32).to(tl.int32), both.to(tl.int32)


@triton.jit
def _along_k(args: Arguments, tile: Tile) -> Tile:
    offsets, begin, scanned = args.grouping.offsets, tile.group * 0, tile.group * 0
    while scanned < tile.group:
        ids = scanned + tl.arange(0, _OFFSETS_AT_ONCE)
        begin = tl.maximum(begin, tl.max(load(offsets, tl.int32, 0, ids, 0, ids < tile.group), 0))
        scanned += _OFFSETS_AT_ONCE
    begin = tl.minimum(begin, tile.k_end)
    end = tl.minimum(tl.maximum(begin, load(offsets, tl.int32, 0, tile.group, 0, tile.is_live)), tile.k_end)
    return Tile(tile.group, tile.row, tile.column, tile.row_begin, tile.row_end, begin, end, end > begin)


@triton.jit
def _either(condition: tl.tensor, x: View, y: View) -> View:
    return View(
        tl.where(condition, x.address, y.address),
        tl.where(condition, x.row_stride, y.row_stride),
        tl.where(condition, x.column_stride, y.column_stride),
        x.group_stride,
    )


@triton.jit
def _member(args: Arguments, index: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The member of a merged matmul as a matmul of its own, and the index among its tiles."""
    whole = args.matmul
    side, n, column = whole.sides[0], args.widths[0], args.widths[0] * 0
    for i in tl.static_range(1, len(whole.sides)):
        tiles = _count(whole.m, spec.tile_m) * _count(n, spec.tile_n)
        is_past, following = index >= tiles, whole.sides[i]
        side = Side(
            _either(is_past, following.b, side.b),
            _either(is_past, following.scale, side.scale),
            _either(is_past, following.bias, side.bias),
        )
        index, column = tl.where(is_past, index - tiles, index), tl.where(is_past, column + n, column)
        n = tl.where(is_past, args.widths[i], n)
    address = whole.out.address + column * (16 // run_of(element(spec.epilogue.out)))
    out = View(address, whole.out.row_stride, whole.out.column_stride, whole.out.group_stride)
    return Matmul(whole.m, n, whole.k, whole.a, whole.scale_a, out, (side,)), index


@triton.jit
def _view(words: tl.tensor, i: tl.constexpr) -> View:
    address = tl.load(words + 4 + 3 * i)
    return View(address, tl.load(words + 5 + 3 * i), tl.load(words + 6 + 3 * i), address * 0)


@triton.jit
def _record(args: Arguments, index: tl.tensor) -> tl.tuple:
    """The group of a list, by bisection, and the index among its tiles."""
    table = pointer(args.grouping.table, tl.int64)
    low, high = index * 0, args.groups.to(tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        is_past = tl.load(table + middle * arguments.RECORD_WORDS) <= index
        low, high = tl.where(is_past, middle, low), tl.where(is_past, high, middle)
    words = table + low * arguments.RECORD_WORDS
    m, n, k = tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    side = Side(_view(words, 3), _view(words, 4), _view(words, 5))
    matmul = Matmul(m, n, k, _view(words, 0), _view(words, 1), _view(words, 2), (side,))
    return matmul, index - tl.load(words).to(tl.int32)
