"""Loads the epilogue's operands for one tile, applies its terms, and stores the result."""

import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import GemmArguments, View
from cutlass_ops.kernels.portable.arithmetic import to_fp32
from cutlass_ops.kernels.portable.gemm.formulas import apply_epilogue
from cutlass_ops.kernels.portable.gemm.mainloop import side_of
from cutlass_ops.kernels.portable.gemm.memory import (
    align_up,
    aligned_pointer,
    as_view,
    element,
    load,
    pointer,
    rounded,
    vector_size,
)
from cutlass_ops.kernels.portable.gemm.operands import Indices, indices
from cutlass_ops.kernels.portable.gemm.tiles import Tile


@triton.jit
def write(
    matmul: GemmArguments, tile: Tile, sources: Indices, first: tl.tensor, second: tl.tensor, spec: tl.constexpr
) -> None:
    """Applies the epilogue and stores a tile. `sources` are the rows of `a`, not the output's if gathered."""
    at = tile.row + tl.arange(0, spec.tile_m)
    rows = Indices(at, (at >= tile.row_begin) & (at < tile.row_end))
    sides: tl.constexpr = spec.epilogue.sides
    shared: tl.tuple = ()
    columns: tl.tuple = ()
    for i in tl.static_range(len(matmul.operands)):
        shared = shared + (_shared_operand(matmul, tile, sources, rows, i, spec),)  # noqa: RUF005
    for side in tl.static_range(sides):
        for i in tl.static_range(len(matmul.weights[0].operands)):
            columns = columns + (_column_operand(matmul, tile, side, i, spec),)  # noqa: RUF005
    result = apply_epilogue(spec.epilogue, (first, second), shared, columns)
    # A dead tile's accumulator is zero already. And given a select made straight on it, ptxas 12.8 drops the WGMMAs.
    if len(shared) + len(columns) > 0 and (spec.form.name == "RAGGED_M" or spec.form.name == "RAGGED_K"):
        result = tl.where(tile.is_live, result, 0.0)
    # On sm89 Triton's own cast to FP8 rounds twice.
    result = rounded(result, element(spec.epilogue.out), spec.capability >= 90)
    addresses, mask = _addresses(matmul.out, result.dtype, matmul, tile, rows, spec)
    tl.store(addresses, result, mask)


@triton.jit
def _shared_operand(
    matmul: GemmArguments, tile: Tile, sources: Indices, rows: Indices, i: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    view = as_view(matmul.operands[i])
    kind: tl.constexpr = element(spec.epilogue.shared_operands[i].content)
    staging: tl.constexpr = spec.epilogue.shared_operands[i].staging.name
    if staging == "A_ROW":
        values = load(view, kind, tile.group, sources.at, 0, sources.mask)[:, None]
    elif staging == "ROW":
        values = load(view, kind, tile.group, rows.at, 0, rows.mask)[:, None]
    elif staging == "TILE":
        addresses, mask = _addresses(view, kind, matmul, tile, rows, spec)
        values = to_fp32(tl.load(addresses, mask, 0))
    else:
        values = to_fp32(tl.load(pointer(view.address, kind)))
    return values


@triton.jit
def _column_operand(
    matmul: GemmArguments, tile: Tile, side: tl.constexpr, i: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    weight, _, columns = side_of(matmul, tile, side, 1, spec)
    view, mask = as_view(weight.operands[i]), columns.mask
    if spec.epilogue.column_operands[i].is_optional:
        mask = mask & (view.address != 0)
    return load(view, element(spec.epilogue.column_operands[i].content), tile.group, 0, columns.at, mask)[None, :]


@triton.jit
def _addresses(
    view: View, kind: tl.constexpr, matmul: GemmArguments, tile: Tile, rows: Indices, spec: tl.constexpr
) -> tl.tuple:
    """Returns the addresses of the tile in a tensor shaped like the output, and their mask."""
    columns = indices(tile.column, spec.tile_n, matmul.n.to(tl.int32), vector_size(kind) if spec.aligned else 1)
    i, j = rows.at.to(tl.int64)[:, None], columns.at[None, :]
    if spec.aligned:
        addresses = aligned_pointer(view, tile.group, kind) + i * align_up(view.row_stride, vector_size(kind)) + j
    else:
        addresses = pointer(view.address, kind) + view.group_stride * tile.group + i * view.row_stride
        addresses += j * view.column_stride
    return addresses, rows.mask[:, None] & columns.mask[None, :]
