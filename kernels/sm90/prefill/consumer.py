"""A consumer warpgroup's loop over the tiles of keys.

The exponentials take about half as long as the matmuls, and are hidden twice over. A warpgroup issues one tile's
`q @ K.T` together with the previous tile's `P @ V`, and computes the softmax while the latter runs. And the
warpgroups take turns at the tensor cores (pingpong), so that one's softmax overlaps the other's matmuls.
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
from cutlass_ops.kernels.sm90.prefill.rows import Rows
from cutlass_ops.kernels.sm90.prefill.storage import SharedStorage, WorkTile

_PINGPONG_BARRIER = 1  # and the next, for the second warpgroup


@dataclass(frozen=True)
class Consumer:
    spec: PrefillSpec
    shared: SharedStorage
    arguments: PrefillArguments
    dropout: Dropout | None
    warp: Int32  # among the consumers

    @cute.jit
    def run(self) -> None:
        if self.warp >> 2 == 1:
            self._pingpong_arrive()
        q_step, step = Int32(0), Int32(0)
        while self._tiles_of(q_step) >= 0:
            work = self.shared.read_work(q_step).of_warp(self.arguments, self.warp)
            rows = self._rows(work)
            if work.tiles > 0:
                self._attend(rows, q_step, step)
            else:
                self.shared.release(self.shared.q_pipeline, q_step)
            rows.write()
            q_step += 1
            step += work.tiles

    def _tiles_of(self, q_step: Int32) -> Int32:
        self.shared.q_pipeline.wait_full(q_step)
        return self.shared.read_work(q_step).tiles

    @cute.jit
    def _attend(self, rows: Rows, q_step: Int32, first: Int32) -> None:
        last = first + rows.work.tiles - 1
        weights = cute.make_rmem_tensor(
            self._mma(True).partition_shape_A((MMA_ROWS, self.spec.tile_keys)), dsl_type(self.spec.features.q)
        )
        self._first_tile(rows, weights, q_step, first, last)
        for step in cutlass.range(first + 1, last + 1, unroll=1):
            self._next_tile(rows, weights, q_step, step, last)
        self._pingpong_sync()
        self._issue_pv(rows, weights, last)
        self._pingpong_arrive()
        warpgroup.wait_group(0)
        self.shared.release(self.shared.v_pipeline, last)

    def _first_tile(self, rows: Rows, weights: cute.Tensor, q_step: Int32, step: Int32, last: Int32) -> None:
        info = self._issue_qk(rows, q_step, step)
        self._pingpong_arrive()
        warpgroup.wait_group(0)
        self._softmax(rows, info, q_step, step, last)
        self._convert_p(rows, weights)

    def _next_tile(self, rows: Rows, weights: cute.Tensor, q_step: Int32, step: Int32, last: Int32) -> None:
        info = self._issue_qk(rows, q_step, step)
        self._issue_pv(rows, weights, step - 1)
        self._pingpong_arrive()
        warpgroup.wait_group(1)
        row_scales = self._softmax(rows, info, q_step, step, last)
        if self.spec.rescale_threshold:
            self._rescale_if_needed(rows, row_scales)
        warpgroup.wait_group(0)
        self.shared.release(self.shared.v_pipeline, step - 1)
        self._convert_p(rows, weights)
        if not self.spec.rescale_threshold:
            rows.rescale_o(row_scales)

    @cute.jit
    def _rescale_if_needed(self, rows: Rows, row_scales: list[Float32]) -> None:
        """Rescales if any `row_max` rose. The branch also keeps ptxas from moving the wait above the exponentials."""
        if cute.arch.vote_any_sync((row_scales[0] != 1.0) | (row_scales[1] != 1.0)):
            warpgroup.wait_group(0)
            rows.rescale_o(row_scales)

    def _softmax(self, rows: Rows, info: tuple[Int32, ...], q_step: Int32, step: Int32, last: Int32) -> list[Float32]:
        shared, (first_key, has_bias) = self.shared, info
        shared.release(shared.q_pipeline, q_step, step == last)
        rows.apply_mask(shared.k_pipeline.stage(step), first_key, has_bias)
        shared.release(shared.k_pipeline, step)
        return rows.online_softmax(first_key)

    def _convert_p(self, rows: Rows, weights: cute.Tensor) -> None:
        """Rounds the weights into the A operand of `P @ V`, which has the layout of WGMMA's accumulator."""
        words = cute.recast_tensor(weights, Int32)
        for i in range(cute.size(words)):
            words[i] = ptx.pack(self.spec.features.q, rows.scores[2 * i], rows.scores[2 * i + 1])

    def _issue_qk(self, rows: Rows, q_step: Int32, step: Int32) -> tuple[Int32, ...]:
        """Waits for this warpgroup's turn and issues `q @ K.T`. Returns the tile's first key and its bias flag."""
        shared, mma = self.shared, self._mma(False)
        self._wait(shared.k_pipeline, step)
        info = shared.read_tile_info(step)
        sQ = cute.local_tile(
            shared.q.tensor(shared.q_pipeline.stage(q_step)), (MMA_ROWS, self.spec.width), (self.warp >> 2, 0)
        )
        tCrQ = mma.make_fragment_A(mma.get_slice(0).partition_A(sQ))
        tCrK = mma.make_fragment_B(mma.get_slice(0).partition_B(shared.k.tensor(shared.k_pipeline.stage(step))))
        self._pingpong_sync()
        _gemm(mma, rows.scores, tCrQ, tCrK, overwrite=True)
        return info

    def _issue_pv(self, rows: Rows, weights: cute.Tensor, step: Int32) -> None:
        shared, mma = self.shared, self._mma(True)
        self._wait(shared.v_pipeline, step)
        sV = shared.v.tensor(shared.v_pipeline.stage(step), transposed=True)
        _gemm(mma, rows.acc, weights, mma.make_fragment_B(mma.get_slice(0).partition_B(sV)), overwrite=False)

    def _wait(self, pipeline: Pipeline, step: Int32) -> None:
        pipeline.wait_full(step)
        if self.spec.copies_rows:
            cute.arch.fence_proxy("async.shared", space="cta")  # The rows came by plain copies.

    def _pingpong_sync(self) -> None:
        cute.arch.barrier(barrier_id=_PINGPONG_BARRIER + (self.warp >> 2), number_of_threads=256)

    def _pingpong_arrive(self) -> None:
        cute.arch.barrier_arrive(barrier_id=_PINGPONG_BARRIER + 1 - (self.warp >> 2), number_of_threads=256)

    def _rows(self, work: WorkTile) -> Rows:
        spec, warp_row = self.spec, self.warp * WARP_ROWS
        masking, first = Masking(spec.features, self.arguments.attention), work.first_row + warp_row
        spans = [masking.span(work.length, first + (cute.arch.lane_idx() >> 2) + below) for below in (0, 8)]
        scores, acc = (
            cute.make_rmem_tensor(self._mma(is_pv).partition_shape_C((MMA_ROWS, columns)), Float32)
            for is_pv, columns in ((False, spec.tile_keys), (True, spec.value_width))
        )
        row_max, row_sum = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        acc.fill(0.0)
        row_max.fill(softmax.NEG_INF)
        row_sum.fill(0.0)
        return Rows(
            spec, self.shared, self.arguments, self.dropout, work, warp_row, spans, scores, acc, row_max, row_sum
        )

    def _mma(self, is_pv: bool) -> cute.TiledMma:
        kind, sources = dsl_type(self.spec.features.q), warpgroup.OperandSource
        return hopper_helpers.make_trivial_tiled_mma(
            kind,
            kind,
            OperandMajorMode.K,
            OperandMajorMode.MN if is_pv else OperandMajorMode.K,
            Float32,
            (1, 1, 1),
            (MMA_ROWS, self.spec.value_width if is_pv else self.spec.tile_keys),
            sources.RMEM if is_pv else sources.SMEM,
        )


def _gemm(mma: cute.TiledMma, result: cute.Tensor, a: cute.Tensor, b: cute.Tensor, overwrite: bool) -> None:
    warpgroup.fence()
    for k in range(cute.size(a, mode=[2])):
        mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
        cute.gemm(mma, result, a[None, None, k], b[None, None, k], result)
    warpgroup.commit_group()
