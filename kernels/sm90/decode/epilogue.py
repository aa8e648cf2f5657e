"""The epilogue of a segment: the warps that split its keys reduce their results, and store them."""

import operator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import COMBINED_COLUMNS
from cutlass_ops.kernels.common.attention.combine import combine_row
from cutlass_ops.kernels.common.attention.output import Output, Row
from cutlass_ops.kernels.common.attention.schedule import Segment
from cutlass_ops.kernels.common.counter import Counter
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.common.warp import quad_reduce
from cutlass_ops.kernels.runtime.layout import COUNTER_BYTES
from cutlass_ops.kernels.sm90.decode.config import CONSUMER_BARRIER, DecodeSpec
from cutlass_ops.kernels.sm90.decode.rows import LaneRow, chunks
from cutlass_ops.kernels.sm90.decode.stage import pair_column


@dataclass(frozen=True)
class ReducedRow:
    """A row over all of a segment's keys, and the chunks of its accumulator that this warp is to write."""

    row: Row
    row_max: Float32
    row_sum: Float32
    acc: list[tuple[Int32 | int, list[Float32]]]


@dataclass(frozen=True)
class Epilogue:
    spec: DecodeSpec
    output: Output
    stats: Int32  # in shared memory: row_max and row_sum for each row of each warp
    row_group: Int32
    key_group: Int32
    column_group: Int32

    def reduce(self, rows: list[LaneRow], scratch: Int32) -> list[ReducedRow]:
        """Reduces over the key groups through `scratch`, the segment's last stage, which is held and just fits."""
        groups, lane = self.spec.key_groups, cute.arch.lane_idx()
        row_sums = [quad_reduce(operator.add, row.row_sum[0]) for row in rows]
        if groups == 1:
            first = self.column_group * chunks(self.spec) if self.spec.column_groups > 1 else 0
            acc = [[(first + c, [row.acc[i, c] for i in range(4)]) for c in range(chunks(self.spec))] for row in rows]
            return [ReducedRow(row.row, row.row_max[0], *rest) for row, *rest in zip(rows, row_sums, acc, strict=True)]

        def stats_at(group: Int32, half: int) -> Int32:
            return self.stats + (((self.row_group * groups + group) * 2 + half) * 8 + (lane >> 2)) * 8

        def acc_at(group: Int32, half: int, chunk: Int32) -> Int32:
            return (
                scratch
                + ((((self.row_group * groups + group) * 2 + half) * chunks(self.spec) + chunk) * 32 + lane) * 16
            )

        for half, row in enumerate(rows):
            ptx.store_shared(stats_at(self.key_group, half), [row.row_max[0], row_sums[half]], when=(lane & 3) == 0)
        self._sync_consumers()  # Nobody reads the stage any more.
        row_maxes = []
        for half, row in enumerate(rows):
            stats = [ptx.load_shared(Float32, 2, stats_at(Int32(group), half)) for group in range(groups)]
            row_maxes.append(softmax.fmax_reduce([row_max for row_max, _ in stats]))
            own, *weights = softmax.weights([row.row_max[0], *(row_max for row_max, _ in stats)], row_maxes[half])
            row_sums[half] = sum(weight * row_sum for weight, (_, row_sum) in zip(weights, stats, strict=True))
            for chunk in range(chunks(self.spec)):
                ptx.store_shared(
                    acc_at(self.key_group, half, Int32(chunk)), [row.acc[i, chunk] * own for i in range(4)]
                )
        self._sync_consumers()
        reduced = []
        for half, row in enumerate(rows):
            own_chunks = []
            for first in range(0, chunks(self.spec), groups):
                chunk = first + self.key_group
                stored = ptx.select(chunk < chunks(self.spec), chunk, 0)
                parts = [ptx.load_shared(Float32, 4, acc_at(Int32(group), half, stored)) for group in range(groups)]
                own_chunks.append((chunk, [sum(column[1:], column[0]) for column in zip(*parts, strict=True)]))
            reduced.append(ReducedRow(row.row, row_maxes[half], row_sums[half], own_chunks))
        return reduced

    @cute.jit
    def write(self, segment: Segment, rows: list[ReducedRow]) -> None:
        if segment.whole:
            self._write_output(rows)
        else:
            self._write_partial(segment.slot, rows)

    def counter(self, segment: Segment) -> tuple[Counter, Boolean]:
        """Returns the count of the unit's finished splits, and whether this kernel keeps one."""
        counters = self.output.arguments.work.counters
        is_kept = (counters != 0) & ~segment.whole
        is_leader = is_kept & (self.key_group == 0) & (cute.arch.lane_idx() == 0)
        address, flag = counters + Int64(segment.unit.index) * COUNTER_BYTES, ptx.shared_base() + self.spec.flag_offset
        return Counter(address, flag, is_leader, CONSUMER_BARRIER, 32 * self.spec.consumer_warps), is_kept

    @cute.jit
    def combine(self, segment: Segment) -> None:
        """The last CTA to finish a split of the unit writes its output."""
        counter, is_kept = self.counter(segment)
        if is_kept:
            if counter.arrive(Int32(1), segment.record.splits):
                sizes, parts = self.output.arguments.sizes, -(-self.spec.features.head_size // COMBINED_COLUMNS)
                tasks = Int32(sizes.ratio * sizes.queries) * parts
                for task in cutlass.range(self.key_group, tasks, self.spec.key_groups, unroll=1):
                    index, part = divide(task, parts)
                    combine_row(self.output, segment.record, self.output.row(segment.unit, index), part)

    def _write_output(self, rows: list[ReducedRow]) -> None:
        dtype = self.spec.features.q
        for reduced in rows:
            factor = self.output.finalize(reduced.row, reduced.row_max, reduced.row_sum, self._is_leader())
            for column, pair in self._pairs(reduced):
                wanted = reduced.row.real & (column < self.spec.features.head_size)
                address = self.output.address(reduced.row) + 2 * column
                ptx.store_rounded("global", dtype, address, [value * factor for value in pair], when=wanted)

    def _write_partial(self, slot: Int32, rows: list[ReducedRow]) -> None:
        for reduced in rows:
            address, real = self.output.partial_address(slot, reduced.row), reduced.row.real
            ptx.store_global(
                address + self.output.stats_offset, [reduced.row_max, reduced.row_sum], when=real & self._is_leader()
            )
            for column, pair in self._pairs(reduced):
                ptx.store_global(address + 4 * column, pair, when=real & (column < self.spec.features.head_size))

    def _pairs(self, reduced: ReducedRow) -> list[tuple[Int32, list[Float32]]]:
        return [
            (pair_column(self.spec, chunk, i), acc[2 * i : 2 * i + 2]) for chunk, acc in reduced.acc for i in (0, 1)
        ]

    def _is_leader(self) -> Boolean:
        """Returns True in exactly one of the threads that hold a row."""
        return (self.key_group + self.column_group == 0) & ((cute.arch.lane_idx() & 3) == 0)

    def _sync_consumers(self) -> None:
        cute.arch.barrier(barrier_id=CONSUMER_BARRIER, number_of_threads=32 * self.spec.consumer_warps)
