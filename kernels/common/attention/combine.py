"""Reduces the partial results of a split unit, always in the same order: in its last CTA, or in a second kernel."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import (
    COMBINED_COLUMNS,
    COMBINED_SPLITS,
    AttentionArguments,
    Features,
)
from cutlass_ops.kernels.common.attention.output import Output, Row
from cutlass_ops.kernels.common.attention.schedule import Record, unit_at
from cutlass_ops.kernels.common.integers import ceil_div
from cutlass_ops.kernels.common.naming import name_kernel

_WARPS = 4
_FEW_SPLITS = 4  # A round of loads is as long for missing splits, so few have a shorter one.


class Combiner:
    """Launches the combine kernel, in which a warp reduces 128 columns of one row."""

    def __init__(self, features: Features, unit_rows: int, has_records: bool = True) -> None:
        """Without records, each unit has `work.splits` adjacent slots."""
        self.features = features
        self.unit_rows = unit_rows
        self.has_records = has_records

    @cute.jit
    def launch(self, arguments: AttentionArguments, stream: CUstream) -> None:
        rows = cutlass.min(Int32(arguments.sizes.ratio * arguments.sizes.queries), self.unit_rows)
        name_kernel(self.kernel, "combine_splits")
        self.kernel(arguments).launch(
            grid=(
                Int32(arguments.work.record_count),
                ceil_div(rows, _WARPS),
                -(-self.features.head_size // COMBINED_COLUMNS),
            ),
            block=(32 * _WARPS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: AttentionArguments) -> None:
        record_index, row_group, column_group = cute.arch.block_idx()
        output = Output(self.features, arguments, self.unit_rows)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        record = self._record(output, record_index)
        row = output.row(unit_at(arguments.sizes, record.unit), row_group * _WARPS + cute.arch.warp_idx())
        if record.splits > _FEW_SPLITS:
            combine_row(output, record, row, column_group)
        elif record.splits > 1:
            combine_row(output, record, row, column_group, _FEW_SPLITS)

    def _record(self, output: Output, index: Int32) -> Record:
        if self.has_records:
            return Record(*ptx.load_global(Int32, 4, output.record_address(index)))
        splits = Int32(output.arguments.work.splits)
        return Record(index, splits, index * splits, index * splits + 1)


@cute.jit
def combine_row(output: Any, record: Record, row: Any, column_group: Int32, at_once: Any = COMBINED_SPLITS) -> None:
    """Writes 128 columns of one row. A warp calls this."""
    column = column_group * COMBINED_COLUMNS + 4 * cute.arch.lane_idx()
    if row.real & (column < output.features.head_size):
        state = cute.make_rmem_tensor(6, Float32)  # four accumulators, row_sum and row_max
        state.fill(0.0)
        state[5] = Float32(softmax.NEG_INF)
        for first in cutlass.range(0, record.splits, at_once, unroll=1):
            _add_splits(state, output, record, row, column, first, at_once)
        _write(state, output, row, column)


def _write(state: cute.Tensor, output: Output, row: Row, column: Int32) -> None:
    factor = output.finalize(row, state[5], state[4], column == 0)
    words = [ptx.pack(output.features.q, state[i] * factor, state[i + 1] * factor) for i in (0, 2)]
    ptx.store_global(output.address(row) + 2 * column, words)


def _add_splits(
    state: cute.Tensor, output: Output, record: Record, row: Row, column: Int32, first: Int32, count: int
) -> None:
    row_maxes, terms = [state[5]], [[state[i] for i in range(5)]]
    for i in range(count):
        split = cutlass.min(first + i, record.splits - 1)
        address = output.partial_address(ptx.select(split == 0, record.first_slot, record.next_slot + split - 1), row)
        row_max, row_sum = ptx.load_global(Float32, 2, address + output.stats_offset)
        row_maxes.append(ptx.select(first + i < record.splits, row_max, softmax.NEG_INF))
        terms.append([*ptx.load_global(Float32, 4, address + 4 * column), row_sum])
    state[5] = softmax.fmax_reduce(row_maxes)
    weights = softmax.weights(row_maxes, state[5])
    for i in range(5):
        state[i] = sum(weight * term[i] for weight, term in zip(weights, terms, strict=True))
