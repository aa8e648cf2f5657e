"""The masking, online softmax and epilogue of a lane's part of two query rows, 8 apart."""

import operator
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import PrefillArguments
from cutlass_ops.kernels.common.attention.dropout import Dropout
from cutlass_ops.kernels.common.attention.masking import Masking, Span
from cutlass_ops.kernels.common.device_math import LOG2_E, tanh
from cutlass_ops.kernels.common.warp import quad_reduce
from cutlass_ops.kernels.sm90.prefill import partials
from cutlass_ops.kernels.sm90.prefill.config import PrefillSpec
from cutlass_ops.kernels.sm90.prefill.storage import SharedStorage, WorkTile


def row_indices(tensor: cute.Tensor, row: int) -> list[int]:
    """Returns the indices of one row's values in a lane's fragment of the accumulator, in column order."""
    return [i for i in range(cute.size(tensor)) if i // 2 % 2 == row]


@dataclass(frozen=True)
class Rows:
    spec: PrefillSpec
    shared: SharedStorage
    arguments: PrefillArguments
    dropout: Dropout | None
    work: WorkTile
    warp_row: Int32  # the warp's first, in the tile
    spans: list[Span]
    scores: cute.Tensor  # of one tile: products, then logits, then weights
    acc: cute.Tensor
    row_max: cute.Tensor  # in powers of two, unless the spec scales first
    row_sum: cute.Tensor  # of this lane's keys only

    def query(self, row: int) -> Int32:
        return self.work.first_row + self.warp_row + (cute.arch.lane_idx() >> 2) + 8 * row

    @cute.jit
    def apply_mask(self, stage: Int32, first_key: Int32, has_bias: Int32) -> None:
        spec = self.spec
        if cutlass.const_expr(spec.features.softcap):
            self._scale_and_cap()
        elif cutlass.const_expr(spec.scales_first):
            self.scores.store(self.scores.load() * self.arguments.attention.scale)
        if cutlass.const_expr(spec.planned):
            if cute.arch.vote_any_sync(has_bias != 0):
                self._add_bias(stage, first_key)
        elif cutlass.const_expr(spec.features.mask is not None):
            self._add_bias(stage, first_key)
        # The second row's span begins and ends no earlier than the first's.
        if cute.arch.vote_any_sync(
            (first_key < self.spans[1].first) | (first_key + spec.tile_keys > self.spans[0].end)
        ):
            self._mask_spans(first_key)

    def online_softmax(self, first_key: Int32) -> list[Float32]:
        """Turns the logits into weights, and returns the factor that rescales each row's accumulator."""
        row_scales, scale = [], self.arguments.attention.scale * LOG2_E
        for row in (0, 1):
            logits = [self.scores[i] for i in row_indices(self.scores, row)]
            lane_max = softmax.fmax_reduce([softmax.fmax_reduce(logits[i::2]) for i in (0, 1)])
            tile_max = quad_reduce(cute.arch.fmax, lane_max)
            if self.spec.scales_first:
                new_max = self._new_max(self.row_max[row], tile_max)
                row_scale, *weights = softmax.weights([self.row_max[row], *logits], new_max)
            else:
                new_max = self._new_max(self.row_max[row], tile_max * scale)
                row_scale, *weights = softmax.weights_log2(self.row_max[row], logits, scale, new_max)
            self.row_max[row] = new_max
            self.row_sum[row] = sum(weights, self.row_sum[row] * row_scale)
            if self.dropout:
                weights = self.dropout.apply(weights, first_key, (self.query(row), self.work.head, self.work.batch))
            for i, weight in zip(row_indices(self.scores, row), weights, strict=True):
                self.scores[i] = weight
            row_scales.append(row_scale)
        return row_scales

    def _new_max(self, row_max: Float32, tile_max: Float32) -> Float32:
        if self.spec.rescale_threshold:
            return ptx.select(tile_max > row_max + self.spec.rescale_threshold, tile_max, row_max)
        return softmax.fmax_reduce([row_max, tile_max])

    def rescale_o(self, row_scales: list[Float32]) -> None:
        for row, row_scale in enumerate(row_scales):
            for i in row_indices(self.acc, row):
                self.acc[i] *= row_scale

    @cute.jit
    def write(self) -> None:
        if self.arguments.attention.work.splits > 1:
            self._write_partial()
        else:
            self._write_output()

    def _stats(self, row: int) -> tuple[Float32, Float32]:
        """Returns the whole row's `row_max`, in natural units, and its `row_sum`."""
        unit = 1.0 if self.spec.scales_first else 1 / LOG2_E
        return self.row_max[row] * unit, quad_reduce(operator.add, self.row_sum[row])

    def _write_partial(self) -> None:
        output, place = partials.output_of(self.spec, self.arguments.attention), cute.arch.lane_idx() & 3
        for half in (0, 1):
            row = partials.row_of(output, self.work.batch, self.work.head, self.query(half))
            address = output.partial_address(
                row.unit.index * Int32(output.arguments.work.splits) + self.work.split, row
            )
            ptx.store_global(address + output.stats_offset, self._stats(half), when=row.real & (place == 0))
            values = [self.acc[i] for i in row_indices(self.acc, half)]
            for octet in range(self.spec.features.value_size // 8):
                ptx.store_global(address + 8 * place + 32 * octet, values[2 * octet : 2 * octet + 2], when=row.real)

    def _write_output(self) -> None:
        attention, dtype, lane = self.arguments.attention, self.spec.features.q, cute.arch.lane_idx()
        for row in (0, 1):
            place = self.work.batch, self.work.head, self.query(row)
            is_real = self.query(row) < Int32(attention.sizes.queries)
            factor, lse = softmax.finalize(*self._stats(row), None)
            wanted = is_real & (lane & 3 == 0) & (attention.lse.address != 0)
            ptx.store_global(attention.lse.at(torch.float32, *place), [lse], when=wanted)

            factor = factor * self.arguments.dropout.factor if self.dropout else factor
            values = [self.acc[i] * factor for i in row_indices(self.acc, row)]
            words = [ptx.pack(dtype, *values[i : i + 2]) for i in range(0, len(values), 2)]
            # Neighbours trade a word, so that four lanes write a whole sector.
            is_odd, own = lane & 1 == 1, (lane & 1) * 8 + (lane & 2) * 2
            address = attention.out.at(dtype, *place) + 2 * own
            for first in range(0, self.spec.features.value_size, 16):
                left, right = words[first // 8 : first // 8 + 2]
                theirs = cute.arch.shuffle_sync_bfly(ptx.select(is_odd, left, right), 1)
                pair = [ptx.select(is_odd, theirs, left), ptx.select(is_odd, right, theirs)]
                fits = first + 16 <= self.spec.features.value_size
                ptx.store_global(address + 2 * first, pair, when=is_real if fits else is_real & (own < 8))

    def _scale_and_cap(self) -> None:
        cap = self.arguments.attention.softcap
        factor = self.arguments.attention.scale * cute.arch.rcp_approx(cap)
        for i in range(cute.size(self.scores)):
            self.scores[i] = cap * tanh(self.scores[i] * factor)

    def _add_bias(self, stage: Int32, first_key: Int32) -> None:
        if self.spec.staged_bias:
            self._add_staged_bias(stage)
            return
        masking, own = Masking(self.spec.features, self.arguments.attention), first_key + 2 * (cute.arch.lane_idx() & 3)
        for row, span in enumerate(self.spans):
            query = cutlass.min(self.query(row), Int32(masking.arguments.sizes.queries) - 1)
            address = masking.row_address(self.work.batch, self.work.head, query)
            for place, i in enumerate(row_indices(self.scores, row)):
                self.scores[i] += masking.bias(address, span, own + place // 2 * 8 + place % 2)

    def _add_staged_bias(self, stage: Int32) -> None:
        operand, scores, lane = self.shared.bias, self.scores, cute.arch.lane_idx()
        size = operand.dtype.itemsize
        if size == 2:
            for square in range(cute.size(scores) // 8):
                words = ptx.load_matrices(operand.at(stage, self.warp_row + (lane & 15), 32 * square, lane & 16))
                for i, bias in enumerate(
                    (bias for word in words for bias in ptx.unpack(operand.dtype, word)), 8 * square
                ):
                    scores[i] += bias
            return
        for pair in range(cute.size(scores) // 2):
            row = self.warp_row + (lane >> 2) + 8 * (pair % 2)
            address = operand.at(stage, row, pair // 2 * 8 * size, (lane & 3) * 2 * size)
            if size == 4:
                for i, bias in enumerate(ptx.load_shared(Float32, 2, address), 2 * pair):
                    scores[i] += bias
            else:
                flags = ptx.load_shared_bits(2, address)
                for i, bits in enumerate((0xFF, 0xFF00), 2 * pair):
                    scores[i] = ptx.select(flags & bits != 0, scores[i], softmax.NEG_INF)

    def _mask_spans(self, first_key: Int32) -> None:
        own = first_key + 2 * (cute.arch.lane_idx() & 3)
        for row, span in enumerate(self.spans):
            offset, width = own - span.first, Uint32(cutlass.max(span.end - span.first, 0))
            for place, i in enumerate(row_indices(self.scores, row)):
                is_seen = Uint32(offset + place // 2 * 8 + place % 2) < width
                self.scores[i] = ptx.select(is_seen, self.scores[i], softmax.NEG_INF)
