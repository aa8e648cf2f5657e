"""The tile schedulers of matmuls whose sizes the host knows: the order in which CTAs visit the output tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Boolean, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import ceil_div, divide

# The CTAs in flight cover about this many rows, and as many columns, so that both operands stay in the L2.
BAND_ROWS = 2048


@dataclass(frozen=True)
class Tile:
    """One CTA's piece of work. Rows from `m_end` on and columns from `n_end` on are not its to write."""

    m: Int32
    n: Int32
    m_end: Int32
    n_end: Int32
    k: Int32
    k_steps: Int32
    group: Int32
    m_begin: Int32 | None = None  # nor are the rows before this one
    k_span: tuple[Int32, Int32] | None = None  # what it loads outside this part of K belongs to other groups
    void: Boolean | None = None  # whether it is to be zeros: it lies past the last group, or its K is empty
    pieces: Any = None  # that helpers add to it; -1 if it is such a piece itself
    slot: Any = None  # of the workspace, for this piece or for the first of those

    def has_row(self, m: Int32) -> Boolean:
        return m < self.m_end if self.m_begin is None else (m >= self.m_begin) & (m < self.m_end)


@dataclass(frozen=True)
class Tiling:
    """The sizes of a CTA's tile, and the place of this CTA in its cluster, which works on adjacent tiles."""

    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    split_k: int
    rank: Int32
    level: int = 0  # the run of rows that a group's tiles are levelled to

    @property
    def band(self) -> int:
        """The height of a band, in a cluster's tiles."""
        return max(1, BAND_ROWS // (self.tile_m * self.cluster_m))

    def count_m(self, m: Int32) -> Int32:
        return ceil_div(m, self.tile_m * self.cluster_m)

    def count_n(self, n: Int32) -> Int32:
        return ceil_div(n, self.tile_n * self.cluster_n)

    def origin(self, index: Int32, m: Int32, n: Int32, rotated: bool = False) -> tuple[Int32, Int32]:
        """Returns where this CTA starts in its cluster's tile `index` of `m` × `n`: down a band, then across.

        If `rotated`, each column of tiles begins one row lower. Otherwise the same CTAs may get every cheap last tile,
        run ahead of those that share their operands, and have those read from memory twice.
        """
        band = self.band
        bands, within = divide(index, band * self.count_n(n))
        height = cutlass.min(self.count_m(m) - bands * band, band)
        across, down = divide(within, height)
        down = divide(down + across, height)[1] if rotated else down
        row = (bands * band + down) * self.cluster_m + self.rank % self.cluster_m
        column = across * self.cluster_n + self.rank // self.cluster_m % self.cluster_n
        return row * self.tile_m, column * self.tile_n

    def levelled(self, first_row: Int32, m: Int32) -> tuple[Int32, Int32]:
        """Returns where the tile from `origin` begins and ends, with a column's tiles equally high to within a run."""
        each, taller = divide(ceil_div(m, self.level), self.count_m(m))
        down = divide(first_row, self.tile_m)[0]
        begin = (down * each + cutlass.min(down, taller)) * self.level
        return begin, cutlass.min(begin + (each + Int32(down < taller)) * self.level, m)

    def within(self, first_row: Int32, m: Int32) -> Int32:
        """Moves a last tile up until it is whole, as TMA is slow to fill in missing rows.

        Some rows are then written twice, with the same bits.
        """
        return cutlass.min(first_row, cutlass.max(m - self.tile_m, 0))

    def k_range(self, k: Int32) -> tuple[Int32, Int32]:
        """Returns where this CTA starts in K, and how many steps it takes."""
        steps = ceil_div(k, self.tile_k)
        if self.split_k == 1:
            return Int32(0), steps
        first = steps * self.rank // self.split_k
        return first * self.tile_k, steps * (self.rank + 1) // self.split_k - first


class StaticScheduler:
    """A walk asks for ever higher indices, and carries a cursor from one to the next. Here it is empty."""

    reads_memory = False

    def start(self) -> Any:
        return ()

    def seek(self, cursor: Any, index: Int32) -> Any:
        return cursor


@dataclass(frozen=True)
class DenseScheduler(StaticScheduler):
    """The tiles of one matmul, or of a batch of equal ones."""

    tiling: Tiling
    m: Int32
    n: Int32
    k: Int32
    groups: Int32 | None
    any_row: bool  # whether a tile may start at any row

    def has(self, cursor: Any, index: Int32) -> Boolean:
        return index < self._each() * (1 if self.groups is None else self.groups)

    def tile(self, cursor: Any, index: Int32) -> Tile:
        group, index = (Int32(0), index) if self.groups is None else divide(index, self._each())
        m, n = self.tiling.origin(index, self.m, self.n)
        m = self.tiling.within(m, self.m) if self.any_row else m
        return Tile(m, n, self.m, self.n, *self.tiling.k_range(self.k), group)

    def _each(self) -> Int32:
        return self.tiling.count_m(self.m) * self.tiling.count_n(self.n)


@dataclass(frozen=True)
class MergedScheduler(StaticScheduler):
    """The tiles of weights that share `a`. A tile's group is its member."""

    tiling: Tiling
    m: Int32
    widths: Sequence[Int32]
    k: Int32
    any_row: bool

    def has(self, cursor: Any, index: Int32) -> Boolean:
        return index < self.tiling.count_m(self.m) * self.tiling.count_n(self._starts()[-1])

    def tile(self, cursor: Any, index: Int32) -> Tile:
        *starts, end = self._starts()
        m, n = self.tiling.origin(index, self.m, end)
        m = self.tiling.within(m, self.m) if self.any_row else m
        member = sum((Int32(n >= start) for start in starts[1:]), Int32(0))
        n_end = ptx.pick(member, self.widths)
        return Tile(m, n - ptx.pick(member, starts), self.m, n_end, *self.tiling.k_range(self.k), member)

    def _starts(self) -> list[Int32]:
        """Where the members would lie if each were padded to whole tiles."""
        step = self.tiling.tile_n * self.tiling.cluster_n
        return list(accumulate((self.tiling.count_n(width) * step for width in self.widths), initial=Int32(0)))
