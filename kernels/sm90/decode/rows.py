"""The mainloop of a consumer warp: `q @ K.T`, the online softmax and `P @ V` for its 16 query rows.

With so few rows the tensor cores are never the limit, so this uses the warp-level MMA: its operands come from
registers, where an FP8 cache can be widened, and no warp waits for another.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.logits import compute_logits, mma_dtype, scale_to_fp16
from cutlass_ops.kernels.common.attention.masking import Masking, Span
from cutlass_ops.kernels.common.attention.output import Row, head_scale
from cutlass_ops.kernels.common.warp import quad_reduce
from cutlass_ops.kernels.sm90.decode.config import DecodeSpec
from cutlass_ops.kernels.sm90.decode.stage import Stage, pair_column

_KEYS_AT_ONCE = 32


@dataclass(frozen=True)
class LaneRow:
    """A lane's quarter of one row. A lane has a part in two rows, 8 apart, or in one if the unit has only 8."""

    row: Row
    span: Span
    mask_address: Int64
    q: list[list[Int32]]  # two pairs for each 16 columns
    scale: Float32
    acc: cute.Tensor  # (4, chunks), in the order of q
    row_max: cute.Tensor
    row_sum: cute.Tensor  # of this lane's keys only


def chunks(spec: DecodeSpec) -> int:
    """Returns the number of 16-column chunks of the head that are multiplied."""
    per_span = 2 // spec.features.cache.itemsize
    return -(-spec.warp_columns // (16 * per_span)) * per_span


def pair_or_zero(row: Int64, column: Int32, width: int) -> Int32:
    return ptx.select(column < width, ptx.load(torch.int32, row + 2 * cutlass.min(column, width - 2)), 0)


def begin_row(
    spec: DecodeSpec, masking: Masking, row: Row, length: Int32, prepared: Int32 | None, first_column: Int32 | int
) -> LaneRow:
    """`prepared` is the query's address in shared memory, if a prologue has put it there."""
    features, arguments = spec.features, masking.arguments
    address = arguments.q.at(features.q, row.unit.batch, row.head, row.query)

    def pair(column: Int32, may_overrun: bool) -> Int32:
        if prepared is not None:
            return ptx.load_shared(Int32, 1, prepared + 2 * column)[0]
        if not may_overrun:
            return ptx.load(torch.int32, address + 2 * column)
        return pair_or_zero(address, column, features.head_size)

    last_start = (spec.column_groups - 1) * spec.warp_columns
    q = [
        [
            pair(first_column + pair_column(spec, chunk, i), last_start + 16 * chunk + 16 > features.head_size)
            for i in (0, 1)
        ]
        for chunk in range(chunks(spec))
    ]
    scale = arguments.scale * head_scale(arguments.k_scale, row.unit.kv_head)
    if mma_dtype(features) != features.q:
        q, undo = scale_to_fp16(q, quad_reduce)
        scale *= undo
    acc, row_max, row_sum = (cute.make_rmem_tensor(shape, Float32) for shape in ((4, chunks(spec)), 1, 1))
    acc.fill(0.0)
    row_max.fill(softmax.NEG_INF)
    row_sum.fill(0.0)
    mask_address = masking.row_address(row.unit.batch, row.head, row.query)
    return LaneRow(row, masking.span(length, row.query), mask_address, q, scale, acc, row_max, row_sum)


@dataclass(frozen=True)
class Rows:
    spec: DecodeSpec
    masking: Masking
    rows: list[LaneRow]

    @property
    def keys_at_once(self) -> int:
        return min(_KEYS_AT_ONCE, self.spec.tile_keys // self.spec.key_groups)

    def _biases(self, stage: Stage, first_key: Int32, offset: Int32) -> list[list[Float32]]:
        """Returns what is added to each row's logits, for this lane's keys."""
        features, own = self.spec.features, offset + 2 * (cute.arch.lane_idx() & 3)
        steps = [8 * (i // 2) + i % 2 for i in range(self.keys_at_once // 4)]
        if features.mask_by_key:
            bits = ptx.load_shared(Int32, 1, stage.entry + (offset >> 5) * 4)[0] >> (own & 31)

        def bias(row: LaneRow, step: int) -> Float32:
            key = first_key + own + step
            if features.mask is not None and not features.mask_by_key:
                return self.masking.bias(row.mask_address, row.span, key)
            seen = row.span.holds(key)
            if features.mask_by_key:
                seen &= (bits >> step & 1) == 1
            return ptx.select(seen, Float32(0), softmax.NEG_INF)

        return [[bias(row, step) for step in steps] for row in self.rows]

    def attend(self, stage: Stage, first_key: Int32, offset: Int32) -> None:
        """Attends to `keys_at_once` keys from `offset` in the stage."""
        biases = self._biases(stage, first_key, offset)
        acc_s = self._mma_qk(stage, offset)
        products = [[block[2 * r + i] for block in acc_s for i in (0, 1)] for r in range(len(self.rows))]
        weights = [self._online_softmax(*each) for each in zip(self.rows, products, biases, strict=True)]
        self._mma_pv(stage, offset, weights)

    def _mma_qk(self, stage: Stage, offset: Int32) -> list[tuple[Float32, ...]]:
        """Returns an accumulator for each 8 keys."""
        dtype, per_span = mma_dtype(self.spec.features), 2 // self.spec.features.cache.itemsize
        acc_s: list[tuple[Float32, ...]] = [(Float32(0),) * 4 for _ in range(self.keys_at_once // 8)]
        for span in range(chunks(self.spec) // per_span):
            for group in range(self.keys_at_once // 16):
                for chunk, fragments in enumerate(stage.keys(offset + 16 * group, span), span * per_span):
                    q = interleave([row.q[chunk] for row in self.rows], Int32(0))
                    for block, fragment in enumerate(fragments, 2 * group):
                        acc_s[block] = ptx.mma(dtype, q, fragment, acc_s[block])
        return acc_s

    def _online_softmax(self, row: LaneRow, products: list[Float32], biases: list[Float32]) -> list[Int32]:
        """Updates `row_max` and `row_sum`, rescales the accumulator, and returns the weights packed in pairs."""
        logits = compute_logits(self.masking, products, row.scale, biases)
        row_max = quad_reduce(cute.arch.fmax, softmax.fmax_reduce([row.row_max[0], *logits]))
        row_scale, *weights = softmax.weights([row.row_max[0], *logits], row_max)
        row.row_max[0] = row_max
        row.row_sum[0] = row.row_sum[0] * row_scale + sum(weights[1:], weights[0])
        row.acc.store(row.acc.load() * row_scale)
        return [ptx.pack(mma_dtype(self.spec.features), *weights[i : i + 2]) for i in range(0, len(weights), 2)]

    def _mma_pv(self, stage: Stage, offset: Int32, weights: list[list[Int32]]) -> None:
        dtype, per_span = mma_dtype(self.spec.features), 2 // self.spec.features.cache.itemsize
        columns = ((0, 2), (1, 3)) if per_span == 2 else ((0, 1), (2, 3))
        for group in range(self.keys_at_once // 16):
            p = interleave([pairs[2 * group : 2 * group + 2] for pairs in weights], Int32(0))
            for span in range(chunks(self.spec) // per_span):
                for chunk, fragments in enumerate(stage.values(offset + 16 * group, span), span * per_span):
                    for places, fragment in zip(columns, fragments, strict=True):
                        cells = [(row.acc, (place, chunk)) for row in self.rows for place in places]
                        before = [acc[at] for acc, at in cells] + [Float32(0)] * (4 - len(cells))
                        for (acc, at), value in zip(cells, ptx.mma(dtype, p, fragment, before), strict=False):
                            acc[at] = value


def interleave(pairs: list[list[Int32]], padding: Int32) -> list[Int32]:
    """Returns the 16×16 operand of an MMA, from two pairs of each row."""
    upper, lower = pairs if len(pairs) == 2 else (pairs[0], [padding, padding])
    return [upper[0], lower[0], upper[1], lower[1]]
