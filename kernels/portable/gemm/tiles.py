"""The tile scheduler: finds the matmul and the tile of a block. Only this tells the forms apart."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import GemmArguments, View, WeightViews
from cutlass_ops.kernels.portable.gemm.memory import INTERPRETED, as_view, element, load, pointer, vector_size

_GROUP_M = tl.constexpr(8)  # Blocks that run together cover this many tiles of rows, and so share operands in L2.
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
def find(matmul: GemmArguments, spec: tl.constexpr) -> tl.tuple:
    """Returns the matmul that this block works on, and its tile."""
    index = tl.program_id(0)
    if spec.form.name == "RAGGED_M":
        tile = _ragged_m_tile(matmul, index, spec)
    elif spec.form.name == "MERGED":
        matmul, index = _member(matmul, index, spec)
        tile = _dense_tile(matmul, index, spec)
    elif spec.form.name == "LIST":
        matmul, index = _record(matmul, index, spec)
        tile = _dense_tile(matmul, index, spec)
    else:
        tile = _dense_tile(matmul, index, spec)
        if spec.form.name == "RAGGED_K":
            tile = _ragged_k_tile(matmul, tile)
    return matmul, tile


@triton.jit
def _tile_count(size: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return (size.to(tl.int32) + (tile - 1)) // tile


@triton.jit
def _swizzle(index: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor) -> tl.tuple:
    first = index // tiles_n // _GROUP_M * _GROUP_M
    height = tl.maximum(tl.minimum(tiles_m - first, _GROUP_M), 1)
    within = index - first * tiles_n
    return first + within % height, within // height


@triton.jit
def _dense_tile(matmul: GemmArguments, index: tl.tensor, spec: tl.constexpr) -> Tile:
    tiles_m, tiles_n = _tile_count(matmul.m, spec.tile_m), _tile_count(matmul.n, spec.tile_n)
    group = index // (tiles_m * tiles_n)
    i, j = _swizzle(index - group * tiles_m * tiles_n, tiles_m, tiles_n)
    zero, m, k = index * 0, matmul.m.to(tl.int32), matmul.k.to(tl.int32)
    return Tile(group, i * spec.tile_m, j * spec.tile_n, zero, m, zero, k, zero == 0)


@triton.jit
def _maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _ragged_m_tile(matmul: GemmArguments, index: tl.tensor, spec: tl.constexpr) -> Tile:
    """Finds a ragged tile. Offsets count as their clamped running maximum; rows past the last are one more group."""
    m, groups = matmul.m.to(tl.int32), matmul.groups.to(tl.int32)
    offsets, tiles_n = matmul.grouping.offsets, _tile_count(matmul.n, spec.tile_n)
    wanted = index // tiles_n  # among all groups' tiles of rows
    group, begin, end, before = index * 0, index * 0, index * 0, index * 0
    scanned, reached, counted = index * 0, index * 0, index * 0
    while (counted <= wanted) & (scanned <= groups):
        ids = scanned + tl.arange(0, _OFFSETS_AT_ONCE)
        previous = tl.where(ids > groups, m, load(offsets, tl.int32, 0, 0, ids - 1, (ids > 0) & (ids <= groups)))
        own = tl.where(ids >= groups, m, load(offsets, tl.int32, 0, 0, ids, ids < groups))
        begins = tl.minimum(tl.maximum(tl.associative_scan(previous, 0, _maximum), reached), m)
        ends = tl.minimum(tl.maximum(begins, own), m)
        counts = tl.where(ends > begins, _tile_count(ends - begins // spec.row_grain * spec.row_grain, spec.tile_m), 0)
        afters = counted + tl.cumsum(counts, 0)
        # Every sequence here rises, so the groups up to the wanted one have its values as their maximum.
        is_reached = afters - counts <= wanted
        group, before = _last(ids, afters - counts, is_reached)
        begin, end = _last(begins, ends, is_reached)
        reached, counted = _last(ends, afters, ids >= 0)
        scanned += _OFFSETS_AT_ONCE
    first = begin // spec.row_grain * spec.row_grain
    i, j = _swizzle(index - before * tiles_n, _tile_count(end - first, spec.tile_m), tiles_n)
    is_live = group < groups
    k = tl.where(is_live, matmul.k.to(tl.int32), 0)
    end = tl.where(wanted < counted, end, begin)
    return Tile(tl.minimum(group, groups - 1), first + i * spec.tile_m, j * spec.tile_n, begin, end, k * 0, k, is_live)


@triton.jit
def _last(x: tl.tensor, y: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Returns the last of two rising sequences that are not negative, in one reduction."""
    both = tl.max(tl.where(mask, x.to(tl.int64) << 32 | y.to(tl.int64), 0), 0)
    return (both >> 32).to(tl.int32), both.to(tl.int32)


