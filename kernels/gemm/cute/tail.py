"""The kernel's side of a shared last wave: who multiplies what, and how a tile's partial sums reach its owner."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import counter, ptx
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.gemm.cute.scheduler import DenseScheduler, MergedScheduler, StaticScheduler, Tile
from cutlass_ops.kernels.gemm.cute.spec import TileConfig
from cutlass_ops.kernels.gemm.cute.split_k import quads
from cutlass_ops.kernels.gemm.tail import FLAG_BYTES, Tail

_QUADS_AT_ONCE = 8


@dataclass(frozen=True)
class TailScheduler(StaticScheduler):
    """The helpers are the first clusters. They start no later than the owners, so no owner waits in vain."""

    whole: DenseScheduler | MergedScheduler
    tail: Tail
    clusters: Int32

    @property
    def tiling(self) -> Any:
        return self.whole.tiling

    def has(self, cursor: Any, index: Int32) -> Boolean:
        turn, place = self._turn_and_place(index)
        has_piece = turn * self._helpers() + place < self.tail.tiles * self.tail.pieces
        return (index < self.tail.first) | ptx.select(place < self._helpers(), has_piece, turn == 0)

    def tile(self, cursor: Any, index: Int32) -> Tile:
        tail, (turn, place) = self.tail, self._turn_and_place(index)
        is_shared, piece = index >= tail.first, turn * self._helpers() + place
        helps = is_shared & (place < self._helpers())
        part, helped = divide(piece, cutlass.max(tail.tiles, 1))
        shared = ptx.select(helps, helped, place - self._helpers())
        tile = replace(self.whole, any_row=False).tile(cursor, ptx.select(is_shared, tail.first + shared, index))
        pieces = ptx.select(is_shared, tail.pieces, 0)
        own_steps = tile.k_steps - pieces * tail.steps
        return replace(
            tile,
            m=self._first_row(tile, is_shared, shared) if self.whole.any_row else tile.m,
            k=ptx.select(helps, (own_steps + part * tail.steps) * self.tiling.tile_k, 0),
            k_steps=ptx.select(helps, tail.steps, own_steps),
            slot=ptx.select(helps, piece, shared),
            pieces=ptx.select(helps, Int32(-1), pieces),
        )

    def _first_row(self, tile: Tile, is_shared: Boolean, shared: Int32) -> Int32:
        """A shared tile must not overlap one that is not, whose bits differ. That above it may be such a one."""
        tiling = self.tiling
        opens_band = (
            divide(tile.m, tiling.band * tiling.tile_m * tiling.cluster_m)[1] < tiling.tile_m * tiling.cluster_m
        )
        stays = is_shared & (self.tail.first > 0) & ((shared == 0) | (opens_band & (tile.m >= tiling.tile_m)))
        return ptx.select(stays, tile.m, tiling.within(tile.m, tile.m_end))

    def _turn_and_place(self, index: Int32) -> tuple[Int32, Int32]:
        return divide(cutlass.max(index - self.tail.first, 0), self.clusters)

    def _helpers(self) -> Int32:
        return self.clusters - self.tail.tiles


@dataclass(frozen=True)
class Handover:
    """A helper's warp stores its accumulators and raises a flag. The owner's adds them in order, so the bits repeat."""

    config: TileConfig
    tail: Tail
    rank: Int32
    warp: Int32

    def give(self, accumulators: list[cute.Tensor], slot: Int32) -> None:
        own = self._address(slot) + 16 * cute.arch.lane_idx()
        for quad, (accumulator, first) in enumerate(quads(accumulators)):
            ptx.store_global(own + quad * ptx.QUAD_BYTES, [accumulator[first + i] for i in range(4)])
        counter.raise_flag(self._address(slot) + self.config.partial_bytes)

    @cute.jit
    def take(self, accumulators: list[cute.Tensor], first_slot: Int32, pieces: Int32) -> None:
        for piece in cutlass.range(pieces, unroll=1):
            self._add(accumulators, self._address(first_slot + piece * self.tail.tiles))

    def _add(self, accumulators: list[cute.Tensor], address: Int64) -> None:
        counter.take_flag(address + self.config.partial_bytes)
        own, places = address + 16 * cute.arch.lane_idx(), list(enumerate(quads(accumulators)))
        for start in range(0, len(places), _QUADS_AT_ONCE):
            run = places[start : start + _QUADS_AT_ONCE]
            loaded = [ptx.load_global(each.element_type, 4, own + quad * ptx.QUAD_BYTES) for quad, (each, _) in run]
            for (_, (accumulator, first)), values in zip(run, loaded, strict=True):
                for i, value in enumerate(values):
                    accumulator[first + i] += value

    def _address(self, slot: Int32) -> Int64:
        config, warps = self.config, 4 * self.config.tile_warpgroups
        index = (slot * config.cluster + self.rank) * warps + (self.warp & warps - 1)
        return self.tail.workspace + Int64(index * (config.partial_bytes + FLAG_BYTES))
