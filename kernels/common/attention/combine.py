"""Reduces the partial results of a split unit, always in the same order: in its last CTA, or in a second kernel."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import (
    COMBINED_COLUMNS,
    COMBINED_SPLITS,
    AttentionArguments,
    Features,
)
from cutlass_ops.kernels.common.attention.output import Output, Row
from cutlass_ops.kernels.common.attention.schedule import Record, unit_at
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.common.naming import name_kernel

_STATE = 6  # four accumulators, row_sum and row_max
_WARPS = 4
_AT_ONCE = 8  # splits that a lane of the combine kernel loads. More take so many registers that its CTAs run in waves.
_MOST_WAYS = 16  # Each still reads whole sectors.


class Combiner:
    """Launches the combine kernel, in which a warp reduces some columns of one row.

    Its lanes form *ways*, which take turns at the splits. With more splits there are more ways, and so more warps.
    """

    def __init__(self, features: Features, unit_rows: int, has_records: bool = True) -> None:
        """Without records, each unit has `work.splits` adjacent slots."""
        self.features = features
        self.unit_rows = unit_rows
        self.has_records = has_records

    @cute.jit
    def launch(self, arguments: AttentionArguments, stream: CUstream) -> None:
        rows = cutlass.min(Int32(arguments.sizes.ratio * arguments.sizes.queries), self.unit_rows)
        records, splits, ways = Int32(arguments.work.record_count), Int32(arguments.work.splits), Int32(1)
        if splits == 0:
            splits = ceil_div(Int32(arguments.work.ctas), records)
        while (ways * _AT_ONCE < splits) & (ways < _MOST_WAYS):
            ways *= 2
        name_kernel(self.kernel, "combine_splits")
        self.kernel(arguments, ways).launch(
            grid=(records, ceil_div(rows, _WARPS), ceil_div(ways * self.features.head_size, COMBINED_COLUMNS)),
            block=(32 * _WARPS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: AttentionArguments, ways: Int32) -> None:
        record_index, row_group, part = cute.arch.block_idx()
        output, lanes = Output(self.features, arguments, self.unit_rows), divide(Int32(32), ways)[0]
        way, place = divide(cute.arch.lane_idx(), lanes)
        column = 4 * (part * lanes + place)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        record = self._record(output, record_index)
        row = output.row(unit_at(arguments.sizes, record.unit), row_group * _WARPS + cute.arch.warp_idx())
        if row.real & (record.splits > 1):
            state = _reduce(output, record, row, cutlass.min(column, self.features.head_size - 4), way, ways, _AT_ONCE)
            while lanes < 32:
                other = [warp.from_partner(state[i], lanes) for i in range(_STATE)]
                _add(state, [other])
                lanes *= 2
            if (way == 0) & (column < self.features.head_size):
                _write(state, output, row, column)

    def _record(self, output: Output, index: Int32) -> Record:
        if self.has_records:
            return Record(*ptx.load_global(Int32, 4, output.record_address(index)))
        splits = Int32(output.arguments.work.splits)
        return Record(index, splits, index * splits, index * splits + 1)


@cute.jit
def combine_row(output: Any, record: Record, row: Any, column_group: Int32) -> None:
    """Writes 128 columns of one row. A warp calls this."""
    column = column_group * COMBINED_COLUMNS + 4 * cute.arch.lane_idx()
    if row.real & (column < output.features.head_size):
        _write(_reduce(output, record, row, column, 0, 1, COMBINED_SPLITS), output, row, column)


@cute.jit
def _reduce(output: Any, record: Record, row: Any, column: Int32, way: Any, ways: Any, at_once: Any) -> cute.Tensor:
    """Returns the state of four columns over the splits that fall to this way."""
    state = cute.make_rmem_tensor(_STATE, Float32)
    state.fill(0.0)
    state[5] = Float32(softmax.NEG_INF)
    for first in cutlass.range(0, record.splits, at_once * ways, unroll=1):
        _add(state, [_load(output, record, row, column, first + way + i * ways) for i in range(at_once)])
    return state


def _write(state: cute.Tensor, output: Output, row: Row, column: Int32) -> None:
    factor = output.finalize(row, state[5], state[4], column == 0)
    words = [ptx.pack(output.features.q, state[i] * factor, state[i + 1] * factor) for i in (0, 2)]
    ptx.store_global(output.address(row) + 2 * column, words)


def _load(output: Output, record: Record, row: Row, column: Int32, split: Int32) -> list[Float32]:
    """Returns a split's state. One past the last has no weight."""
    real = cutlass.min(split, record.splits - 1)
    address = output.partial_address(ptx.select(real == 0, record.first_slot, record.next_slot + real - 1), row)
    row_max, row_sum = ptx.load_global(Float32, 2, address + output.stats_offset)
    acc = ptx.load_global(Float32, 4, address + 4 * column)
    return [*acc, row_sum, ptx.select(split < record.splits, row_max, softmax.NEG_INF)]


def _add(state: cute.Tensor, others: list[list[Float32]]) -> None:
    *columns, row_maxes = zip([state[i] for i in range(_STATE)], *others, strict=True)
    state[5] = softmax.fmax_reduce(row_maxes)
    weights = softmax.weights(row_maxes, state[5])
    for i, terms in enumerate(columns):
        state[i] = sum(weight * term for weight, term in zip(weights, terms, strict=True))
