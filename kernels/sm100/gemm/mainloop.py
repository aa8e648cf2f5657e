"""The loop over K: one warp issues tcgen05 MMAs from the stages into tensor memory, and never waits for one."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.cute.operands import OperandLayout
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES
from cutlass_ops.kernels.gemm.cute.trim import trim
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.sm100 import tensor_memory
from cutlass_ops.kernels.sm100.gemm.config import GemmSpec

LEADER = 0  # the rank that issues a pair's MMAs
_MMAS_PER_STAGE = STAGE_K_BYTES // 32


def make_mma(spec: GemmSpec) -> cute.TiledMma:
    config, order = spec.config, -1 if spec.config.swap else 1
    return blackwell_helpers.make_trivial_tiled_mma(
        *map(dsl_type, (spec.a, spec.b)[::order]),
        *(OperandMajorMode.K if k_major else OperandMajorMode.MN for k_major in spec.k_major[::order]),
        Float32,
        tensor_memory.cta_group(config.pair),
        (config.mma_rows * config.cluster_m, config.columns),
    )


def by_instruction(layout: OperandLayout, address: Int32, rows: int) -> cute.Tensor:
    """Returns a CTA's stages as (what one MMA reads, 1, the MMAs of a stage, stages)."""
    return cute.tiled_divide(layout.tensor(address, rows, layout.stages), (rows, layout.tile_k // _MMAS_PER_STAGE))


@dataclass(frozen=True)
class Mainloop:
    """In a pair the leader's MMAs read the stages of both CTAs, so the other's warp tells it when its own are ready."""

    spec: GemmSpec
    pipeline: Pipeline
    accumulator_pipeline: Pipeline
    row_operand: OperandLayout
    column_operand: OperandLayout
    row_address: Int32
    column_address: Int32
    tmem: Int32
    rank: Int32

    @cute.jit
    def run(self, tile: Tile, first: Int32, turn: Int32) -> None:
        if cutlass.const_expr(not self.spec.config.pair) or self.rank == LEADER:
            self._multiply(tile, first, turn)
        else:
            self._notify_leader(tile, first)

    @cute.jit
    def _multiply(self, tile: Tile, first: Int32, turn: Int32) -> None:
        pair = self.spec.config.pair
        self.accumulator_pipeline.wait_empty(turn, from_peer=pair)
        for i in cutlass.range(tile.k_steps, unroll=1):
            self._wait(tile, first, i)
            tensor_memory.fence_after_sync()
            self._stage(self.accumulator_pipeline.stage(turn), self.pipeline.stage(first + i), i > 0)
            tensor_memory.commit(self.pipeline.empty(first + i), pair)
        tensor_memory.commit(self.accumulator_pipeline.full(turn), pair)

    @cute.jit
    def _notify_leader(self, tile: Tile, first: Int32) -> None:
        for i in cutlass.range(tile.k_steps, unroll=1):
            self._wait(tile, first, i)
            with cute.arch.elect_one():
                ptx.arrive_at_peer(self.pipeline.full(first + i), LEADER)

    @cute.jit
    def _wait(self, tile: Tile, first: Int32, i: Int32) -> None:
        """Waits until the tensor cores may read this CTA's stage."""
        self.pipeline.wait_full(first + i, from_peer=self.spec.config.pair)
        if cutlass.const_expr(self.spec.gather is not None):
            self._fence_async_proxy()  # The rows came by plain copies.
        if cutlass.const_expr(self.spec.form == Form.RAGGED_K):
            begin, end = self._live_k_range(tile, i)
            if (begin > 0) | (end < self.spec.tile_k):
                self._trim(self.pipeline.stage(first + i), begin, end)

    def _live_k_range(self, tile: Tile, i: Int32) -> list[Int32]:
        size = self.spec.tile_k
        return [cutlass.max(cutlass.min(k - tile.k - i * size, size), 0) for k in tile.k_span or ()]

    def _trim(self, stage: Int32, begin: Int32, end: Int32) -> None:
        for layout, address in ((self.row_operand, self.row_address), (self.column_operand, self.column_address)):
            trim(layout, address + stage * layout.stage_bytes, begin, end, 32)
        self._fence_async_proxy()

    def _fence_async_proxy(self) -> None:
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()

    def _stage(self, slot: Int32, stage: Int32, accumulate: Boolean) -> None:
        """Issues the MMAs of one stage. Unless `accumulate` holds, the first overwrites the accumulator."""
        config, mma = self.spec.config, make_mma(self.spec)
        fragment = mma.make_fragment_C(mma.partition_shape_C((config.mma_rows * config.cluster_m, config.columns)))
        tCrB = mma.make_fragment_B(by_instruction(self.column_operand, self.column_address, self.column_operand.rows))
        for block in range(config.blocks):
            address = self.row_address + block * config.mma_rows * STAGE_K_BYTES
            tCrA = mma.make_fragment_A(by_instruction(self.row_operand, address, config.mma_rows))
            tCtC = cute.make_tensor(
                tensor_memory.pointer(self.tmem + config.first_column(slot, block)), fragment.layout
            )
            for k in range(_MMAS_PER_STAGE):
                mma.set(tcgen05.Field.ACCUMULATE, accumulate if k == 0 else True)
                cute.gemm(mma, tCtC, tCrA[None, None, k, stage], tCrB[None, None, k, stage], tCtC)
