"""A consumer warpgroup's loop over the tiles of keys.

The exponentials take about half as long as the matmuls, and are hidden twice over. A warpgroup issues the product
with one tile's keys together with the sum over the values of the tile before, and takes the softmax while that sum
runs. And the warpgroups take turns at the tensor cores, so that one's softmax falls into the other's matmuls.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import PrefillArguments
from cutlass_ops.kernels.common.attention.dropout import Dropout
from cutlass_ops.kernels.common.attention.masking import Masking
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.cute.spec import MMA_ROWS, WARP_ROWS
from cutlass_ops.kernels.sm90.prefill.config import PrefillSpec
from cutlass_ops.kernels.sm90.prefill.panels import Item, Shared
from cutlass_ops.kernels.sm90.prefill.rows import Rows

_TURN_BARRIER = 1  # and the next, for the second warpgroup


@dataclass(frozen=True)
class Consumer:
    spec: PrefillSpec
    shared: Shared
    arguments: PrefillArguments
    dropout: Dropout | None
    warp: Int32  # among the consumers

    @cute.jit
    def run(self) -> None:
        if self.warp >> 2 == 1:
            self._pass_turn()
        turn, step = Int32(0), Int32(0)
        while self._tiles_of(turn) >= 0:
            item = self.shared.read_item(turn)
            rows = self._rows(item)
            if item.tiles > 0:
                self._attend(rows, turn, step)
            else:
                self.shared.release(self.shared.q_pipeline, turn)
            rows.write()
            turn += 1
            step += item.tiles

    def _tiles_of(self, turn: Int32) -> Int32:
        self.shared.q_pipeline.wait_full(turn)
        return self.shared.read_item(turn).tiles

    @cute.jit
    def _attend(self, rows: Rows, turn: Int32, first: Int32) -> None:
        last = first + rows.item.tiles - 1
        weights = cute.make_rmem_tensor(
            self._mma(True).partition_shape_A((MMA_ROWS, self.spec.tile_keys)), dsl_type(self.spec.features.q)
        )
        self._first_tile(rows, weights, turn, first, last)
        for step in cutlass.range(first + 1, last + 1, unroll=1):
            self._next_tile(rows, weights, turn, step, last)
        self._take_turn()
        self._issue_sums(rows, weights, last)
        self._pass_turn()
        warpgroup.wait_group(0)
        self.shared.release(self.shared.v_pipeline, last)

    def _first_tile(self, rows: Rows, weights: cute.Tensor, turn: Int32, step: Int32, last: Int32) -> None:
        note = self._issue_products(rows, turn, step)
        self._pass_turn()
        warpgroup.wait_group(0)
        self._soften(rows, note, turn, step, last)
        self._round(rows, weights)

    def _next_tile(self, rows: Rows, weights: cute.Tensor, turn: Int32, step: Int32, last: Int32) -> None:
        note = self._issue_products(rows, turn, step)
        self._issue_sums(rows, weights, step - 1)
        self._pass_turn()
        warpgroup.wait_group(1)
        decays = self._soften(rows, note, turn, step, last)
        if self.spec.peak_slack:
            self._shrink_if_need_be(rows, decays)
        warpgroup.wait_group(0)
        self.shared.release(self.shared.v_pipeline, step - 1)
        self._round(rows, weights)
        if not self.spec.peak_slack:
            rows.shrink(decays)

    @cute.jit
    def _shrink_if_need_be(self, rows: Rows, decays: list[Float32]) -> None:
        """The branch also keeps ptxas from moving the wait up, above the exponentials."""
        if cute.arch.vote_any_sync((decays[0] != 1.0) | (decays[1] != 1.0)):
            warpgroup.wait_group(0)
            rows.shrink(decays)

    def _soften(self, rows: Rows, note: tuple[Int32, ...], turn: Int32, step: Int32, last: Int32) -> list[Float32]:
        shared, (first_key, has_bias) = self.shared, note
        shared.release(shared.q_pipeline, turn, step == last)
        rows.make_logits(shared.k_pipeline.stage(step), first_key, has_bias)
        shared.release(shared.k_pipeline, step)
        return rows.make_weights(first_key)

    def _round(self, rows: Rows, weights: cute.Tensor) -> None:
        """WGMMA's result is laid out as its register operand is."""
        words = cute.recast_tensor(weights, Int32)
        for i in range(cute.size(words)):
            words[i] = ptx.pack(self.spec.features.q, rows.scores[2 * i], rows.scores[2 * i + 1])

    def _issue_products(self, rows: Rows, turn: Int32, step: Int32) -> tuple[Int32, ...]:
        """Takes this warpgroup's turn. Returns the tile's note."""
        shared, mma = self.shared, self._mma(False)
        self._wait(shared.k_pipeline, step)
        note = shared.read_note(step)
        sQ = cute.local_tile(
            shared.q.tensor(shared.q_pipeline.stage(turn)), (MMA_ROWS, self.spec.width), (self.warp >> 2, 0)
        )
        tCrQ = mma.make_fragment_A(mma.get_slice(0).partition_A(sQ))
        tCrK = mma.make_fragment_B(mma.get_slice(0).partition_B(shared.k.tensor(shared.k_pipeline.stage(step))))
        self._take_turn()
        _multiply(mma, rows.scores, tCrQ, tCrK, overwrite=True)
        return note

    def _issue_sums(self, rows: Rows, weights: cute.Tensor, step: Int32) -> None:
        shared, mma = self.shared, self._mma(True)
        self._wait(shared.v_pipeline, step)
        sV = shared.v.tensor(shared.v_pipeline.stage(step), transposed=True)
        _multiply(mma, rows.sums, weights, mma.make_fragment_B(mma.get_slice(0).partition_B(sV)), overwrite=False)

    def _wait(self, pipeline: Pipeline, step: Int32) -> None:
        pipeline.wait_full(step)
        if self.spec.copies_rows:
            cute.arch.fence_proxy("async.shared", space="cta")  # The rows came by plain copies.

    def _take_turn(self) -> None:
        cute.arch.barrier(barrier_id=_TURN_BARRIER + (self.warp >> 2), number_of_threads=256)

    def _pass_turn(self) -> None:
        cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - (self.warp >> 2), number_of_threads=256)

    def _rows(self, item: Item) -> Rows:
        spec, warp_row = self.spec, self.warp * WARP_ROWS
        masking, first = Masking(spec.features, self.arguments.attention), item.first_row + warp_row
        spans = [masking.span(item.length, first + (cute.arch.lane_idx() >> 2) + below) for below in (0, 8)]
        scores, sums = (
            cute.make_rmem_tensor(self._mma(of_values).partition_shape_C((MMA_ROWS, columns)), Float32)
            for of_values, columns in ((False, spec.tile_keys), (True, spec.width))
        )
        peaks, totals = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        sums.fill(0.0)
        peaks.fill(softmax.NO_LOGIT)
        totals.fill(0.0)
        return Rows(spec, self.shared, self.arguments, self.dropout, item, warp_row, spans, scores, sums, peaks, totals)

    def _mma(self, of_values: bool) -> cute.TiledMma:
        kind, sources = dsl_type(self.spec.features.q), warpgroup.OperandSource
        return hopper_helpers.make_trivial_tiled_mma(
            kind,
            kind,
            OperandMajorMode.K,
            OperandMajorMode.MN if of_values else OperandMajorMode.K,
            Float32,
            (1, 1, 1),
            (MMA_ROWS, self.spec.width if of_values else self.spec.tile_keys),
            sources.RMEM if of_values else sources.SMEM,
        )


def _multiply(mma: cute.TiledMma, result: cute.Tensor, a: cute.Tensor, b: cute.Tensor, overwrite: bool) -> None:
    warpgroup.fence()
    for k in range(cute.size(a, mode=[2])):
        mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
        cute.gemm(mma, result, a[None, None, k], b[None, None, k], result)
    warpgroup.commit_group()
