"""Addresses a row's results: in the output, or if its unit is split, in a slot of partial results."""

import math
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import (
    RECORD_BYTES,
    AttentionArguments,
    Features,
    Strided,
    partial_row_bytes,
)
from cutlass_ops.kernels.common.attention.schedule import Unit
from cutlass_ops.kernels.common.integers import divide


@dataclass(frozen=True)
class Row:
    """One query of one head. A row that only pads its unit stands in for the last real one, and is not written."""

    unit: Unit
    index: Int32  # in the unit
    head: Int32
    query: Int32
    real: Boolean


@dataclass(frozen=True)
class Output:
    """A slot holds, for each row of a unit, its fp32 accumulator and then its `row_max` and `row_sum`."""

    features: Features
    arguments: AttentionArguments
    unit_rows: int

    def row(self, unit: Unit, index: Int32) -> Row:
        sizes = self.arguments.sizes
        place, rows = unit.row_block * self.unit_rows + index, Int32(sizes.ratio * sizes.queries)
        head, query = divide(cutlass.min(place, rows - 1), Int32(sizes.queries))
        return Row(unit, index, unit.kv_head * Int32(sizes.ratio) + head, query, place < rows)

    def address(self, row: Row) -> Int64:
        return self.arguments.out.at(self.features.q, row.unit.batch, row.head, row.query)

    def partial_address(self, slot: Int32, row: Row) -> Int64:
        place = Int64(slot) * self.unit_rows + row.index
        return self.arguments.work.partials + place * partial_row_bytes(self.features.head_size)

    @property
    def stats_offset(self) -> int:
        return 4 * self.features.head_size

    def record_address(self, index: Int32) -> Int64:
        return self.arguments.work.records + Int64(index) * RECORD_BYTES

    def finalize(self, row: Row, row_max: Float32, row_sum: Float32, writes_lse: Boolean) -> Float32:
        """Writes the log-sum-exp if it is wanted, and returns the factor for the row's accumulator."""
        arguments, dtype = self.arguments, self.features.sinks
        sink = None if dtype is None else Float32(ptx.load(dtype, arguments.sinks.at(dtype, row.head)))
        factor, lse = softmax.finalize(row_max, row_sum, sink)
        address = arguments.lse.at(torch.float32, row.unit.batch, row.head, row.query)
        ptx.store_global(address, [lse], when=writes_lse & row.real & (arguments.lse.address != 0))
        factor = ptx.select((lse == softmax.NEG_INF) & (arguments.nan_if_masked != 0), Float32(math.nan), factor)
        return factor * head_scale(arguments.v_scale, row.unit.kv_head)


@cute.jit
def head_scale(scales: Strided, kv_head: Int32) -> Float32:
    scale = Float32(1)
    address = scales.address + scales.stride0 * kv_head * 4
    if scales.address != 0:
        scale = ptx.load(torch.float32, address)
    return scale
