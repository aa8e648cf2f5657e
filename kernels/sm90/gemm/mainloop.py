"""The consumers' loop over K: WGMMA on the stages that the producer fills."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.ring import Ring
from cutlass_ops.kernels.sm90.gemm.config import STAGE_K_BYTES, WGMMA_ROWS, GemmSpec
from cutlass_ops.kernels.sm90.gemm.operands import OperandLayout


@dataclass(frozen=True)
class Mainloop:
    """One warpgroup's share of a tile: blocks of 64 rows, by all the columns."""

    spec: GemmSpec
    ring: Ring
    row_operand: OperandLayout
    column_operand: OperandLayout
    row_address: Int32
    column_address: Int32
    member: Int32  # which warpgroup of its team this is

    def first_row(self, block: int) -> Int32:
        # The warpgroups alternate, so that each holds the same rows of both sides of a swapped, gated tile.
        return (block * self.spec.config.team + self.member) * WGMMA_ROWS

    def zeros(self) -> list[cute.Tensor]:
        """The accumulators, one for each block."""
        accumulators = [self._fragment() for _ in range(self.spec.config.blocks)]
        for accumulator in accumulators:
            accumulator.fill(0.0)
        return accumulators

    @cute.jit
    def issue(self, accumulators: list[cute.Tensor], first: Int32, steps: Int32) -> None:
        """Multiplies `steps` stages. The last may still be in flight; `drain` must follow."""
        if cutlass.const_expr(self.spec.promote):
            for step in cutlass.range(first, first + steps, unroll=1):
                self.ring.wait_full(step)
                self._promoted_stage(accumulators, step)
        else:
            for step in cutlass.range(first, first + steps, unroll=1):
                self.ring.wait_full(step)
                self._stage(accumulators, step)
                warpgroup.wait_group(1)
                self._release(step - 1, step > first)

    def drain(self, first: Int32, steps: Int32) -> None:
        if not self.spec.promote:
            warpgroup.wait_group(0)
            self._release(first + steps - 1, steps > 0)

    def _stage(self, accumulators: list[cute.Tensor], step: Int32) -> None:
        warpgroup.fence()
        for block, accumulator in enumerate(accumulators):
            self._multiply(accumulator, block, step, overwrite=False)
        warpgroup.commit_group()

    def _promoted_stage(self, accumulators: list[cute.Tensor], step: Int32) -> None:
        """FP8 tensor cores keep about 14 bits of a running sum, so each stage's sum starts from zero.

        While this warpgroup adds, the other one has the tensor cores.
        """
        partial = self._fragment()
        for block, accumulator in enumerate(accumulators):
            warpgroup.fence()
            self._multiply(partial, block, step, overwrite=True)
            warpgroup.commit_group()
            warpgroup.wait_group(0)
            if block == len(accumulators) - 1:
                self._release(step, True)
            accumulator.store(accumulator.load() + partial.load())

    def _multiply(self, accumulator: cute.Tensor, block: int, step: Int32, overwrite: bool) -> None:
        mma, stage, stages = self._mma(), self.ring.stage(step), self.ring.stages
        thread_mma = mma.get_slice(0)
        sA = self.row_operand.tensor(self.row_address + self.first_row(block) * STAGE_K_BYTES, WGMMA_ROWS, stages)
        sB = self.column_operand.tensor(self.column_address, self.spec.config.columns, stages)
        tCrA = mma.make_fragment_A(thread_mma.partition_A(sA))
        tCrB = mma.make_fragment_B(thread_mma.partition_B(sB))
        for k in range(cute.size(tCrA, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
            cute.gemm(mma, accumulator, tCrA[None, None, k, stage], tCrB[None, None, k, stage], accumulator)

    @cute.jit
    def _release(self, step: Int32, wanted: cutlass.Boolean) -> None:
        """Under multicast every CTA of the cluster writes to this stage, so each is told."""
        lane = cute.arch.lane_idx()
        if (lane < self.spec.config.multicast) & wanted:
            cute.arch.mbarrier_arrive(self.ring.empty(step), self._peer(lane))

    def _peer(self, rank: Int32) -> Int32 | None:
        return rank if self.spec.config.multicast > 1 else None

    def _fragment(self) -> cute.Tensor:
        return cute.make_rmem_tensor(self._mma().partition_shape_C((WGMMA_ROWS, self.spec.config.columns)), Float32)

    def _mma(self) -> cute.TiledMma:
        operands = (self.row_operand, self.column_operand)
        return hopper_helpers.make_trivial_tiled_mma(
            *(dsl_type(operand.dtype) for operand in operands),
            *(OperandMajorMode.K if operand.k_major else OperandMajorMode.MN for operand in operands),
            Float32,
            (1, 1, 1),
            (WGMMA_ROWS, self.spec.config.columns),
        )
