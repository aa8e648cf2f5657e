"""A consumer thread's part of the masking, online softmax and epilogue of a unit's rows.

The tensor cores give a thread one key of every row, or one column. For the softmax and for writing, results are
transposed, so that a few neighbouring threads have one row and each needs only that row's span, mask and maximum.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import PLAN_KEY_OFFSET
from cutlass_ops.kernels.common.attention.logits import compute_logits, mma_dtype, scale_to_fp16
from cutlass_ops.kernels.common.attention.masking import Masking, Span
from cutlass_ops.kernels.common.attention.output import Output, Row, head_scale
from cutlass_ops.kernels.common.attention.schedule import Segment
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.sm100.decode import shared
from cutlass_ops.kernels.sm100.decode.config import LANES, RUN, DecodeSpec


@dataclass(frozen=True)
class Rows:
    spec: DecodeSpec
    masking: Masking
    row: Row  # the thread's own
    first: Int32  # the key of a tile, or the column, at which its first run begins
    span: Span
    mask_address: Int64
    scale: Float32
    row_max: cute.Tensor
    row_sum: cute.Tensor  # of this thread's keys only
    acc: cute.Tensor  # (rows, blocks): of every row, the thread's column in each block

    def biases(self, entry: Int32, first_key: Int32) -> list[Float32]:
        """Returns what is added to the logits of this thread's keys. With a mask, `entry` has the first key."""
        features = self.spec.features
        if features.mask is not None:
            first_key = ptx.load_shared(Int32, 1, entry + PLAN_KEY_OFFSET)[0]
        if features.mask_by_key:
            bits = [word >> self.first for word in ptx.load_shared(Int32, LANES // 32, entry)]

        def bias(place: int) -> Float32:
            key = first_key + self.first + place
            if features.mask is not None and not features.mask_by_key:
                return self.masking.bias(self.mask_address, self.span, key)
            seen = self.span.holds(key)
            if features.mask_by_key:
                seen &= (bits[place // 32] >> place % 32 & 1) == 1
            return ptx.select(seen, Float32(0), softmax.NEG_INF)

        return [bias(run + i) for run in range(0, LANES, self.spec.run_stride) for i in range(RUN)]

    def online_softmax(self, products: list[Float32], biases: list[Float32]) -> None:
        """Updates `row_max` and `row_sum`, and writes the row's weights and `row_scale` to shared memory."""
        spec, index = self.spec, self.row.index
        logits = compute_logits(self.masking, shared.transpose(spec, products, index, self.first), self.scale, biases)
        row_max = _row_reducer(spec)(cute.arch.fmax, softmax.fmax_reduce([self.row_max[0], *logits]))
        row_scale, *weights = softmax.weights([self.row_max[0], *logits], row_max)
        self.row_max[0] = row_max
        self.row_sum[0] = self.row_sum[0] * row_scale + sum(weights[1:], weights[0])
        ptx.store_shared(ptx.shared_base() + spec.shared.row_scales + 4 * index, [row_scale], when=self.first == 0)
        for key, run in self._runs(weights):
            words = [ptx.pack(mma_dtype(spec.features), *run[i : i + 2]) for i in (0, 2)]
            ptx.store_shared(shared.weights_matrix(spec).at(index, 2 * key, 2 * self.first), words)

    def accumulate(self, blocks: list[list[Float32]]) -> None:
        """Rescales the accumulator and adds a tile's `P @ V`. The consumers have synchronized since the softmax."""
        for first in range(0, self.spec.rows, 4):
            row_scales = ptx.load_shared(Float32, 4, ptx.shared_base() + self.spec.shared.row_scales + 4 * first)
            for row, row_scale in enumerate(row_scales, first):
                for block, values in enumerate(blocks):
                    self.acc[row, block] = self.acc[row, block] * row_scale + values[row]

    def write(self, output: Output, segment: Segment) -> None:
        spec, acc = self.spec, []
        for block in range(spec.width // LANES):
            shared.sync_consumers()
            acc += shared.transpose(spec, [self.acc[i, block] for i in range(spec.rows)], self.row.index, self.first)
        self._write(output, segment, _row_reducer(spec)(operator.add, self.row_sum[0]), acc)

    @cute.jit
    def _write(self, output: Output, segment: Segment, row_sum: Float32, acc: list[Float32]) -> None:
        if segment.whole:
            self._write_output(output, row_sum, acc)
        else:
            self._write_partial(output, segment.slot, row_sum, acc)

    def _write_output(self, output: Output, row_sum: Float32, acc: list[Float32]) -> None:
        features, address = self.spec.features, output.address(self.row) + 2 * self.first
        factor = output.finalize(self.row, self.row_max[0], row_sum, self.first == 0)
        for column, run in self._runs(acc):
            words = [ptx.pack(features.q, run[i] * factor, run[i + 1] * factor) for i in (0, 2)]
            ptx.store_global(address + 2 * column, words, self.row.real & (self.first + column < features.head_size))

    def _write_partial(self, output: Output, slot: Int32, row_sum: Float32, acc: list[Float32]) -> None:
        address, real = output.partial_address(slot, self.row), self.row.real
        ptx.store_global(address + output.stats_offset, [self.row_max[0], row_sum], when=real & (self.first == 0))
        for column, run in self._runs(acc):
            own = self.first + column
            ptx.store_global(address + 4 * own, run, when=real & (own < self.spec.features.head_size))

    def _runs(self, values: list[Float32]) -> list[tuple[int, list[Float32]]]:
        """Splits a thread's values into runs, and returns each with its distance from `first`."""
        return [(i // RUN * self.spec.run_stride, values[i : i + RUN]) for i in range(0, len(values), RUN)]


def begin(spec: DecodeSpec, masking: Masking, output: Output, segment: Segment) -> Rows:
    """Returns a segment's initial softmax state, and writes its q to shared memory."""
    index, part = divide(shared.consumer_thread(), spec.row_threads)
    row, first = output.row(segment.unit, index), RUN * part
    scale = masking.arguments.scale * head_scale(masking.arguments.k_scale, row.unit.kv_head)
    scale *= _stage_q(spec, masking.arguments.q.at(spec.features.q, row.unit.batch, row.head, row.query), index, first)
    row_max, row_sum, acc = (
        cute.make_rmem_tensor(shape, Float32) for shape in (1, 1, (spec.rows, spec.width // LANES))
    )
    row_max.fill(softmax.NEG_INF)
    row_sum.fill(0.0)
    acc.fill(0.0)
    mask_address = masking.row_address(row.unit.batch, row.head, row.query)
    return Rows(
        spec, masking, row, first, masking.span(segment.length, row.query), mask_address, scale, row_max, row_sum, acc
    )


def _stage_q(spec: DecodeSpec, address: Int64, index: Int32, first: Int32) -> Float32:
    """Writes a row of q to shared memory, and returns the factor that undoes its scaling to fp16."""
    features, columns = spec.features, range(0, spec.depth, spec.run_stride)

    def pair(column: Int32) -> Int32:
        word = ptx.load(torch.int32, address + 2 * cutlass.min(column, features.head_size - 2))
        return ptx.select(column < features.head_size, word, 0)

    q, undo = [[pair(first + column + i) for i in (0, 2)] for column in columns], Float32(1)
    if mma_dtype(features) != features.q:
        q, undo = scale_to_fp16(q, _row_reducer(spec))
    for column, words in zip(columns, q, strict=True):
        ptx.store_shared(shared.q_matrix(spec).at(index, 2 * column, 2 * first), words)
    return undo


def _row_reducer(spec: DecodeSpec) -> Callable[..., Float32]:
    def reduce(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
        for bit in range(spec.row_threads.bit_length() - 1):
            value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
        return value

    return reduce
