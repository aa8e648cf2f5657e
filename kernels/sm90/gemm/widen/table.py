"""Widens codes that pick from a table of 16 values. Each lane holds one entry, and a shuffle looks it up."""

import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.sm90.gemm.widen.element import Element


class Table(Element):
    def from_nibbles(self, word: Int32) -> list[list[Float32]]:
        # A shuffle reads five bits of the lane's number. The warp holds the table twice, so the fifth may be anything.
        entry = ptx.pick(cute.arch.lane_idx() & 15, [Float32(value) for value in self.packed.values])
        return [[cute.arch.shuffle_sync(entry, word >> 4 * i + half) for half in (0, 16)] for i in range(4)]