@triton.jit
def _ragged_k_tile(matmul: GemmArguments, tile: Tile) -> Tile:
    offsets, begin, scanned = matmul.grouping.offsets, tile.group * 0, tile.group * 0
    while scanned < tile.group:
        ids = scanned + tl.arange(0, _OFFSETS_AT_ONCE)
        begin = tl.maximum(begin, tl.max(load(offsets, tl.int32, 0, 0, ids, ids < tile.group), 0))
        scanned += _OFFSETS_AT_ONCE
    begin = tl.minimum(begin, tile.k_end)
    end = tl.minimum(tl.maximum(begin, load(offsets, tl.int32, 0, 0, tile.group, tile.is_live)), tile.k_end)
    return Tile(tile.group, tile.row, tile.column, tile.row_begin, tile.row_end, begin, end, end > begin)


@triton.jit
def _select_view(condition: tl.tensor, x: View, y: View) -> View:
    return View(
        tl.where(condition, x.address, y.address),
        tl.where(condition, x.row_stride, y.row_stride),
        tl.where(condition, x.column_stride, y.column_stride),
        x.group_stride,
    )


@triton.jit
def _select_weight(condition: tl.tensor, x: WeightViews, y: WeightViews) -> WeightViews:
    operands: tl.tuple = ()
    for i in tl.static_range(len(x.operands)):
        operands = operands + (_select_view(condition, x.operands[i], as_view(y.operands[i])),)  # noqa: RUF005
    scales, zeros = _select_view(condition, x.scales, y.scales), _select_view(condition, x.zeros, y.zeros)
    return WeightViews(_select_view(condition, x.b, y.b), scales, zeros, operands)


@triton.jit
def _member(whole: GemmArguments, index: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Returns the member of a merged matmul as a matmul of its own, and the index among its tiles."""
    weight, n, column = whole.weights[0], whole.widths[0], whole.widths[0] * 0
    for i in tl.static_range(1, len(whole.weights)):
        tiles = _tile_count(whole.m, spec.tile_m) * _tile_count(n, spec.tile_n)
        is_past = index >= tiles
        weight = _select_weight(is_past, whole.weights[i], weight)
        index, column = tl.where(is_past, index - tiles, index), tl.where(is_past, column + n, column)
        n = tl.where(is_past, whole.widths[i], n)
    address = whole.out.address + column * (16 // vector_size(element(spec.epilogue.out)))
    out = View(address, whole.out.row_stride, whole.out.column_stride, whole.out.group_stride)
    member = GemmArguments(
        whole.m, n, whole.k, whole.groups, whole.a, whole.a_scales, (weight,), out, whole.operands, whole.grouping,
        (), (), (),  # Triton 3.6 cannot convert a default.
    )  # fmt: skip
    return member, index


@triton.jit
def _view(words: tl.tensor, i: tl.constexpr) -> View:
    address = tl.load(words + 4 + 3 * i)
    return View(address, tl.load(words + 5 + 3 * i), tl.load(words + 6 + 3 * i), address * 0)


@triton.jit
def _views(words: tl.tensor, first: tl.constexpr, count: tl.constexpr) -> tl.tuple:
    views: tl.tuple = ()
    for i in tl.static_range(count):
        views = views + (_view(words, first + i),)  # noqa: RUF005
    return views


@triton.jit
def _record(blank: GemmArguments, index: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Returns the group of a list, found by bisection, and the index among its tiles."""
    table = pointer(blank.grouping.table, tl.int64)
    low, high = index * 0, blank.groups.to(tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        is_past = tl.load(table + middle * spec.record_words) <= index
        low, high = tl.where(is_past, middle, low), tl.where(is_past, high, middle)
    words = table + low * spec.record_words
    m, n, k = tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    by_column: tl.constexpr = len(blank.weights[0].operands)
    weight = WeightViews(_view(words, 3), _view(words, 4), blank.weights[0].zeros, _views(words, 5, by_column))
    a, a_scales, out = _view(words, 0), _view(words, 1), _view(words, 2)
    shared = _views(words, 5 + by_column, len(blank.operands))
    group = GemmArguments(m, n, k, blank.groups, a, a_scales, (weight,), out, shared, blank.grouping, (), (), ())
    return group, index - tl.load(words).to(tl.int32)
