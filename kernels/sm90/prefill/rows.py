"""A lane's part of two rows of queries, 8 apart: their softmax, tile by tile, and their way out."""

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
from cutlass_ops.kernels.common.device_math import LOG2_E
from cutlass_ops.kernels.common.warp import across_quad
from cutlass_ops.kernels.sm90.prefill.config import PrefillSpec
from cutlass_ops.kernels.sm90.prefill.panels import Item, Shared


def cells(tensor: cute.Tensor, row: int) -> list[int]:
    """Where one row's values lie in a lane's share of WGMMA's result, in the order of their columns."""
    return [i for i in range(cute.size(tensor)) if i // 2 % 2 == row]


@dataclass(frozen=True)
class Rows:
    spec: PrefillSpec
    shared: Shared
    arguments: PrefillArguments
    dropout: Dropout | None
    item: Item
    warp_row: Int32  # the warp's first, in the tile
    spans: list[Span]
    scores: cute.Tensor  # of one tile: products, then logits, then weights
    sums: cute.Tensor
    peaks: cute.Tensor  # in powers of two, unless the spec scales first
    totals: cute.Tensor  # of this lane's keys only

    def query(self, row: int) -> Int32:
        return self.item.first_row + self.warp_row + (cute.arch.lane_idx() >> 2) + 8 * row

    @cute.jit
    def make_logits(self, stage: Int32, first_key: Int32, has_bias: Int32) -> None:
        spec = self.spec
        if cutlass.const_expr(spec.scales_first):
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
            self._cut_to_spans(first_key)

    def make_weights(self, first_key: Int32) -> list[Float32]:
        """Returns the factors by which the rows' sums must shrink."""
        decays, scale = [], self.arguments.attention.scale * LOG2_E
        for row in (0, 1):
            logits = [self.scores[i] for i in cells(self.scores, row)]
            top = across_quad(cute.arch.fmax, softmax.highest([softmax.highest(logits[i::2]) for i in (0, 1)]))
            if self.spec.scales_first:
                peak = self._raised(self.peaks[row], top)
                decay, *weights = softmax.weights([self.peaks[row], *logits], peak)
            else:
                peak = self._raised(self.peaks[row], top * scale)
                decay, *weights = softmax.binary_weights(self.peaks[row], logits, scale, peak)
            self.peaks[row] = peak
            self.totals[row] = sum(weights, self.totals[row] * decay)
            if self.dropout:
                weights = self.dropout.apply(weights, first_key, (self.query(row), self.item.head, self.item.batch))
            for i, weight in zip(cells(self.scores, row), weights, strict=True):
                self.scores[i] = weight
            decays.append(decay)
        return decays

    def _raised(self, peak: Float32, top: Float32) -> Float32:
        if self.spec.peak_slack:
            return ptx.select(top > peak + self.spec.peak_slack, top, peak)
        return softmax.highest([peak, top])

    def shrink(self, decays: list[Float32]) -> None:
        for row, decay in enumerate(decays):
            for i in cells(self.sums, row):
                self.sums[i] *= decay

    def write(self) -> None:
        attention, dtype, lane = self.arguments.attention, self.spec.features.q, cute.arch.lane_idx()
        for row in (0, 1):
            place = self.item.batch, self.item.head, self.query(row)
            is_real = self.query(row) < Int32(attention.sizes.queries)
            peak = self.peaks[row] * (1.0 if self.spec.scales_first else 1 / LOG2_E)
            factor, lse = softmax.close(peak, across_quad(operator.add, self.totals[row]), None)
            wanted = is_real & (lane & 3 == 0) & (attention.lse.address != 0)
            ptx.store_global(attention.lse.at(torch.float32, *place), [lse], when=wanted)

            factor = factor * self.arguments.dropping.factor if self.dropout else factor
            values = [self.sums[i] * factor for i in cells(self.sums, row)]
            words = [ptx.pack(dtype, *values[i : i + 2]) for i in range(0, len(values), 2)]
            # Neighbours trade a word, so that four lanes write a whole sector.
            is_odd, own = lane & 1 == 1, (lane & 1) * 8 + (lane & 2) * 2
            address = attention.out.at(dtype, *place) + 2 * own
            for first in range(0, self.spec.features.head_size, 16):
                left, right = words[first // 8 : first // 8 + 2]
                theirs = cute.arch.shuffle_sync_bfly(ptx.select(is_odd, left, right), 1)
                pair = [ptx.select(is_odd, theirs, left), ptx.select(is_odd, right, theirs)]
                fits = first + 16 <= self.spec.features.head_size
                ptx.store_global(address + 2 * first, pair, when=is_real if fits else is_real & (own < 8))

    def _add_bias(self, stage: Int32, first_key: Int32) -> None:
        if self.spec.staged_bias:
            self._add_staged_bias(stage)
            return
        masking, own = Masking(self.spec.features, self.arguments.attention), first_key + 2 * (cute.arch.lane_idx() & 3)
        for row, span in enumerate(self.spans):
            query = cutlass.min(self.query(row), Int32(masking.arguments.sizes.queries) - 1)
            address = masking.row_address(self.item.batch, self.item.head, query)
            for place, i in enumerate(cells(self.scores, row)):
                self.scores[i] += masking.bias(address, span, own + place // 2 * 8 + place % 2)

    def _add_staged_bias(self, stage: Int32) -> None:
        panel, scores, lane = self.shared.bias, self.scores, cute.arch.lane_idx()
        size = panel.dtype.itemsize
        if size == 2:
            for square in range(cute.size(scores) // 8):
                words = ptx.load_matrices(panel.at(stage, self.warp_row + (lane & 15), 32 * square, lane & 16))
                for i, bias in enumerate(
                    (bias for word in words for bias in ptx.unpack(panel.dtype, word)), 8 * square
                ):
                    scores[i] += bias
            return
        for pair in range(cute.size(scores) // 2):
            row = self.warp_row + (lane >> 2) + 8 * (pair % 2)
            address = panel.at(stage, row, pair // 2 * 8 * size, (lane & 3) * 2 * size)
            if size == 4:
                for i, bias in enumerate(ptx.load_shared(Float32, 2, address), 2 * pair):
                    scores[i] += bias
            else:
                flags = ptx.load_shared_bits(2, address)
                for i, bits in enumerate((0xFF, 0xFF00), 2 * pair):
                    scores[i] = ptx.select(flags & bits != 0, scores[i], softmax.NO_LOGIT)

    def _cut_to_spans(self, first_key: Int32) -> None:
        own = first_key + 2 * (cute.arch.lane_idx() & 3)
        for row, span in enumerate(self.spans):
            offset, width = own - span.first, Uint32(cutlass.max(span.end - span.first, 0))
            for place, i in enumerate(cells(self.scores, row)):
                is_seen = Uint32(offset + place // 2 * 8 + place % 2) < width
                self.scores[i] = ptx.select(is_seen, self.scores[i], softmax.NO_LOGIT)
