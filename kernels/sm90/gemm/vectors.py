"""A tile's scales and bias. A spare warp fetches them into shared memory while the tile is multiplied."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.gemm_arguments import GemmArguments, Side
from cutlass_ops.kernels.common.ring import Ring
from cutlass_ops.kernels.common.tiles import Tile
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.gather import source_row


@dataclass(frozen=True)
class Vectors:
    """A slot holds the epilogue's row vectors and then its column vectors, as fp32 or int32."""

    spec: GemmSpec
    ring: Ring
    address: Int32

    def start(self, name: str, turn: Int32, side: int = 0) -> Int32:
        config, rows, columns = self.spec.config, self.spec.epilogue.row_vectors, self.spec.epilogue.column_vectors
        if name in rows:
            before = list(rows).index(name) * config.tile_m
        else:
            before = len(rows) * config.tile_m + list(columns).index(name) * config.tile_n + side * self.spec.out_tile_n
        return self.address + self.ring.stage(turn) * config.vector_bytes + 4 * before

    def fetch(self, arguments: GemmArguments, tile: Tile, turn: Int32) -> None:
        """Entries past the tile's end repeat the last one. Those of a void tile are zeros, and so is its output."""
        epilogue, lane = self.spec.epilogue, cute.arch.lane_idx()
        height, width = self.spec.config.tile_m, self.spec.out_tile_n
        fetched = []  # Every load is issued before the first is waited for.
        for name, dtype in epilogue.row_vectors.items():
            for first in range(0, height, 32):
                row = cutlass.min(tile.m + first + lane, tile.m_end - 1)
                value = self._of_row(name, dtype, arguments, row, tile.group)
                fetched.append((self.start(name, turn), first + lane, height, value))
        for name, dtype in epilogue.column_vectors.items():
            for index, side in enumerate(arguments.sides):
                for first in range(0, width, 32):
                    column = cutlass.min(tile.n + first + lane, tile.n_end - 1)
                    value = self._of_column(name, dtype, arguments, side, column, tile.group)
                    fetched.append((self.start(name, turn, index), first + lane, width, value))
        self.ring.wait_empty(turn)
        for destination, place, length, value in fetched:
            value = value if isinstance(value, Int32) else Float32(value)
            value = value if tile.void is None else ptx.select(tile.void, type(value)(0), value)
            ptx.store_shared(destination + 4 * place, [value], when=place < length)
        cute.arch.mbarrier_arrive(self.ring.full(turn))

    def release(self, turn: Int32) -> None:
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.ring.empty(turn))

    def _of_row(self, name: str, dtype: torch.dtype, arguments: GemmArguments, row: Int32, group: Int32) -> Any:
        if name != "scale_a":
            view = arguments.zeros[0] if name == "azp" else arguments.grouping.row_weight
            return ptx.load(dtype, view.at(dtype, row, 0, 0))
        if self.spec.gather is None:
            return ptx.load(dtype, arguments.scale_a.at(dtype, row, 0, group))
        source = source_row(self.spec, arguments, row)
        value = ptx.load(dtype, arguments.scale_a.at(dtype, cutlass.max(source, 0), 0, group))
        return ptx.select(source < 0, Float32(0), value)

    def _of_column(
        self, name: str, dtype: torch.dtype, arguments: GemmArguments, side: Side, column: Int32, group: Int32
    ) -> Any:
        view = arguments.zeros[1] if name == "azp_adj" else side.scale if name == "scale_b" else side.bias
        address = view.at(dtype, 0, column, group)
        if name == "bias" and self.spec.weights > 1:  # Only some of them may have one.
            return ptx.load_or_zero(dtype, address, when=view.address != 0)
        return ptx.load(dtype, address)
