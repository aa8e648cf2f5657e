"""Reads a warp's 16 rows of an accumulator from tensor memory. They arrive in the layout that the epilogue takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.cute.warp_epilogue import WarpEpilogue
from cutlass_ops.kernels.sm100 import tensor_memory
from cutlass_ops.kernels.sm100.gemm.config import OCTETS_PER_LOAD, GemmSpec


@dataclass(frozen=True)
class TmemAccumulator:
    spec: GemmSpec
    address: Int32  # of the warp's first lane, and the slot's first column
    unwritten: Boolean | None  # A tile of no steps has had no MMA, and holds what an earlier tile left.

    def blocks(self) -> list[cute.Tensor]:
        """Returns all of a swapped tile, which is small."""
        config = self.spec.config
        octets = min(config.columns // 8, OCTETS_PER_LOAD)
        fragments = [cute.make_rmem_tensor(config.columns // 2, Float32) for _ in range(config.blocks)]
        for block, fragment in enumerate(fragments):
            for column in range(0, config.columns, 8 * octets):
                for i, value in enumerate(self._read(config.first_column(0, block) + column, octets), column // 2):
                    fragment[i] = value
        return fragments

    def read_octets(self, octets: Sequence[int]) -> dict[int, Float32]:
        """Returns adjacent runs of 8 columns of each side of an unswapped tile, by their places in a whole fragment."""
        spec, values = self.spec, dict[int, Float32]()
        for side in range(spec.epilogue.sides):
            for octet in octets[::OCTETS_PER_LOAD]:
                place, column = side * spec.out_tile_n + 8 * octet, spec.accumulator_column(side, 8 * octet)
                if spec.interleaved:  # The accumulator is in the weight's order, with two columns for each output.
                    place = column = 8 * (2 * octet + side * OCTETS_PER_LOAD)
                values.update(enumerate(self._read(column, OCTETS_PER_LOAD), place // 2))
        return values

    def _read(self, column: int, octets: int) -> Sequence[Float32]:
        values = tensor_memory.load_fragments(self.address + column, octets)
        return values if self.unwritten is None else [ptx.select(self.unwritten, Float32(0), x) for x in values]


@dataclass(frozen=True)
class StreamedEpilogue(WarpEpilogue):
    """Reads the accumulator a chunk at a time, as the store asks for them, so a wide tile takes few registers."""

    source: TmemAccumulator

    def values(self, block: int, octets: Sequence[int], tiles: Mapping[str, Sequence[Float32]]) -> list[Float32]:
        return WarpEpilogue.values(replace(self, accumulators=[self.source.read_octets(octets)]), block, octets, tiles)
