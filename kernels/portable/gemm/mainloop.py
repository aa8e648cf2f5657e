"""The mainloop: accumulates one tile's products along K."""

import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import GemmArguments, WeightViews
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.portable.arithmetic import bound
from cutlass_ops.kernels.portable.gemm.memory import align_up, element, load, vector_size
from cutlass_ops.kernels.portable.gemm.operands import Indices, indices, operand
from cutlass_ops.kernels.portable.gemm.packed import packed_weight
from cutlass_ops.kernels.portable.gemm.spec import Arguments
from cutlass_ops.kernels.portable.gemm.tiles import Tile

_BLOCK = tl.constexpr(BLOCK)
_RUN = tl.constexpr(16)  # elements: whole runs of 16 bytes in any dtype


@triton.jit
def products(args: Arguments, matmul: GemmArguments, tile: Tile, rows: Indices, spec: tl.constexpr) -> tl.tuple:
    """Returns the accumulators of both sides, each `[tile_m, tile_n]`. Without a gate, the second is zeros."""
    kind: tl.constexpr = tl.int32 if element(spec.a).is_int() else tl.float32
    if spec.swaps:
        first = tl.full((spec.tile_n, spec.tile_m), 0, kind)
    else:
        first = tl.full((spec.tile_m, spec.tile_n), 0, kind)
    second = first

    begin, end = tile.k_begin, tile.k_end
    if spec.form.name == "RAGGED_K":
        begin = align_up(begin, _RUN)
        end = tl.maximum(end // _RUN * _RUN, begin)
    if spec.stage.name == "SPLIT":
        count = ((end + (spec.tile_k - 1)) // spec.tile_k).to(tl.int64)
        begin = (count * tl.program_id(1) // args.splits).to(tl.int32) * spec.tile_k
        end = tl.minimum((count * (tl.program_id(1) + 1) // args.splits).to(tl.int32) * spec.tile_k, end)
    for step in range(bound((end - begin + (spec.tile_k - 1)) // spec.tile_k)):
        k = begin + step * spec.tile_k
        first, second = _step(matmul, tile, rows, indices(k, spec.tile_k, end, spec.k_grain), k, first, second, spec)

    if spec.form.name == "RAGGED_K":  # One more step takes the two ends, which are not whole runs.
        i = tl.arange(0, 2 * _RUN)
        at = tl.where(i < _RUN, tile.k_begin + i, end + i - _RUN)
        ends = Indices(at, at < tl.where(i < _RUN, tl.minimum(begin, tile.k_end), tile.k_end))
        first, second = _step(matmul, tile, rows, ends, begin, first, second, spec)
    if spec.swaps:
        first, second = tl.trans(first), tl.trans(second)
    if spec.epilogue.interleaved:  # So far they are two adjacent runs of the weight's columns.
        in_order = tl.permute(tl.join(first, second), (0, 2, 1))
        first, second = tl.split(tl.reshape(in_order, (spec.tile_m, spec.tile_n, 2)))
    return first, second


@triton.jit
def _step(
    matmul: GemmArguments,
    tile: Tile,
    rows: Indices,
    ks: Indices,
    k: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    a = operand(matmul.a, tile.group, rows, ks, 0, spec)
    first = _add_product(matmul, tile, rows, ks, k, a, first, 0, spec)
    if spec.epilogue.sides == 2:
        second = _add_product(matmul, tile, rows, ks, k, a, second, 1, spec)
    return first, second


@triton.jit
def side_of(
    matmul: GemmArguments, tile: Tile, index: tl.constexpr, grain: tl.constexpr, spec: tl.constexpr
) -> tl.tuple:
    """Returns a side's weight, the first of its columns in this tile, and all of them."""
    n = matmul.n.to(tl.int32)
    if spec.halves:
        weight, start = matmul.weights[0], index * align_up(n, grain)
    else:
        weight, start = matmul.weights[index], n * 0
    return weight, start + tile.column, indices(start + tile.column, spec.tile_n, start + n, grain)


@triton.jit
def _add_product(
    matmul: GemmArguments, tile: Tile, rows: Indices, ks: Indices, k: tl.tensor, a: tl.tensor,
    accumulator: tl.tensor, index: tl.constexpr, spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    layout: tl.constexpr = spec.layouts[1 + index].name
    grain: tl.constexpr = vector_size(element(spec.b)) if layout == "ROW_MAJOR" else 1
    weight, column, columns = side_of(matmul, tile, index, grain, spec)
    width = matmul.n.to(tl.int32)
    if spec.epilogue.interleaved:
        column, width = 2 * tile.column + index * spec.tile_n, 2 * width
        columns = indices(column, spec.tile_n, width, grain)
    if spec.packed is not None:
        b = packed_weight(weight, tile, column, width, columns, ks, k, spec)
    else:
        b = operand(weight.b, tile.group, columns, ks, 1 + index, spec)
    if spec.swaps:
        left, right = b, tl.trans(a)
    else:
        left, right = a, tl.trans(b)

    if spec.blockwise:
        accumulator += tl.dot(left, right) * _block_scales(matmul, weight, tile, rows, column, columns, k, index, spec)
    elif spec.promotes and spec.capability == 90:
        accumulator += tl.dot(left, right)
    elif spec.promotes and spec.has_fp8:
        # Without a limit, which Hopper has by default, Triton would move the addition into the tensor cores.
        accumulator += tl.dot(left, right, max_num_imprecise_acc=32)
    else:
        accumulator = tl.dot(left, right, accumulator, out_dtype=accumulator.dtype)
    return accumulator


@triton.jit
def _block_scales(
    matmul: GemmArguments, weight: WeightViews, tile: Tile, rows: Indices, column: tl.tensor, columns: Indices,
    k: tl.tensor, index: tl.constexpr, spec: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    by_row = load(matmul.a_scales, tl.float32, tile.group, rows.at, k // _BLOCK, rows.mask)
    by_row = by_row[None, :] if spec.swaps else by_row[:, None]
    block = column // _BLOCK
    scales = by_row * load(weight.scales, tl.float32, tile.group, k // _BLOCK, block, tile.is_live)
    if spec.halves and index == 1:  # The second half may start inside a block, and its tiles then span two.
        edge = (block + 1) * _BLOCK
        following = load(weight.scales, tl.float32, tile.group, k // _BLOCK, block + 1, edge < 2 * matmul.n)
        is_past = columns.at >= edge
        scales = tl.where(is_past[:, None] if spec.swaps else is_past[None, :], by_row * following, scales)
    return scales
