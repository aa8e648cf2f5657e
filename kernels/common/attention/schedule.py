"""Shares the tiles of keys among the CTAs, from lengths and masks that only the device knows.

All units' live tiles are laid end to end, and each CTA takes an equal range, as in Stream-K. It is cut into
*segments* where one unit ends and the next begins. A segment that is not its whole unit leaves a partial result in a
slot. A record says where a unit's slots are; for the combine kernel, the unit's first segment stores it.

With a fixed number of splits, it is each unit's splits that are laid end to end, and each is a segment. Where a
unit is cut then depends on its own length alone.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention.arguments import AttentionArguments, Features, Sizes
from cutlass_ops.kernels.common.attention.masking import Masking
from cutlass_ops.kernels.common.attention.plan import Plan
from cutlass_ops.kernels.common.integers import ceil_div, divide


@dataclass(frozen=True)
class Unit:
    index: Int32
    batch: Int32
    kv_head: Int32
    row_block: Int32


def unit_at(sizes: Sizes, index: Int32) -> Unit:
    head, row_block = divide(index, Int32(sizes.row_blocks))
    return Unit(index, *divide(head, Int32(sizes.kv_heads)), row_block)


class Record(NamedTuple):
    """Locates a split unit's partial results: in `first_slot`, and then in the slots from `next_slot` on."""

    unit: Int32
    splits: Int32  # Fewer than two need no combining.
    first_slot: Int32
    next_slot: Int32


class WorkRange(NamedTuple):
    """One CTA's range of tiles, which begins at `offset` into `unit`."""

    start: Int32
    end: Int32
    share: Int32
    unit: Int32
    offset: Int32


@dataclass(frozen=True)
class Segment:
    unit: Unit
    list_index: Int32
    length: Int32  # of the sequence
    first_tile: Int32  # among the unit's live tiles
    end_tile: Int32
    whole: Boolean
    slot: Int32
    opens: Boolean  # whether it writes the record
    record_index: Int32
    record: Record
    taken: Int32  # of the CTA's range
    closes: Boolean


