"""The consumers' loop over K: WGMMA on the stages that the producer fills."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.cute.operands import OperandLayout
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import MMA_ROWS, STAGE_K_BYTES, WARP_ROWS
from cutlass_ops.kernels.gemm.cute.trim import trim
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.sm90.gemm.block_scales import BlockScales
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.prologue import resident_rows
from cutlass_ops.kernels.sm90.gemm.warp_mma import WarpStage
from cutlass_ops.kernels.sm90.gemm.widen import Widener

# Named barriers, one for each consumer. Ping-pong consumers wait on the first for their turn at the tensor cores.
_TURN_BARRIER, _TRIM_BARRIER = 1, 3
_WIDENED_AT_ONCE = 4  # fragments of four registers; twice as many are alive


@dataclass(frozen=True)
class Mainloop:
    """One warpgroup's share of a tile: blocks of 64 rows, by all the columns."""

    spec: GemmSpec
    pipeline: Pipeline
    row_operand: OperandLayout
    column_operand: OperandLayout
    row_address: Int32
    column_address: Int32
    warp: Int32
    scales: BlockScales | None
    widener: Widener | None
    columns: int  # of a level tile, those in use
    first_step: Int32 | int  # of the tile

    @property
    def consumer(self) -> Int32:
        return self.warp >> 2

    @property
    def member(self) -> Int32:
        """This warpgroup's index among those on its tile."""
        return self.consumer if self.spec.config.tile_warpgroups > 1 else Int32(0)

    def first_row(self, block: int) -> Int32:
        # The warpgroups alternate, so that each holds the same rows of both sides of a swapped, gated tile.
        return (block * self.spec.config.tile_warpgroups + self.member) * MMA_ROWS

    def warp_row(self, block: int) -> Int32:
        return self.first_row(block) + (self.warp & 3) * WARP_ROWS

    def zeros(self) -> list[cute.Tensor]:
        """Returns the accumulators, one for each block."""
        accumulators = [self._fragment() for _ in range(self.spec.config.blocks)]
        for accumulator in accumulators:
            accumulator.fill(accumulator.element_type(0))
        return accumulators

    def begin(self) -> None:
        """Under ping-pong, the first turn is the first consumer's."""
        if self.spec.config.pingpong:
            self._pass_turn(self.consumer == 1)

    @cute.jit
    def run(self, accumulators: list[cute.Tensor], tile: Tile, first: Int32) -> None:
        """Adds a tile's stages, which begin at step `first`."""
        if cutlass.const_expr(self.spec.config.pingpong):
            cute.arch.barrier(barrier_id=_TURN_BARRIER + self.consumer, number_of_threads=256)
        if cutlass.const_expr(self.spec.skips_blocks):
            for count in cutlass.range_constexpr(len(accumulators) + 1):
                if self._blocks_in_use(tile) == count:
                    self._loop(accumulators[:count], tile, first)
        else:
            self._loop(accumulators, tile, first)

    def _loop(self, accumulators: list[cute.Tensor], tile: Tile, first: Int32) -> None:
        config = self.spec.config
        looks_ahead = self.scales and accumulators and config.tile_warpgroups == 2 and not config.swap
        (self._loop_ahead if looks_ahead else self._plain_loop)(accumulators, tile, first)

    @cute.jit
    def _loop_ahead(self, accumulators: list[cute.Tensor], tile: Tile, first: Int32) -> None:
        """Waits for the next stage, and reads this one's scales, while the tensor cores work.

        In the plain loop, ptxas puts the reading of the scales between two WGMMAs, which holds up the second.
        Without blockwise scales the plain loop is the faster.
        """
        if tile.k_steps > 0:
            partial, last = self._fragment(), first + tile.k_steps - 1
            self._wait(tile, first, first)
            self._start_partial(partial, 0, first)
            for step in cutlass.range(first, last, unroll=1):
                self._promote(accumulators, partial, step, (tile, first, step + 1))
                self._start_partial(partial, 0, step + 1)
            self._promote(accumulators, partial, last)

    @cute.jit
    def _plain_loop(self, accumulators: list[cute.Tensor], tile: Tile, first: Int32) -> None:
        overlaps = self._overlaps(accumulators)
        for step in cutlass.range(first, first + tile.k_steps, unroll=1):
            self._wait(tile, first, step)
            if cutlass.const_expr(self.spec.by_warp):
                self._stage_by_warp(accumulators, step)
            elif cutlass.const_expr(self.widener is not None):
                self._widened_stage(accumulators, step, step > first)
            elif cutlass.const_expr(overlaps):
                self._stage(accumulators, step)
                warpgroup.wait_group(1)
                self._release(step - 1, step > first)
            else:
                self._promoted_stage(accumulators, step)
        if cutlass.const_expr(self.spec.config.pingpong):
            self._pass_turn(Boolean(True))
        if cutlass.const_expr(overlaps):
            warpgroup.wait_group(0)
            self._release(first + tile.k_steps - 1, tile.k_steps > 0)
        self._apply_gain(accumulators)

    def _apply_gain(self, accumulators: list[cute.Tensor]) -> None:
        if self.widener is not None and (gain := self.widener.element.gain) != 1:
            for accumulator in accumulators:
                for i in range(cute.size(accumulator)):
                    accumulator[i] = ptx.multiply_in_order(accumulator[i], gain)

    @cute.jit
    def _wait(self, tile: Tile, first: Int32, step: Int32) -> None:
        self.pipeline.wait_full(step)
        if cutlass.const_expr(self.spec.gather is not None and not self.spec.by_warp):
            cute.arch.fence_proxy("async.shared", space="cta")  # The rows came by plain copies.
        if cutlass.const_expr(self.spec.form == Form.RAGGED_K):
            begin, end = self._kept(tile, step - first)
            if (begin > 0) | (end < self.spec.tile_k):
                self._trim(step, begin, end)

    def _kept(self, tile: Tile, step: Int32) -> list[Int32]:
        return [
            cutlass.max(cutlass.min(k - tile.k - step * self.spec.tile_k, self.spec.tile_k), 0)
            for k in tile.k_span or ()
        ]

    def _trim(self, step: Int32, begin: Int32, end: Int32) -> None:
        threads = 128 * self.spec.config.tile_warpgroups
        for layout, address in ((self.row_operand, self.row_address), (self.column_operand, self.column_address)):
            trim(layout, address + self.pipeline.stage(step) * layout.stage_bytes, begin, end, threads)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=_TRIM_BARRIER + self.consumer - self.member, number_of_threads=threads)

    def _overlaps(self, accumulators: list[cute.Tensor]) -> bool:
        """Returns whether a stage is still being multiplied when the next is issued."""
        return bool(accumulators) and not self.spec.promote and not self.spec.by_warp

    def _blocks_in_use(self, tile: Tile) -> Int32:
        used = (Int32(self.first_row(block) < tile.m_end - tile.m) for block in range(self.spec.config.blocks))
        return sum(used, Int32(0))

    @cute.jit
    def _pass_turn(self, wanted: Boolean) -> None:
        if wanted:
            cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - self.consumer, number_of_threads=256)

    def _stage(self, accumulators: list[cute.Tensor], step: Int32) -> None:
        warpgroup.fence()
        for block, accumulator in enumerate(accumulators):
            self._multiply(accumulator, block, step, overwrite=False)
        warpgroup.commit_group()

    def _promoted_stage(self, accumulators: list[cute.Tensor], step: Int32) -> None:
        """FP8 tensor cores keep about 14 bits of a running sum, so each stage's sum starts from zero.

        While this warpgroup adds, the other one has the tensor cores.
        """
        if not accumulators:
            self._release(step, Boolean(True))
            return
        partial = self._fragment()
        self._start_partial(partial, 0, step)
        self._promote(accumulators, partial, step)

    def _start_partial(self, partial: cute.Tensor, block: int, step: Int32) -> None:
        warpgroup.fence()
        self._multiply(partial, block, step, overwrite=True)
        warpgroup.commit_group()

    def _promote(
        self,
        accumulators: list[cute.Tensor],
        partial: cute.Tensor,
        step: Int32,
        awaited: tuple[Tile, Int32, Int32] | None = None,
    ) -> None:
        """Finishes a stage whose first block is under way. `awaited` is waited for during its last."""
        for block, accumulator in enumerate(accumulators):
            is_last = block == len(accumulators) - 1
            if block > 0:
                self._start_partial(partial, block, step)
            if is_last and awaited:
                self._wait(*awaited)
            factors = self.scales.factors(step, self.first_step, self.warp_row(block)) if self.scales else None
            warpgroup.wait_group(0)
            if is_last:
                self._release(step, Boolean(True))
            if factors is None:
                accumulator.store(accumulator.load() + partial.load())
            else:
                for i, factor in enumerate(factors):
                    accumulator[i] += partial[i] * factor

    def _widened_stage(self, accumulators: list[cute.Tensor], step: Int32, follows: Boolean) -> None:
        """The weights are WGMMA's register operand. One run of K is widened while the run before is multiplied."""
        assert self.widener is not None
        mma, stage = self._mma(self.columns), self.pipeline.stage(step)
        tCrB = self._column_fragments(mma, 0, self.columns)
        column_stage = step - self.first_step if self.spec.prologue else stage
        streams = [self.widener.fragments(stage, self.warp_row(block), block) for block in range(len(accumulators))]
        run = _WIDENED_AT_ONCE // len(accumulators)
        mma.set(warpgroup.Field.ACCUMULATE, True)
        for first in range(0, cute.size(tCrB, mode=[2]), run):
            widened = [[self._register_operand(mma, next(stream)) for stream in streams] for _ in range(run)]
            warpgroup.fence()
            for k, fragments in enumerate(widened, first):
                for accumulator, tCrA in zip(accumulators, fragments, strict=True):
                    cute.gemm(mma, accumulator, tCrA[None, None, 0], tCrB[None, None, k, column_stage], accumulator)
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            if first == 0:
                self._release(step - 1, follows)

    def _stage_by_warp(self, accumulators: list[cute.Tensor], step: Int32) -> None:
        assert self.widener is not None
        stage, first_rows = self.pipeline.stage(step), list(map(self.warp_row, range(len(accumulators))))
        rows_stage = step - self.first_step if self.spec.prologue else stage
        WarpStage(self.spec, self.widener, stage, first_rows, self.column_address, rows_stage).add_to(accumulators)
        cute.arch.sync_warp()
        self._release(step, Boolean(True))

    def _register_operand(self, mma: cute.TiledMma, words: list[Int32]) -> cute.Tensor:
        tCrA = cute.make_rmem_tensor(mma.partition_shape_A((MMA_ROWS, 16)), dsl_type(self.spec.b))
        for i, word in enumerate(words):
            cute.recast_tensor(tCrA, Int32)[i] = word
        return tCrA

    def _multiply(self, accumulator: cute.Tensor, block: int, step: Int32, overwrite: bool) -> None:
        config, stage = self.spec.config, self.pipeline.stage(step)
        row_part = block * self.row_operand.parts // config.blocks
        address = self.row_address + self.first_row(block) * STAGE_K_BYTES
        sA = self.row_operand.tensor(address, MMA_ROWS, config.stages, row_part)
        # One instruction takes all the columns, unless their two halves differ in layout.
        pieces = len(set(self.column_operand.majors))
        columns, column_stage = self.columns // pieces, step - self.first_step if self.spec.prologue else stage
        for part in range(pieces):
            mma = self._mma(columns, row_part, part)
            tCrA = mma.make_fragment_A(mma.get_slice(0).partition_A(sA))
            tCrB = self._column_fragments(mma, part, columns)
            layout = cute.make_layout(mma.partition_shape_C((MMA_ROWS, columns)))
            tCrC = cute.make_tensor(accumulator.iterator + part * columns // 2, layout)
            for k in range(cute.size(tCrA, mode=[2])):
                mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not overwrite)
                cute.gemm(mma, tCrC, tCrA[None, None, k, stage], tCrB[None, None, k, column_stage], tCrC)

    def _column_fragments(self, mma: cute.TiledMma, part: int, columns: int) -> cute.Tensor:
        address = self.column_address + part * columns * STAGE_K_BYTES
        if self.spec.prologue:
            sB = resident_rows(self.spec, address)
        else:
            sB = self.column_operand.tensor(address, columns, self.pipeline.stages, part)
        return mma.make_fragment_B(mma.get_slice(0).partition_B(sB))

    @cute.jit
    def _release(self, step: Int32, wanted: Boolean) -> None:
        """Under multicast every CTA of the cluster writes to this stage, so each is told."""
        lane = cute.arch.lane_idx()
        if (lane < self.spec.config.multicast) & wanted:
            cute.arch.mbarrier_arrive(self.pipeline.empty(step), self._peer(lane))

    def _peer(self, rank: Int32) -> Int32 | None:
        return rank if self.spec.config.multicast > 1 else None

    def _fragment(self) -> cute.Tensor:
        shape = self._mma(self.columns).partition_shape_C((MMA_ROWS, self.columns))
        return cute.make_rmem_tensor(shape, self._accumulator_type())

    def _accumulator_type(self) -> Any:
        return Float32 if self.spec.a.is_floating_point else Int32

    def _mma(self, columns: int, row_part: int = 0, column_part: int = 0) -> cute.TiledMma:
        spec, sources = self.spec, warpgroup.OperandSource
        majors = self.row_operand.majors[row_part], self.column_operand.majors[column_part]
        return hopper_helpers.make_trivial_tiled_mma(
            *map(dsl_type, (spec.b, spec.a) if spec.config.swap else (spec.a, spec.b)),
            *(OperandMajorMode.K if k_major else OperandMajorMode.MN for k_major in majors),
            self._accumulator_type(),
            (1, 1, 1),
            (MMA_ROWS, columns),
            sources.RMEM if spec.packed else sources.SMEM,
        )
