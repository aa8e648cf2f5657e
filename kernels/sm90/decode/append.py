"""The prologue of a segment that has a new token: each head's norm, the rotary embedding, and the cache's write.

The consumer warps prepare the unit's queries, key and value in shared memory. Only a unit's first segment writes the
cache, so the others may load that row stale or torn. Whichever warp meets the row in a stage overwrites it there.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint64

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention.arguments import AppendVariant, AttentionArguments, Strided
from cutlass_ops.kernels.common.attention.schedule import Segment, Unit
from cutlass_ops.kernels.sm90.decode.config import CONSUMER_BARRIER, DecodeSpec
from cutlass_ops.kernels.sm90.decode.stage import Stage
from cutlass_ops.kernels.sm90.rows import arithmetic


class _Column(NamedTuple):
    """One of a lane's columns of a head, and what the rotary embedding does to it."""

    own: Int32
    partner: Int32
    rotates: Boolean
    cos: Float32
    sin: Float32  # with the sign that the partner takes


@dataclass(frozen=True)
class Appender:
    """Its rows are the unit's query heads, then the key, and then the value. Each consumer warp takes every fourth."""

    spec: DecodeSpec
    variant: AppendVariant
    arguments: AttentionArguments
    warp: Int32

    def prefetch(self) -> None:
        """Brings the norms' weights to the L2, ahead of the wait for the kernel before."""
        if (dtype := self.variant.norm) is not None:
            column = cutlass.min(8 * cute.arch.lane_idx(), self.spec.features.head_size - 1)
            for weight in (self.arguments.append.q_weight, self.arguments.append.k_weight):
                ptx.prefetch_l2(weight.at(dtype, column), when=self.warp == 0)

    def row_address(self, row: Int32 | int) -> Int32:
        return ptx.shared_base() + self.spec.new_rows_offset + row * self.spec.new_row_bytes

    def prepare(self, segment: Segment) -> Int32:
        """Returns the new token's slot in the cache."""
        unit, warps, count = segment.unit, self.spec.consumer_warps, self.variant.ratio + 2
        position = self._position(unit.batch)
        columns = [self._column(unit, first + cute.arch.lane_idx()) for first in range(0, self._head_size, 32)]
        rows = [first + self.warp for first in range(0, count, warps)]
        # Every load is issued before the first store.
        for row, values in zip(rows, [self._head(unit, row, columns) for row in rows], strict=True):
            for column, value in zip(columns, values, strict=True):
                address = self.row_address(row) + 2 * column.own
                ptx.store_rounded("shared", self.spec.features.q, address, [value], when=row < count)
        cute.arch.barrier(barrier_id=CONSUMER_BARRIER, number_of_threads=32 * warps)
        self._write_cache(unit, position, segment.opens & (self.warp == warps - 1))
        return Int32(position)

    @cute.jit
    def patch(self, stage: Stage, key: Int32, first: Int32, end: Int32) -> None:
        """Overwrites row `key` of the stage, if it is among this warp's, which are from `first` up to `end`."""
        if (key >= first) & (key < end):
            self._copy_to(stage, key)
            cute.arch.sync_warp()

    def _copy_to(self, stage: Stage, key: Int32) -> None:
        for side, byte, exists, words in self._pieces():
            ptx.store_shared(stage.piece(key, side * self.spec.row_bytes + byte), words, when=exists)

    @cute.jit
    def _write_cache(self, unit: Any, position: Int64, wanted: Boolean) -> None:
        if wanted:
            is_inside = (position >= 0) & (position < self.arguments.sizes.capacity)
            self._store(unit, position, is_inside)
            ptx.device_assert(is_inside, "index out of bounds: the new token's position is outside the KV cache")

    def _store(self, unit: Unit, position: Int64, is_inside: Boolean) -> None:
        for side, byte, exists, words in self._pieces():
            cache = self.arguments.v if side else self.arguments.k
            address = cache.at(self.spec.features.cache, unit.batch, unit.kv_head, position)
            ptx.store_global(address + byte, words, when=exists & is_inside)

    def _pieces(self) -> list[tuple[int, Int32, Boolean, tuple[Any, ...]]]:
        """Returns this lane's 16 bytes of the key and of the value, with their side and place."""
        byte, features = 16 * cute.arch.lane_idx(), self.spec.features
        exists = byte < self._head_size * features.cache.itemsize
        start = ptx.select(exists, byte, 0) * (features.q.itemsize // features.cache.itemsize)
        return [
            (side, byte, exists, self._as_cached(self.row_address(self.variant.ratio + side) + start))
            for side in (0, 1)
        ]

    def _as_cached(self, address: Int32) -> tuple[Any, ...]:
        features = self.spec.features
        if features.cache == features.q:
            return ptx.load_shared(Int32, 4, address)
        words = [word for byte in (0, 16) for word in ptx.load_shared(Int32, 4, address + byte)]
        values = [value for word in words for value in ptx.unpack(features.q, word)]
        return tuple(ptx.pack_bytes(features.cache, values[first : first + 4]) for first in range(0, 16, 4))

    def _position(self, batch: Int32) -> Int64:
        given, capacity, dtype = self.arguments.append, self.arguments.sizes.capacity, self.variant.positions
        position = Int64(ptx.load(dtype, given.positions.at(dtype, batch))) + given.position_offset
        if self.variant.wraps:
            rest = Int64(Uint64(cutlass.max(position, -position)) % Uint64(cutlass.max(capacity, 1)))
            position = ptx.select(position < 0, -rest, rest)
        return ptx.select(position < 0, position + capacity, position)

    def _column(self, unit: Unit, own: Int32) -> _Column:
        variant, given = self.variant, self.arguments.append
        if variant.tables is None:
            return _Column(own, own, Boolean(False), Float32(1), Float32(0))
        rotates, half = own < variant.rotary, variant.rotary // 2
        inside = ptx.select(rotates, own, 0)
        if variant.interleaved:
            is_first, pair, partner = inside & 1 == 0, inside >> 1, inside ^ 1
        else:
            is_first = inside < half
            pair, partner = (
                ptx.select(is_first, inside, inside - half),
                inside + ptx.select(is_first, Int32(half), -half),
            )
        place = pair if variant.by_pair else inside
        cos, sin = (_read(variant.tables, table, unit.batch, place) for table in (given.cos, given.sin))
        return _Column(own, partner, rotates, cos, ptx.select(is_first, -sin, sin))

    def _head(self, unit: Unit, row: Int32, columns: list[_Column]) -> list[Float32]:
        variant, given, dtype = self.variant, self.arguments.append, self.spec.features.q
        is_query, is_value = row < variant.ratio, row > variant.ratio
        query = self.arguments.q.at(dtype, unit.batch, unit.kv_head * variant.ratio + row)
        key, value = (new.at(dtype, unit.batch, unit.kv_head) for new in (given.k, given.v))
        head = Strided(ptx.select(is_query, query, ptx.select(is_value, value, key)), 1)
        places = [[column.own for column in columns], [column.partner for column in columns]][
            : 1 + bool(variant.rotary)
        ]
        runs = [[_read(dtype, head, place) for place in run] for run in places]
        given_values = runs[0]
        if variant.norm is not None:
            weight = ptx.pick(Int32(is_query), (given.k_weight, given.q_weight))
            weights = [[_read(variant.norm, weight, place) for place in run] for run in places]
            squares = warp.reduce_float_sum(arithmetic.sum_of_squares(runs[:1]))
            factor = arithmetic.norm_factor(squares, self._head_size, given.eps)
            runs = [[x * factor for x in run] for run in arithmetic.weighted(runs, weights, variant.adds_one)]
        values = [
            ptx.select(column.rotates, x * column.cos + partner * column.sin, x)
            for column, x, partner in zip(columns, runs[0], runs[-1], strict=True)
        ]
        return [ptx.select(is_value, *pair) for pair in zip(given_values, values, strict=True)]

    @property
    def _head_size(self) -> int:
        return self.spec.features.head_size


def _read(dtype: Any, tensor: Strided, *indices: Int32) -> Float32:
    return Float32(ptx.load(dtype, tensor.at(dtype, *indices)))
