"""The epilogue's row and column operands. A spare warp fetches a tile's into shared memory while it is multiplied."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.arguments import GemmArguments, View
from cutlass_ops.kernels.gemm.cute.gather import source_row
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import TileSpec
from cutlass_ops.kernels.gemm.epilogue.term import Operand, Staging


@dataclass(frozen=True)
class Vectors:
    """A slot holds the row operands and then the column operands, as fp32 or int32."""

    spec: TileSpec
    pipeline: Pipeline
    shared: Int32  # the address of the CTA's shared memory

    def start(self, operand: Operand, turn: Int32, side: int = 0) -> Int32:
        """Returns the address of an operand's vector for the tile of this turn."""
        config, epilogue = self.spec.config, self.spec.epilogue
        if self._is_from_prologue(operand):
            return self.shared + config.shared.resident_scales
        rows = epilogue.staged(Staging.A_ROW, Staging.ROW)
        if operand.is_by_row:
            before = rows.index(operand) * config.tile_m
        else:
            before = len(rows) * config.tile_m + epilogue.column_operands.index(operand) * config.tile_n
            before += side * self.spec.out_tile_n
        return self.shared + config.shared.vectors + self.pipeline.stage(turn) * config.vector_bytes + 4 * before

    def prefetch(self, arguments: GemmArguments, tile: Tile) -> None:
        """Brings a tile's column operands to the L2. Behind a stream of weights, memory takes microseconds."""
        for operand, _, view, _, column in self._column_entries(arguments, tile):
            ptx.prefetch_l2(view.at(operand.content, 0, column, tile.group), when=view.address != 0)

    def fetch(self, arguments: GemmArguments, tile: Tile, turn: Int32) -> None:
        """Entries past the tile's end repeat the last one. Those of a void tile are zeros, and so is its output."""
        epilogue, lane = self.spec.epilogue, cute.arch.lane_idx()
        height, width = self.spec.config.tile_m, self.spec.out_tile_n
        fetched = []  # Every load is issued before the first is waited for.
        for operand, view in zip(epilogue.shared_operands, arguments.operands, strict=True):
            for first in range(0, height, 32) if operand.is_by_row and not self._is_from_prologue(operand) else ():
                row = cutlass.min(tile.m + first + lane, tile.m_end - 1)
                value = self._of_row(operand, view, arguments, row, tile.group)
                fetched.append((self.start(operand, turn), first + lane, height, value))
        for operand, side, view, place, column in self._column_entries(arguments, tile):
            value = self._of_column(operand, view, column, tile.group)
            fetched.append((self.start(operand, turn, side), place, width, value))
        self.pipeline.wait_empty(turn)
        for destination, place, length, value in fetched:
            value = value if isinstance(value, Int32) else Float32(value)
            value = value if tile.void is None else ptx.select(tile.void, type(value)(0), value)
            ptx.store_shared(destination + 4 * place, [value], when=place < length)
        cute.arch.mbarrier_arrive(self.pipeline.full(turn))

    def release(self, turn: Int32) -> None:
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.pipeline.empty(turn))

    def _column_entries(
        self, arguments: GemmArguments, tile: Tile
    ) -> Iterator[tuple[Operand, int, View, Int32, Int32]]:
        """Yields the operand, side, view, place in the tile and column of each entry that this lane fetches."""
        for index, operand in enumerate(self.spec.epilogue.column_operands):
            for side, weight in enumerate(arguments.weights):
                for first in range(0, self.spec.out_tile_n, 32):
                    place = first + cute.arch.lane_idx()
                    yield operand, side, weight.operands[index], place, cutlass.min(tile.n + place, tile.n_end - 1)

    def _is_from_prologue(self, operand: Operand) -> bool:
        return self.spec.prologue is not None and operand.staging is Staging.A_ROW

    def _of_row(self, operand: Operand, view: View, arguments: GemmArguments, row: Int32, group: Int32) -> Any:
        dtype = operand.content
        if self.spec.gather is None or operand.staging is Staging.ROW:
            return ptx.load(dtype, view.at(dtype, row, 0, group))
        source = source_row(self.spec, arguments, row)
        value = ptx.load(dtype, view.at(dtype, cutlass.max(source, 0), 0, group))
        return ptx.select(source < 0, type(value)(0), value)

    def _of_column(self, operand: Operand, view: View, column: Int32, group: Int32) -> Any:
        address = view.at(operand.content, 0, column, group)
        if operand.is_optional and self.spec.weights > 1:
            return ptx.load_or_zero(operand.content, address, when=view.address != 0)
        return ptx.load(operand.content, address)
