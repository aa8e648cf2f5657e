"""The matmul: a block finds its tile, sums it along K and writes it. Beside it, the writer of a list's records."""

import triton
import triton.language as tl

from cutlass_ops.kernels.portable.gemm.epilogue import write
from cutlass_ops.kernels.portable.gemm.mainloop import products
from cutlass_ops.kernels.portable.gemm.memory import element, pointer
from cutlass_ops.kernels.portable.gemm.operands import gathered, indices
from cutlass_ops.kernels.portable.gemm.spec import MAX_SPLITS, Arguments
from cutlass_ops.kernels.portable.gemm.tiles import find

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)


@triton.jit
def cutlass_ops_matmul(args: Arguments, spec: tl.constexpr) -> None:
    matmul, tile = find(args.matmul, spec)
    if tile.row_begin < tile.row_end:
        rows = indices(tile.row, spec.tile_m, tile.row_end, spec.row_grain)
        if spec.gather is not None:
            rows = gathered(matmul.grouping, rows, element(spec.gather))
        if spec.stage.name == "FINISH":
            first = _reduce_splits(args, 0, spec)
            second = _reduce_splits(args, 1, spec) if spec.epilogue.sides == 2 else first
        else:
            first, second = products(args, matmul, tile, rows, spec)
        if spec.stage.name == "SPLIT":
            tl.store(_partial(args, tl.program_id(1), 0, spec), first)
            if spec.epilogue.sides == 2:
                tl.store(_partial(args, tl.program_id(1), 1, spec), second)
        else:
            write(matmul, tile, rows, first, second, spec)


@triton.jit
def _partial(args: Arguments, split: tl.tensor, side: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Returns addresses in the workspace, which is `[tiles, splits, sides, tile_m, tile_n]`."""
    kind: tl.constexpr = tl.int32 if element(spec.a).is_int() else tl.float32
    index = (tl.program_id(0) * args.splits + split) * spec.epilogue.sides + side
    start = tl.multiple_of(args.workspace.to(tl.pointer_type(kind)), 16) + index * (spec.tile_m * spec.tile_n)
    return start + tl.arange(0, spec.tile_m)[:, None] * spec.tile_n + tl.arange(0, spec.tile_n)[None, :]


@triton.jit
def _reduce_splits(args: Arguments, side: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    total = tl.load(_partial(args, 0, side, spec))
    for split in tl.static_range(1, _MAX_SPLITS):  # Unrolled, so that the loads overlap.
        total += tl.load(_partial(args, split, side, spec), split < args.splits, 0)
    return total


@triton.jit
def cutlass_ops_matmul_table(args: tl.tuple, spec: tl.constexpr) -> None:
    """Writes the words `args[1:]` to the address `args[0]`."""
    table = pointer(args[0], tl.int64)
    for i in tl.static_range(1, len(args)):
        tl.store(table + (i - 1), args[i])
