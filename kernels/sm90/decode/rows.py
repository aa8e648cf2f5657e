"""A consumer warp's 16 rows of queries, as they attend to one tile after another.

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
from cutlass_ops.kernels.common.attention.arguments import PLAN_KEY_OFFSET
from cutlass_ops.kernels.common.attention.logits import as_fp16, logits_of, mma_dtype
from cutlass_ops.kernels.common.attention.masking import Masking, Span
from cutlass_ops.kernels.common.attention.output import Row, head_scale
from cutlass_ops.kernels.common.warp import across_quad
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
    sums: cute.Tensor  # (4, chunks), in the order of q
    peak: cute.Tensor
    total: cute.Tensor  # of this lane's keys only


def chunks(spec: DecodeSpec) -> int:
    """The runs of 16 columns that are multiplied."""
    per_span = 2 // spec.features.cache.itemsize
    return -(-spec.features.head_size // (16 * per_span)) * per_span


def begin_row(spec: DecodeSpec, masking: Masking, row: Row, length: Int32) -> LaneRow:
    features, arguments = spec.features, masking.arguments
    address = arguments.q.at(features.q, row.unit.batch, row.head, row.query)

    def pair(column: Int32, may_overrun: bool) -> Int32:
        if not may_overrun:
            return ptx.load(torch.int32, address + 2 * column)
        word = ptx.load(torch.int32, address + 2 * cutlass.min(column, features.head_size - 2))
        return ptx.select(column < features.head_size, word, 0)

    q = [
        [pair(pair_column(spec, chunk, i), 16 * chunk + 16 > features.head_size) for i in (0, 1)]
        for chunk in range(chunks(spec))
    ]
    scale = arguments.scale * head_scale(arguments.k_scale, row.unit.kv_head)
    if mma_dtype(features) != features.q:
        q, undo = as_fp16(q, across_quad)
        scale *= undo
    sums, peak, total = (cute.make_rmem_tensor(shape, Float32) for shape in ((4, chunks(spec)), 1, 1))
    sums.fill(0.0)
    peak.fill(softmax.NO_LOGIT)
    total.fill(0.0)
    mask_address = masking.row_address(row.unit.batch, row.head, row.query)
    return LaneRow(row, masking.span(length, row.query), mask_address, q, scale, sums, peak, total)


@dataclass(frozen=True)
class Rows:
    spec: DecodeSpec
    masking: Masking
    rows: list[LaneRow]

    @property
    def keys_at_once(self) -> int:
        return min(_KEYS_AT_ONCE, self.spec.tile_keys // self.spec.key_groups)

    def _biases(self, stage: Stage, first_key: Int32, offset: Int32) -> list[list[Float32]]:
        """What is added to each row's logits, for this lane's keys."""
        features, own = self.spec.features, offset + 2 * (cute.arch.lane_idx() & 3)
        steps = [8 * (i // 2) + i % 2 for i in range(self.keys_at_once // 4)]
        if features.mask is not None:
            first_key = ptx.load_shared(Int32, 1, stage.entry + PLAN_KEY_OFFSET)[0]
        if features.mask_by_key:
            bits = ptx.load_shared(Int32, 1, stage.entry + (offset >> 5) * 4)[0] >> (own & 31)

        def bias(row: LaneRow, step: int) -> Float32:
            key = first_key + own + step
            if features.mask is not None and not features.mask_by_key:
                return self.masking.bias(row.mask_address, row.span, key)
            seen = row.span.holds(key)
            if features.mask_by_key:
                seen &= (bits >> step & 1) == 1
            return ptx.select(seen, Float32(0), softmax.NO_LOGIT)

        return [[bias(row, step) for step in steps] for row in self.rows]

    def attend(self, stage: Stage, first_key: Int32, offset: Int32) -> None:
        """Takes in `keys_at_once` keys from `offset` in the stage. With a mask, the stage knows its own first key."""
        biases = self._biases(stage, first_key, offset)
        products = self._products(stage, offset)
        weights = [self._soften(*each) for each in zip(self.rows, products, biases, strict=True)]
        self._add_values(stage, offset, weights)

    def _products(self, stage: Stage, offset: Int32) -> list[list[Float32]]:
        dtype, per_span = mma_dtype(self.spec.features), 2 // self.spec.features.cache.itemsize
        octets = [(Float32(0),) * 4 for _ in range(self.keys_at_once // 8)]
        for span in range(chunks(self.spec) // per_span):
            for group in range(self.keys_at_once // 16):
                for chunk, fragments in enumerate(stage.keys(offset + 16 * group, span), span * per_span):
                    q = _interleave([row.q[chunk] for row in self.rows], Int32(0))
                    for octet, fragment in enumerate(fragments, 2 * group):
                        octets[octet] = ptx.mma(dtype, q, fragment, octets[octet])
        return [[octet[2 * r + i] for octet in octets for i in (0, 1)] for r in range(len(self.rows))]

    def _soften(self, row: LaneRow, products: list[Float32], biases: list[Float32]) -> list[Int32]:
        """Moves the row's state on, and returns its weights in pairs."""
        logits = logits_of(self.masking, products, row.scale, biases)
        peak = across_quad(cute.arch.fmax, softmax.highest([row.peak[0], *logits]))
        decay, *weights = softmax.weights([row.peak[0], *logits], peak)
        row.peak[0] = peak
        row.total[0] = row.total[0] * decay + sum(weights[1:], weights[0])
        row.sums.store(row.sums.load() * decay)
        return [ptx.pack(mma_dtype(self.spec.features), *weights[i : i + 2]) for i in range(0, len(weights), 2)]

    def _add_values(self, stage: Stage, offset: Int32, weights: list[list[Int32]]) -> None:
        dtype, per_span = mma_dtype(self.spec.features), 2 // self.spec.features.cache.itemsize
        columns = ((0, 2), (1, 3)) if per_span == 2 else ((0, 1), (2, 3))
        for group in range(self.keys_at_once // 16):
            p = _interleave([pairs[2 * group : 2 * group + 2] for pairs in weights], Int32(0))
            for span in range(chunks(self.spec) // per_span):
                for chunk, fragments in enumerate(stage.values(offset + 16 * group, span), span * per_span):
                    for places, fragment in zip(columns, fragments, strict=True):
                        cells = [(row.sums, (place, chunk)) for row in self.rows for place in places]
                        before = [sums[at] for sums, at in cells] + [Float32(0)] * (4 - len(cells))
                        for (sums, at), value in zip(cells, ptx.mma(dtype, p, fragment, before), strict=False):
                            sums[at] = value


def _interleave(pairs: list[list[Int32]], padding: Int32) -> list[Int32]:
    """The 16×16 operand of an MMA, from two pairs of each row."""
    upper, lower = pairs if len(pairs) == 2 else (pairs[0], [padding, padding])
    return [upper[0], lower[0], upper[1], lower[1]]
