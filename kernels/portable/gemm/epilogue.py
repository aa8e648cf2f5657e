"""Loads the terms of `common.epilogue` for one tile, applies it, and stores the result."""

import triton
import triton.language as tl

from cutlass_ops.kernels.common.gemm_arguments import View
from cutlass_ops.kernels.portable.arithmetic import to_fp32
from cutlass_ops.kernels.portable.gemm.arguments import Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.formulas import affine, finish, without_zero_point
from cutlass_ops.kernels.portable.gemm.mainloop import side_of
from cutlass_ops.kernels.portable.gemm.memory import (
    aligned_pointer,
    element,
    load,
    multiple,
    pointer,
    rounded,
    run_of,
)
from cutlass_ops.kernels.portable.gemm.operands import Lines, lines
from cutlass_ops.kernels.portable.gemm.tiles import Tile


@triton.jit
def write(
    args: Arguments, matmul: Matmul, tile: Tile, sources: Lines, first: tl.tensor, second: tl.tensor, spec: tl.constexpr
) -> None:
    """`sources` are the rows of `a`, which a gather makes differ from those of the output."""
    rows = tile.row + tl.arange(0, spec.tile_m)
    is_own = (rows >= tile.row_begin) & (rows < tile.row_end)
    first = _side(args, matmul, tile, sources, first, 0, spec)
    second_side, residual, factor = None, None, None
    if spec.epilogue.gated:
        second_side = _side(args, matmul, tile, sources, second, 1, spec)
    if spec.epilogue.residual is not None:
        kind: tl.constexpr = element(spec.epilogue.residual)
        addresses, mask = _addresses(args.residual, kind, matmul, tile, rows, is_own, spec)
        residual = to_fp32(tl.load(addresses, mask, 0))
    if spec.epilogue.row_weight is not None:
        factor = load(args.grouping.row_weight, element(spec.epilogue.row_weight), 0, rows, 0, is_own)[:, None]
    if spec.epilogue.out_scale:
        factor = tl.div_rn(1.0, tl.load(pointer(args.out_scale, tl.float32)))
    result = finish(first, second_side, spec.epilogue.activation, residual, factor, spec.epilogue.gate)
    # A dead tile's sums are zeros already. And given a choice made straight on them, ptxas 12.8 drops the WGMMAs.
    has_terms: tl.constexpr = (
        spec.epilogue.scaled or spec.epilogue.bias is not None or spec.epilogue.row_weight is not None
    )
    if has_terms and (spec.form.name == "RAGGED_M" or spec.form.name == "RAGGED_K"):
        result = tl.where(tile.is_live, result, 0.0)
    # On sm89 Triton's own cast to FP8 rounds twice.
    result = rounded(result, element(spec.epilogue.out), spec.capability >= 90)
    addresses, mask = _addresses(matmul.out, result.dtype, matmul, tile, rows, is_own, spec)
    tl.store(addresses, result, mask)


@triton.jit
def _side(
    args: Arguments, matmul: Matmul, tile: Tile, rows: Lines, sums: tl.tensor, index: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    side, _, columns = side_of(matmul, tile, index, 1, spec)
    if spec.epilogue.zero_point:
        azp = load(args.zeros, tl.int32, 0, rows.at, 0, rows.mask).to(tl.int64)[:, None]
        azp_adj = load(args.azp_adj, tl.int32, 0, 0, columns.at, columns.mask).to(tl.int64)[None, :]
        sums = without_zero_point(sums.to(tl.int64), azp, azp_adj)
    scale_a, scale_b, bias = None, None, None
    if spec.epilogue.scaled:
        scale_a = load(matmul.scale_a, tl.float32, tile.group, rows.at, 0, rows.mask)[:, None]
        scale_b = load(side.scale, tl.float32, tile.group, 0, columns.at, columns.mask)[None, :]
    if spec.epilogue.channel_scale is not None:
        scale_b = load(side.scale, element(spec.epilogue.channel_scale), 0, 0, columns.at, columns.mask)[None, :]
    if spec.epilogue.bias is not None:
        mask = columns.mask & (side.bias.address != 0)  # Only some sides may have one.
        bias = load(side.bias, element(spec.epilogue.bias), tile.group, 0, columns.at, mask)[None, :]
    return affine(sums.to(tl.float32), scale_a, scale_b, bias)


@triton.jit
def _addresses(
    view: View, kind: tl.constexpr, matmul: Matmul, tile: Tile, rows: tl.tensor, is_own: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """Of the tile in a tensor shaped like the output, and their mask."""
    columns = lines(tile.column, spec.tile_n, matmul.n.to(tl.int32), run_of(kind) if spec.aligned else 1)
    i, j = rows.to(tl.int64)[:, None], columns.at[None, :]
    if spec.aligned:
        addresses = aligned_pointer(view, tile.group, kind) + i * multiple(view.row_stride, run_of(kind)) + j
    else:
        addresses = pointer(view.address, kind) + view.group_stride * tile.group + i * view.row_stride
        addresses += j * view.column_stride
    return addresses, is_own[:, None] & columns.mask[None, :]
