"""A tile's scales and bias. A spare warp fetches them into shared memory, as fp32, while the tile is multiplied."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.gemm_arguments import GemmArguments
from cutlass_ops.kernels.common.ring import Ring
from cutlass_ops.kernels.common.tiles import Tile
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.gather import source_row


@dataclass(frozen=True)
class Vectors:
    """A slot holds scale_a for each row of the tile, then scale_b and bias for each column, then row weights."""

    spec: GemmSpec
    ring: Ring
    address: Int32

    def scale_a(self, turn: Int32) -> Int32:
        return self.address + self.ring.stage(turn) * self.spec.config.vector_bytes

    def scale_b(self, turn: Int32, side: int) -> Int32:
        return self.scale_a(turn) + 4 * (self.spec.config.tile_m + side * self.spec.out_tile_n)

    def bias(self, turn: Int32, side: int) -> Int32:
        return self.scale_b(turn, side) + 4 * self.spec.config.tile_n

    def row_weight(self, turn: Int32) -> Int32:
        return self.bias(turn, self.spec.epilogue.sides)

    def fetch(self, arguments: GemmArguments, tile: Tile, turn: Int32) -> None:
        """Entries past the tile's end repeat the last one. Those of a void tile are zeros, and so is its output."""
        epilogue, lane = self.spec.epilogue, cute.arch.lane_idx()
        fetched = []  # Every load is issued before the first is waited for.
        for first in range(0, self.spec.config.tile_m, 32):
            row = cutlass.min(tile.m + first + lane, tile.m_end - 1)
            if epilogue.scaled:
                source = row if self.spec.gather is None else cutlass.max(source_row(self.spec, arguments, row), 0)
                value = ptx.load(torch.float32, arguments.scale_a.at(torch.float32, source, 0, tile.group))
                if self.spec.gather is not None:
                    value = ptx.select(source_row(self.spec, arguments, row) < 0, Float32(0), value)
                fetched.append((self.scale_a(turn), first + lane, self.spec.config.tile_m, value))
            if epilogue.row_weight:
                value = ptx.load(epilogue.row_weight, arguments.grouping.row_weight.at(epilogue.row_weight, row, 0, 0))
                fetched.append((self.row_weight(turn), first + lane, self.spec.config.tile_m, value))
        for index, side in enumerate(arguments.sides):
            wanted = [(side.scale, torch.float32, self.scale_b(turn, index))] if epilogue.scaled else []
            wanted += [(side.bias, epilogue.bias, self.bias(turn, index))] if epilogue.bias else []
            for view, dtype, destination in wanted:
                for first in range(0, self.spec.out_tile_n, 32):
                    column = cutlass.min(tile.n + first + lane, tile.n_end - 1)
                    value = ptx.load(dtype, view.at(dtype, 0, column, tile.group))
                    fetched.append((destination, first + lane, self.spec.out_tile_n, value))
        self.ring.wait_empty(turn)
        for destination, place, length, value in fetched:
            value = Float32(value) if tile.void is None else ptx.select(tile.void, Float32(0), Float32(value))
            ptx.store_shared(destination + 4 * place, [value], when=place < length)
        cute.arch.mbarrier_arrive(self.ring.full(turn))

    def release(self, turn: Int32) -> None:
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.ring.empty(turn))
