"""The tile scheduler for groups whose sizes only the device knows."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.list_table import read_sizes
from cutlass_ops.kernels.gemm.cute.scheduler import Tile, Tiling
from cutlass_ops.kernels.gemm.request import Form


class Window(NamedTuple):
    """The cursor of a walk: 32 groups from `first`, one in each lane."""

    first: Int32
    begin: Int32  # along the ragged dimension
    end: Int32
    tiles_end: Int32  # the number of tiles in this group and all before it
    coming: tuple[Int32, ...]  # the offsets of the next windows


@dataclass(frozen=True)
class GroupedScheduler:
    """Has the methods of `DenseScheduler`. A whole warp calls them.

    Offsets count as their running maximum, clamped to the extent, so bad ones cannot make groups overlap or overrun.
    Along M, the rows past the last offset form one more group, which is void.
    """

    tiling: Tiling
    form: Form
    arguments: GemmArguments
    alignment: int  # TMA starts a box only at such multiples of the ragged dimension
    ahead: int  # windows whose offsets are loaded early, so that a short matmul waits for memory once

    reads_memory = True

    def start(self) -> Window:
        coming = tuple(self._offset(Int32(32 * window)) for window in range(self.ahead))
        return self._window(Int32(0), Int32(0), Int32(0), coming)

    @cute.jit
    def seek(self, cursor: Window, index: Int32) -> Window:
        while (index >= warp.from_lane(cursor.tiles_end, 31)) & (cursor.first + 32 < self._groups()):
            end, tiles_end = warp.from_lane(cursor.end, 31), warp.from_lane(cursor.tiles_end, 31)
            cursor = self._window(cursor.first + 32, end, tiles_end, cursor.coming)
        return cursor

    def has(self, cursor: Window, index: Int32) -> Boolean:
        return index < warp.from_lane(cursor.tiles_end, 31)

    def tile(self, cursor: Window, index: Int32) -> Tile:
        lane = warp.count(cursor.tiles_end <= index)
        begin, end, tiles_end = (warp.from_lane(value, lane) for value in cursor[1:4])
        group = cursor.first + lane
        m, n, k = self._sizes(group, begin, end)
        row, column = self.tiling.origin(index - tiles_end + self._count(m, n), m, n, self.form != Form.RAGGED_K)
        row, row_end = self.tiling.levelled(row, m) if self.tiling.level else (row, m)
        first_k, k_steps = self.tiling.k_range(k)
        tile = Tile(row, column, row_end, n, first_k, k_steps, group)
        if self.form == Form.RAGGED_K:
            return dataclasses.replace(tile, k=end - k, k_span=(begin, end), void=begin == end)
        if self.form == Form.RAGGED_M:
            void = group == Int32(self.arguments.groups)
            return dataclasses.replace(
                tile,
                m=end - m + row,
                m_begin=begin if self.alignment > 1 else None,
                m_end=end - m + row_end,
                k_steps=ptx.select(void, Int32(0), k_steps),
                group=group - Int32(void),
                void=void,
            )
        return tile

    def _offset(self, first: Int32) -> Int32:
        """It comes from the L2: before its wait, a kernel cannot trust what an earlier one left in the L1."""
        group = first + cute.arch.lane_idx()
        address = self.arguments.grouping.offsets.at(torch.int32, 0, group, 0)
        return ptx.load_relaxed(Int32, address, when=group < Int32(self.arguments.groups))

    def _window(self, first: Int32, end_before: Int32, tiles_before: Int32, coming: tuple[Int32, ...]) -> Window:
        arguments, group = self.arguments, first + cute.arch.lane_idx()
        stored = cutlass.min(group, Int32(arguments.groups) - 1)
        begin = end = Int32(0)
        if self.form != Form.LIST:
            extent = Int32(arguments.m if self.form == Form.RAGGED_M else arguments.k)
            offset, *later = *coming, self._offset(first + 32 * self.ahead)
            coming = tuple(later)
            offset = ptx.select(group == stored, cutlass.min(offset, extent), extent)
            end = warp.running_max(cutlass.max(offset, end_before))
            begin = warp.from_below(end, 1, end_before)
        count = ptx.select(group < self._groups(), self._count(*self._sizes(stored, begin, end)[:2]), 0)
        return Window(first, begin, end, tiles_before + warp.running_total(count), coming)

    def _sizes(self, group: Int32, begin: Int32, end: Int32) -> tuple[Int32, Int32, Int32]:
        """Returns M, N and K of a group, where the ragged one is counted from an aligned start."""
        if self.form == Form.LIST:
            return read_sizes(self.arguments.grouping.table, group)
        m, n, k = map(Int32, self.arguments[:3])
        ragged = ptx.select(end > begin, end - (begin & -self.alignment), 0)
        return ragged if self.form == Form.RAGGED_M else m, n, ragged if self.form == Form.RAGGED_K else k

    def _count(self, m: Int32, n: Int32) -> Int32:
        return self.tiling.count_m(m) * self.tiling.count_n(n)

    def _groups(self) -> Int32:
        return Int32(self.arguments.groups) + int(self.form == Form.RAGGED_M)


@dataclass(frozen=True)
class RowScheduler:
    """Gives a CTA the row of its rank, with the weights of that row's group. A cluster has one tile of the columns."""

    tiling: Tiling
    groups: GroupedScheduler  # With tiles of one row, and one column in all, a tile's index is its row.
    n: Int32

    reads_memory = True

    @staticmethod
    def over(groups: GroupedScheduler) -> "RowScheduler":
        tiling, arguments = dataclasses.replace(groups.tiling, tile_m=1), groups.arguments._replace(n=Int64(1))
        by_row = dataclasses.replace(groups, tiling=tiling, arguments=arguments)
        return RowScheduler(groups.tiling, by_row, Int32(groups.arguments.n))

    def start(self) -> Window:
        return self.groups.start()

    def seek(self, cursor: Window, index: Int32) -> Window:
        return self.groups.seek(cursor, self.tiling.rank)

    def has(self, cursor: Window, index: Int32) -> Boolean:
        return index < self.tiling.count_n(self.n)

    def tile(self, cursor: Window, index: Int32) -> Tile:
        row, first = self.tiling.rank, index * self.tiling.tile_n
        return dataclasses.replace(self.groups.tile(cursor, row), m=row, m_end=row + 1, n=first, n_end=self.n)
