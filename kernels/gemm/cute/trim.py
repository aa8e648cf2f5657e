"""Clears what a stage holds of other groups, when K is ragged. It may be NaN, so both operands are cleared."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import bits_between
from cutlass_ops.kernels.gemm.cute.operands import OperandLayout


@cute.jit
def trim(layout: OperandLayout, address: Int32, begin: Int32, end: Int32, threads: int) -> None:
    """Keeps the elements of K from `begin` to `end`, counted from the stage's first. `threads` threads call it."""
    for piece in cutlass.range(cute.arch.thread_idx()[0] & threads - 1, layout.stage_bytes // 16, threads, unroll=1):
        _trim_piece(layout, address + 16 * piece, piece, begin, end)


def _trim_piece(layout: OperandLayout, address: Int32, piece: Int32, begin: Int32, end: Int32) -> None:
    line = piece >> 3
    if not layout.majors[0]:  # A line of 128 bytes has one K.
        k = line & layout.tile_k - 1
        ptx.store_shared(address, [Int32(0)] * 4, when=(k < begin) | (k >= end))
        return
    first, size = ((piece ^ line) & 7) * 16, layout.dtype.itemsize
    kept = [bits_between(8 * (begin * size - first - i), 8 * (end * size - first - i)) for i in range(0, 16, 4)]
    ptx.store_shared(
        address, [word & mask for word, mask in zip(ptx.load_shared(Int32, 4, address), kept, strict=True)]
    )