@dataclass(frozen=True)
class Schedule:
    """The tile scheduler of a decode kernel. Every warp computes the schedule for itself."""

    features: Features
    arguments: AttentionArguments
    tile_keys: int
    min_share: int
    seen: Int32 | None = None  # the lane's own sequence's length, as it was at some earlier time

    @property
    def masking(self) -> Masking:
        return Masking(self.features, self.arguments)

    @property
    def plan(self) -> Plan:
        return Plan(self.arguments, self.tile_keys)

    @property
    def reads_memory(self) -> bool:
        return self.features.mask is not None or self.features.seqlens is not None

    def units(self) -> Int32:
        return self._lists() * self._units_per_list()

    def has_record_for_each_unit(self) -> Boolean:
        """Otherwise each CTA has one, for the unit that it leaves unfinished, and must clear it if there is none."""
        return self.arguments.work.record_count == self.units()

    def guess(self) -> "Schedule":
        """Returns a schedule from the current lengths, which the previous kernel may still be writing."""
        return self if self.features.seqlens is None else replace(self, seen=self._lane_length())

    def guess_holds(self) -> Boolean:
        """Returns whether the guessed lengths were right. A warp remembers 32 of them, so with more it says False."""
        if self.seen is None:
            return Boolean(True)
        return (self._lists() <= 32) & (warp.count(self.seen != self._lane_length()) == 0)

    def first_key(self, segment: Segment, tile: Int32) -> Int32:
        """Returns a tile's first key if there is no mask. Tiles begin at the window's edge, so only it is read."""
        return self.masking.whole_span(segment.length).first + tile * self.tile_keys

    @cute.jit
    def work_range(self) -> WorkRange:
        splits, lists, units = Int32(self.arguments.work.splits), self._lists(), self._units_per_list()
        start, end, share, unit, offset = Int32(0), Int32(0), Int32(0), Int32(0), Int32(0)
        if (splits > 0) | (not self.reads_memory):
            each = ptx.select(splits > 0, splits, self._tiles(Int32(0)))
            start, end, share = self._bounds(self.units() * each)
            unit, offset = divide(start, each)
        else:
            lane = cute.arch.lane_idx()
            tiles = Int32(0)
            for first in cutlass.range(0, lists, 128, unroll=1):
                for i in cutlass.range_constexpr(4):
                    tiles += self._tiles_or_none(first + 32 * i + lane)
            start, end, share = self._bounds(warp.reduce_sum(tiles) * units)

            passed, behind, step = Int32(0), Int32(0), ptx.select(start < end, Int32(32), 0)
            while step == 32:
                work = self._tiles_or_none(passed + lane) * units
                # The bound matters only to a guess, made while the lengths may still be changing.
                is_behind = (behind + warp.running_total(work) <= start) & (passed + lane < lists - 1)
                step = warp.count(is_behind)
                passed += step
                behind += warp.reduce_sum(ptx.select(is_behind, work, 0))
            unit, offset = divide(start - behind, self._tiles(passed))
            unit += passed * units
        return WorkRange(start, end, share, unit, offset)

    def segment(self, cta_range: WorkRange, position: Int32, unit_index: Int32, offset: Int32) -> Segment:
        """Returns the segment that begins at this position of the CTA's range, `offset` into a unit."""
        unit, cta = unit_at(self.arguments.sizes, unit_index), cute.arch.block_idx()[0]
        list_index = divide(unit_index, self._units_per_list())[0] if self.features.mask is not None else unit.batch
        tiles, splits = self._tiles(list_index), Int32(self.arguments.work.splits)
        fixed = splits > 0

        def either(if_fixed: Int32, if_even: Int32) -> Int32:
            return ptx.select(fixed, if_fixed, if_even)

        taken = either(Int32(1), cutlass.min(tiles - offset, cta_range.end - position))
        span = either(ceil_div(tiles, cutlass.max(splits, 1)), taken)
        first_tile = either(offset * span, offset)
        # Shared evenly, CTA `c` has slot `c` for a unit that it goes on with, and `ctas + c` for one that it begins.
        ctas = Int32(self.arguments.work.ctas)
        opener, within = divide(position - offset, cta_range.share)
        first_slot = either(unit_index * splits, ctas + opener)
        next_slot = either(first_slot + 1, opener + 1)
        count = either(ceil_div(tiles, span), ceil_div(within + tiles, cta_range.share))
        return Segment(
            unit,
            list_index,
            self.masking.length(unit.batch),
            first_tile,
            end_tile=cutlass.min(first_tile + span, tiles),
            whole=span == tiles,
            slot=ptx.select(offset == 0, first_slot, either(first_slot + offset, cta)),
            opens=offset == 0,
            record_index=ptx.select(self.has_record_for_each_unit(), unit_index, cta),
            record=Record(unit_index, count, first_slot, next_slot),
            taken=taken,
            closes=offset + taken == either(splits, tiles),
        )

    @staticmethod
    def after(segment: Segment, position: Int32, offset: Int32) -> tuple[Int32, Int32, Int32]:
        """Returns the position, unit and offset of the next segment."""
        unit = segment.unit.index + Int32(segment.closes)
        return position + segment.taken, unit, ptx.select(segment.closes, Int32(0), offset + segment.taken)

    def _bounds(self, total: Int32) -> tuple[Int32, Int32, Int32]:
        least = ptx.select(self.arguments.work.splits > 0, Int32(1), self.min_share)
        share = cutlass.max(ceil_div(total, Int32(self.arguments.work.ctas)), least)
        start = cute.arch.block_idx()[0] * share
        return start, cutlass.min(start + share, total), share

    def _tiles(self, list_index: Int32) -> Int32:
        """Returns a unit's number of tiles. One with no key still has a tile, so that its zeros get written."""
        if self.features.mask is not None:
            return self.plan.count(list_index)
        length = self.masking.length(list_index)
        if self.seen is not None:
            length = ptx.select(self._lists() <= 32, warp.from_lane(self.seen, list_index), length)
        span = self.masking.whole_span(length)
        return cutlass.max(ceil_div(span.end - span.first, self.tile_keys), 1)

    def _lane_length(self) -> Int32:
        return self.masking.length(cutlass.min(cute.arch.lane_idx(), self._lists() - 1))

    def _tiles_or_none(self, list_index: Int32) -> Int32:
        return ptx.select(list_index < self._lists(), self._tiles(cutlass.min(list_index, self._lists() - 1)), 0)

    def _lists(self) -> Int32:
        return Int32(self.arguments.sizes.batch * self.arguments.work.plan_heads)

    def _units_per_list(self) -> Int32:
        sizes = self.arguments.sizes
        return Int32(sizes.row_blocks) * ptx.select(self.arguments.work.plan_heads == 1, Int32(sizes.kv_heads), 1)
