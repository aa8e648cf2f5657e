"""Loads K and V with cp.async. Each producer warp copies a quarter of a tile's rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass.cute as cute
import torch
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import PLAN_ENTRY_BYTES, PLAN_KEY_OFFSET, PRODUCER_WARPS, Features
from cutlass_ops.kernels.common.attention.paging import CacheRow, cache_row, page_of
from cutlass_ops.kernels.common.attention.schedule import Schedule, Segment
from cutlass_ops.kernels.common.integers import divide

Copy = tuple[Int32, Int64, Boolean]  # a destination, a source, and whether to read it or write zeros


class TileShape(Protocol):
    @property
    def features(self) -> Features: ...

    @property
    def tile_keys(self) -> int: ...

    @property
    def row_bytes(self) -> int:
        """The padded size of one key's K, or of its V: a multiple of 64."""

    @property
    def copy_bytes(self) -> int: ...


class Stage(Protocol):
    @property
    def entry(self) -> Int32:
        """The address for the tile's entry of the plan, if there is a mask."""

    def copies(self, key: Int32, row: CacheRow, wanted: Boolean) -> Iterator[Copy]:
        """Yields this lane's copies for one row."""


def lanes_per_key(spec: TileShape) -> int:
    """Returns how many lanes copy one row."""
    return (128 if spec.row_bytes % 128 == 0 else 64) // spec.copy_bytes


def lane_offsets(spec: TileShape, readable: Boolean) -> Iterator[tuple[int, Int32, Boolean]]:
    """Yields the offset of each of this lane's copies in a row, as two terms with no common bit, and its predicate."""
    lanes, used = lanes_per_key(spec), spec.features.head_size * spec.features.cache.itemsize
    own = (cute.arch.lane_idx() & lanes - 1) * spec.copy_bytes
    for first in range(0, spec.row_bytes, lanes * spec.copy_bytes):
        yield first, own, readable & (first + own < used) if first + lanes * spec.copy_bytes > used else readable


class Lookup(NamedTuple):
    """The values that locate a tile's rows. Their loads queue behind the copies, so they are issued a tile ahead."""

    first_key: Int32
    bits: Int32  # the word of the plan that has this warp's keys
    pages: tuple[Any, ...]  # of each key that this lane helps to copy


@dataclass(frozen=True)
class Loader:
    spec: TileShape
    schedule: Schedule
    warp: Int32

    def look_up(self, segment: Segment, tile: Int32) -> Lookup:
        features, arguments = self.spec.features, self.schedule.arguments
        first_key, bits = self.schedule.first_key(segment, tile), Int32(0)
        if features.mask is not None:
            entry = self.schedule.plan.entry_address(segment.list_index, tile)
            first_key = ptx.load(torch.int32, entry + PLAN_KEY_OFFSET)
            bits = ptx.load(torch.int32, entry + (self._first_row() >> 5) * 4)
        pages = (page_of(features, arguments, segment.unit.batch, first_key + row) for row in self._tile_rows())
        return Lookup(first_key, bits, tuple(pages))

    def fill(self, stage: Stage, segment: Segment, tile: Int32, lookup: Lookup) -> None:
        for destination, source, valid in self._copies(stage, segment, lookup):
            size = self.spec.copy_bytes
            ptx.copy_async(destination, source, size, ptx.select(valid, Int32(size), 0), ptx.EVICT_FIRST)
        if self.spec.features.mask is not None:
            self._copy_entry(stage, self.schedule.plan.entry_address(segment.list_index, tile))

    def prefetch(self, stage: Stage, segment: Segment, lookup: Lookup) -> None:
        if self.spec.features.mask is not None:  # The plan may not be written yet.
            last = Int32(self.schedule.arguments.sizes.capacity) - self.spec.tile_keys
            is_inside = (lookup.first_key >= 0) & (lookup.first_key <= last)
            lookup = lookup._replace(bits=ptx.select(is_inside, lookup.bits, 0))
        for _, source, valid in self._copies(stage, segment, lookup):
            ptx.prefetch_l2(source, when=valid)

    @cute.jit
    def _copy_entry(self, stage: Stage, entry: Int64) -> None:
        byte = 16 * cute.arch.thread_idx()[0]
        if byte < PLAN_ENTRY_BYTES:
            ptx.copy_async(stage.entry + byte, entry + byte, 16, Int32(16), ptx.EVICT_NORMAL)

    def _copies(self, stage: Stage, segment: Segment, lookup: Lookup) -> Iterator[Copy]:
        features = self.spec.features
        for row, page in zip(self._tile_rows(), lookup.pages, strict=True):
            key = lookup.first_key + row
            wanted = key < segment.length if features.mask is None else (lookup.bits >> (row & 31) & 1) == 1
            yield from stage.copies(
                row, cache_row(features, self.schedule.arguments, page, segment.unit.kv_head, key), wanted
            )

    def _first_row(self) -> Int32:
        return self.warp * (self.spec.tile_keys // PRODUCER_WARPS)

    def _tile_rows(self) -> list[Int32]:
        lanes = lanes_per_key(self.spec)
        own = self._first_row() + divide(cute.arch.lane_idx(), lanes)[0]
        return [own + step for step in range(0, self.spec.tile_keys // PRODUCER_WARPS, 32 // lanes)]
