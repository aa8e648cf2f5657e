"""The end of a segment: the warps that divided its keys join their results, and write them."""

import operator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.output import Output, Row
from cutlass_ops.kernels.common.attention.schedule import Segment
from cutlass_ops.kernels.common.warp import across_quad
from cutlass_ops.kernels.sm90.decode.config import DecodeSpec
from cutlass_ops.kernels.sm90.decode.rows import LaneRow, chunks
from cutlass_ops.kernels.sm90.decode.stage import pair_column

_CONSUMER_BARRIER = 1


@dataclass(frozen=True)
class Joined:
    """A row over all of a segment's keys, and the chunks of its sums that this warp is to write."""

    row: Row
    peak: Float32
    total: Float32
    sums: list[tuple[Int32 | int, list[Float32]]]


@dataclass(frozen=True)
class Finisher:
    spec: DecodeSpec
    output: Output
    stats: Int32  # in shared memory: a peak and a total for each row of each warp
    row_group: Int32
    key_group: Int32

    def join(self, rows: list[LaneRow], scratch: Int32) -> list[Joined]:
        """`scratch` is the segment's last stage, not yet released. It is just large enough."""
        groups, lane = self.spec.key_groups, cute.arch.lane_idx()
        totals = [across_quad(operator.add, row.total[0]) for row in rows]
        if groups == 1:
            sums = [[(c, [row.sums[i, c] for i in range(4)]) for c in range(chunks(self.spec))] for row in rows]
            return [Joined(row.row, row.peak[0], *rest) for row, *rest in zip(rows, totals, sums, strict=True)]

        def stats_at(group: Int32, half: int) -> Int32:
            return self.stats + (((self.row_group * groups + group) * 2 + half) * 8 + (lane >> 2)) * 8

        def sums_at(group: Int32, half: int, chunk: Int32) -> Int32:
            return (
                scratch
                + ((((self.row_group * groups + group) * 2 + half) * chunks(self.spec) + chunk) * 32 + lane) * 16
            )

        for half, row in enumerate(rows):
            ptx.store_shared(stats_at(self.key_group, half), [row.peak[0], totals[half]], when=(lane & 3) == 0)
        self._meet()  # Nobody reads the stage any more.
        peaks = []
        for half, row in enumerate(rows):
            stats = [ptx.load_shared(Float32, 2, stats_at(Int32(group), half)) for group in range(groups)]
            peaks.append(softmax.highest([peak for peak, _ in stats]))
            own, *weights = softmax.weights([row.peak[0], *(peak for peak, _ in stats)], peaks[half])
            totals[half] = sum(weight * total for weight, (_, total) in zip(weights, stats, strict=True))
            for chunk in range(chunks(self.spec)):
                ptx.store_shared(
                    sums_at(self.key_group, half, Int32(chunk)), [row.sums[i, chunk] * own for i in range(4)]
                )
        self._meet()
        joined = []
        for half, row in enumerate(rows):
            own_sums = []
            for first in range(0, chunks(self.spec), groups):
                chunk = first + self.key_group
                stored = ptx.select(chunk < chunks(self.spec), chunk, 0)
                parts = [ptx.load_shared(Float32, 4, sums_at(Int32(group), half, stored)) for group in range(groups)]
                own_sums.append((chunk, [sum(column[1:], column[0]) for column in zip(*parts, strict=True)]))
            joined.append(Joined(row.row, peaks[half], totals[half], own_sums))
        return joined

    @cute.jit
    def write(self, segment: Segment, rows: list[Joined]) -> None:
        if segment.whole:
            self._write_output(rows)
        else:
            self._write_partial(segment.slot, rows)

    def _write_output(self, rows: list[Joined]) -> None:
        dtype = self.spec.features.q
        for joined in rows:
            factor = self.output.close(joined.row, joined.peak, joined.total, self._leads())
            for column, pair in self._pairs(joined):
                wanted = joined.row.real & (column < self.spec.features.head_size)
                address = self.output.address(joined.row) + 2 * column
                ptx.store_rounded("global", dtype, address, [value * factor for value in pair], when=wanted)

    def _write_partial(self, slot: Int32, rows: list[Joined]) -> None:
        for joined in rows:
            address, real = self.output.partial_address(slot, joined.row), joined.row.real
            ptx.store_global(address + self.output.stats_offset, [joined.peak, joined.total], when=real & self._leads())
            for column, pair in self._pairs(joined):
                ptx.store_global(address + 4 * column, pair, when=real & (column < self.spec.features.head_size))

    def _pairs(self, joined: Joined) -> list[tuple[Int32, list[Float32]]]:
        return [
            (pair_column(self.spec, chunk, i), sums[2 * i : 2 * i + 2]) for chunk, sums in joined.sums for i in (0, 1)
        ]

    def _leads(self) -> Boolean:
        """True in one of the threads that hold a row."""
        return (self.key_group == 0) & ((cute.arch.lane_idx() & 3) == 0)

    def _meet(self) -> None:
        cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=32 * self.spec.consumer_warps)
