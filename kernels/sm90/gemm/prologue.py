"""The norm and the quantization of a few rows, by the consumer warps, before their first tile.

The rows stay in shared memory, unswizzled: 16 bytes of each row in turn, and then the next 16 of each. WGMMA reads
eight rows, 16 bytes apart, so its spare rows overlap what follows. They give columns that are never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.nvgpu import warpgroup

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.rows import RUN, RowVariant, Scales
from cutlass_ops.kernels.gemm.arguments import GemmArguments, RowViews
from cutlass_ops.kernels.gemm.cute.scheduler import Tiling
from cutlass_ops.kernels.gemm.cute.spec import RESIDENT_SCALE_BYTES, STAGE_K_BYTES
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.gemm.prologue.rows import THREADS, RowPrologue
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.rows import arithmetic
from cutlass_ops.kernels.sm90.rows.arithmetic import Run
from cutlass_ops.kernels.sm90.rows.runs import load_run, store_words, words_of

_BARRIER = 5
_WARPS = THREADS // 32


def resident_rows(spec: GemmSpec, address: Int32) -> cute.Tensor:
    """Returns the rows as WGMMA's column operand: (8, the K of a step, steps)."""
    assert spec.prologue is not None
    piece, rows = 16 // spec.a.itemsize, spec.prologue.rows
    shape, stride = (
        (8, (piece, spec.tile_k // piece), spec.config.resident_steps),
        (piece, (1, piece * rows), spec.tile_k * rows),
    )
    no_swizzle = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_INTER, dsl_type(spec.a)).inner
    pointer = cute.recast_ptr(ptx.shared_pointer(dsl_type(spec.a), address, 1024), no_swizzle)
    return cute.make_tensor(pointer, cute.make_layout(shape, stride=stride))


@dataclass(frozen=True)
class Prologue:
    spec: GemmSpec
    form: RowPrologue
    arguments: GemmArguments
    tiling: Tiling
    shared: Int32
    is_first_cluster: Boolean  # It also writes each step's results to global memory.

    def prefetch(self) -> None:
        """Brings the norms' weights to the L2, ahead of the wait for the kernel before."""
        for step, views in zip(self.form.steps, self.arguments.prologue, strict=True):
            if step.weight is None:
                continue
            for column in self._columns():
                wanted = self.is_first_cluster & (column < self.form.k)
                ptx.prefetch_l2(views.weight.at(step.weight, 0, column, 0), when=wanted)

    @cute.jit
    def run(self) -> None:
        for row in cutlass.range(Int32(self.arguments.m), unroll=1):
            self._row(row)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=THREADS)

    def _row(self, row: Int32) -> None:
        steps = list(zip(self.form.steps, self.arguments.prologue, strict=True))
        # Every load is issued before the first is waited for.
        runs: Sequence[Run] = self._load(steps[0][1].x, steps[0][0].x, row)
        weights = [self._load(views.weight, step.weight, 0) for step, views in steps]
        residuals = [self._load(views.residual, step.residual, row) for step, views in steps]
        for index, (step, views) in enumerate(steps):
            runs, amax = self._normalize(step, views, runs, weights[index], turn=row * len(steps) + index)
            for run, addend in zip(runs, residuals[index], strict=False):
                run[:] = [x + y for x, y in zip(run, addend, strict=True)]
            if index == len(steps) - 1:
                self._keep(step, views, row, runs, amax)
            else:
                runs = self._pass_on(step, views, row, runs)

    def _load(self, view: Any, dtype: Any, row: Int32 | int) -> list[list[Float32]]:
        if dtype is None:
            return []
        whole = self.form.k // (THREADS * RUN)
        ends = [None if run < whole else Int32(self.form.k) for run in range(self.form.runs)]
        return [load_run(view, dtype, Int64(row), *place) for place in zip(self._columns(), ends, strict=True)]

    def _normalize(
        self, step: RowVariant, views: RowViews, runs: Sequence[Run], weights: Sequence[Run], turn: Int32
    ) -> tuple[list[list[Float32]], Float32]:
        """Returns the runs after the norm, if there is one, and the row's amax, if a scale needs it."""
        squares, amax, values = Float32(0), Float32(0), [list(run) for run in runs]
        if step.weight is not None:
            squares = warp.reduce_float_sum(arithmetic.sum_of_squares(runs))
            values = arithmetic.weighted(runs, weights, step.adds_one)
        if step.scales == Scales.ROW:
            amax = arithmetic.warp_amax(arithmetic.fmax_reduce([*map(arithmetic.amax_of, values)]))
        if step.weight is not None or step.scales == Scales.ROW:
            squares, amax = self._across_warps(squares, amax, turn)
        if step.weight is None:
            return values, amax
        factor = arithmetic.norm_factor(squares, self.form.k, views.eps)
        return [[x * factor for x in run] for run in values], amax * factor

    def _across_warps(self, squares: Float32, amax: Float32, turn: Int32) -> tuple[Float32, Float32]:
        """Two buffers take turns, since a slow warp may still be reading the last."""
        buffer = self.shared + self.spec.config.shared.reduction + (turn & 1) * (8 * _WARPS)
        ptx.store_shared(buffer + 8 * cute.arch.warp_idx(), [squares, amax], when=cute.arch.lane_idx() == 0)
        cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=THREADS)
        pairs = [x for byte in range(0, 8 * _WARPS, 16) for x in ptx.load_shared(Float32, 4, buffer + byte)]
        return sum(pairs[2::2], pairs[0]), arithmetic.fmax_reduce(pairs[1::2])

    def _pass_on(self, step: RowVariant, views: RowViews, row: Int32, runs: Sequence[Run]) -> list[Run]:
        """Stores a step's result, and returns it as it was stored."""
        rounded: list[Run] = []
        for column, run in zip(self._columns(), runs, strict=True):
            words, exists = words_of(step.out, run), column < self.form.k
            self._store(step, views, row, column, words, when=exists & (self.tiling.rank == 0))
            # With eps = 0, a row of zeros makes NaN of what lies past its end too.
            rounded.append([x for word in words for x in ptx.unpack(step.out, ptx.select(exists, word, 0))])
        return rounded

    def _keep(self, step: RowVariant, views: RowViews, row: Int32, runs: Sequence[Run], amax: Float32) -> None:
        """Puts this CTA's share of K in shared memory."""
        scales: Sequence[Float32 | None] = [None] * len(runs)
        if step.scales == Scales.ROW:
            scale, is_leader = arithmetic.scale_of(amax, step.out, views.zero_scale), cute.arch.thread_idx()[0] == 0
            ptx.store_shared(self.shared + self.spec.config.shared.resident_scales + 4 * row, [scale], when=is_leader)
            ptx.store_global(views.scale + 4 * row, [scale], when=is_leader & (cute.arch.block_idx()[0] == 0))
            quotients = arithmetic.divide([x for run in runs for x in run], scale)
            runs = [quotients[first : first + RUN] for first in range(0, len(quotients), RUN)]
        elif step.scales == Scales.BLOCK:
            amaxes = [arithmetic.warp_amax(arithmetic.amax_of(run), BLOCK // RUN) for run in runs]
            scales = [arithmetic.scale_of(each, step.out, views.zero_scale) for each in amaxes]
            runs = list(map(arithmetic.divide, runs, scales))
        for column, run, block_scale in zip(self._columns(), runs, scales, strict=True):
            self._keep_run(views, row, column, run, block_scale)

    def _keep_run(self, views: RowViews, row: Int32, column: Int32, run: Run, block_scale: Float32 | None) -> None:
        step, plan, exists = self.form.steps[-1], self.spec.config.shared, column < self.form.k
        first, steps = self.tiling.k_range(Int32(self.form.k))
        is_own = (column >= first) & (column < first + steps * self.spec.tile_k)
        words, byte = words_of(step.out, run), (column - first) * self.spec.a.itemsize
        if self.form.k % self.spec.tile_k:
            words = [ptx.select(exists, word, 0) for word in words]
        place = self.shared + plan.a + (byte & -16) * self.form.rows + 16 * row + (byte & 15)
        ptx.store_shared(place, words, when=is_own)
        self._store(step, views, row, column, words, when=exists & is_own)
        if block_scale is not None:
            opens, index = is_own & (column & BLOCK - 1 == 0), row * -(-self.form.k // BLOCK) + (column >> 7)
            slot = self.shared + plan.resident_scales + (byte >> 7) * RESIDENT_SCALE_BYTES
            assert BLOCK == STAGE_K_BYTES == 1 << 7
            ptx.store_shared(slot + 4 * row, [block_scale], when=opens)
            ptx.store_global(views.scale + 4 * index, [block_scale], when=opens & self.is_first_cluster)

    def _store(self, step: RowVariant, views: RowViews, row: Int32, column: Int32, words: Any, when: Boolean) -> None:
        address = views.out + Int64(row * self.form.k + column) * step.out.itemsize
        store_words(address, words, when & self.is_first_cluster)

    def _columns(self) -> list[Int32]:
        return [(run * THREADS + cute.arch.thread_idx()[0]) * RUN for run in range(self.form.runs)]
