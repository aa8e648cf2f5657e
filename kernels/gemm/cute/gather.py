"""Picks the rows of `a` by index on their way to shared memory. TMA cannot, so two warps copy them."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32, Uint64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import GATHER_THREADS, STAGE_K_BYTES, TileSpec


def source_row(spec: TileSpec, arguments: GemmArguments, row: Int32) -> Int32:
    """Returns the row of `a` for a row of the output, or -1 if its index is out of range."""
    if spec.gather is None:
        return row
    rows = arguments.grouping.a_rows
    index = Int64(ptx.load(spec.gather, arguments.grouping.gather.at(spec.gather, 0, row, 0)))
    return ptx.select((index >= -rows) & (index < rows), Int32(ptx.select(index < 0, index + rows, index)), -1)


@dataclass(frozen=True)
class Gatherer:
    """Eight threads copy a row's 128 bytes, into the swizzle that TMA would have made."""

    spec: TileSpec
    arguments: GemmArguments
    pipeline: Pipeline
    address: Int32

    @cute.jit
    def load(self, tile: Tile, first_step: Int32, turn: Int32) -> None:
        thread = cute.arch.thread_idx()[0] & GATHER_THREADS - 1
        place, piece = thread >> 3, thread & 7
        rows = self._rows(tile, place)
        start = self.address + place * STAGE_K_BYTES + (piece ^ place) * 16
        height, row_bytes = self.spec.config.tile_m, self.spec.tile_k * self.spec.a.itemsize
        for i in cutlass.range(tile.k_steps, unroll=1):
            step = first_step + i
            self.pipeline.wait_empty(step)
            stage = start + self.pipeline.stage(step) * (height * row_bytes)
            for first in cutlass.range_constexpr(0, row_bytes, STAGE_K_BYTES):  # Longer rows lie in several slabs.
                self._copy(
                    stage + first * height, rows, tile.k * self.spec.a.itemsize + i * row_bytes + first + piece * 16
                )
            cute.arch.cp_async_mbarrier_arrive_noinc(self.pipeline.full(step))

    def _rows(self, tile: Tile, place: Int32) -> list[Int32]:
        rows = [tile.m + first + place for first in range(0, self.spec.config.tile_m, 8)]
        found = [source_row(self.spec, self.arguments, cutlass.min(row, tile.m_end - 1)) for row in rows]
        return [ptx.select(row < tile.m_end, source, -1) for row, source in zip(rows, found, strict=True)]

    def _copy(self, stage: Int32, rows: list[Int32], byte: Int32) -> None:
        a, size = self.arguments.a, self.spec.a.itemsize
        left = cutlass.max(cutlass.min(Int32(self.arguments.k) * size - byte, 16), 0)
        for i, row in enumerate(rows):
            source = a.address + byte + Int64(Uint64(Uint32(row)) * Uint64(Uint32(a.row_stride * size)))
            ptx.copy_async(stage + 8 * i * STAGE_K_BYTES, source, 16, ptx.select(row >= 0, left, 0), ptx.EVICT_NORMAL)
