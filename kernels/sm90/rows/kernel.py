"""An RMS norm, a quantization, or both, with a CTA for each row."""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.integers import ceil_div
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.rows import RUN, Scales
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.sm90.rows import arithmetic
from cutlass_ops.kernels.sm90.rows.arithmetic import amax_of, fmax_reduce, warp_amax
from cutlass_ops.kernels.sm90.rows.config import MAX_THREADS, RowArguments, RowSpec
from cutlass_ops.kernels.sm90.rows.runs import load_run, store_run

_SHARED_BYTES = 8 * MAX_THREADS // 32


class RowKernel:
    def __init__(self, spec: RowSpec) -> None:
        self.spec = spec
        self.measures = spec.weight is not None or spec.scales in (Scales.ROW, Scales.MEASURE)

    @cute.jit
    def __call__(self, arguments: RowArguments, stream: CUstream) -> None:
        name_kernel(self.kernel, self.spec.name)
        self.kernel(arguments).launch(
            grid=(Int32(arguments.ctas), 1, 1),
            block=(Int32(arguments.threads), 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            smem=_SHARED_BYTES,
            preferred_smem_carveout=100,  # as in the matmuls that run beside it
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: RowArguments) -> None:
        spec, cta, thread = self.spec, cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        cute.arch.griddepcontrol_launch_dependents()
        self._prefetch_weight(arguments)
        cute.arch.griddepcontrol_wait()

        amax = Float32(0)
        if cutlass.const_expr(spec.scales == Scales.TENSOR):
            for i in cutlass.range(cute.arch.lane_idx(), Int32(arguments.ctas), 32, unroll=8):
                amax = fmax_reduce([amax, ptx.load(torch.float32, arguments.amaxes + 4 * i)])
            amax = warp_amax(amax)
            ptx.store_global(arguments.scale, [self._scale(arguments, amax)], when=(cta == 0) & (thread == 0))
        row = Int64(cta)
        while row < arguments.m:
            amax = self._row(arguments, row, amax)
            row += arguments.ctas
        if cutlass.const_expr(spec.scales == Scales.MEASURE):
            ptx.store_global(arguments.amaxes + 4 * cta, [amax], when=thread == 0)

    @cute.jit
    def _row(self, arguments: RowArguments, row: Int64, tensor_amax: Float32) -> Float32:
        """Returns the tensor's amax, as far as it is known."""
        spec, k, step = self.spec, Int32(arguments.k), Int32(arguments.threads) * (self.spec.runs * RUN)
        squares, amax = Float32(0), Float32(0)
        if cutlass.const_expr(spec.resident):
            held, squares, amax = self._read(arguments, row, Int32(0), squares, amax)
        elif cutlass.const_expr(self.measures):
            for first in cutlass.range(0, k, step, unroll=1):
                squares, amax = self._read(arguments, row, first, squares, amax)[1:]
        factor, scale, tensor_amax = self._finalize(arguments, row, squares, amax, tensor_amax)
        if cutlass.const_expr(spec.scales != Scales.MEASURE and spec.resident):
            self._write(arguments, row, Int32(0), held, factor, scale)
        elif cutlass.const_expr(spec.scales != Scales.MEASURE):
            for first in cutlass.range(0, k, step, unroll=1):
                self._write(arguments, row, first, self._read(arguments, row, first, squares, amax)[0], factor, scale)
        if cutlass.const_expr(self.measures):
            cute.arch.sync_threads()  # Everyone has read the warps' results.
        return tensor_amax

    def _prefetch_weight(self, arguments: RowArguments) -> None:
        if self.spec.weight is not None:
            for column in self._columns(arguments, Int32(0)):
                wanted = (column < Int32(arguments.k)) & (cute.arch.block_idx()[0] == 0)
                ptx.prefetch_l2(arguments.weight.at(self.spec.weight, 0, column, 0), when=wanted)

    def _columns(self, arguments: RowArguments, first: Int32) -> list[Int32]:
        thread = cute.arch.thread_idx()[0]
        return [first + (run * Int32(arguments.threads) + thread) * RUN for run in range(self.spec.runs)]

    def _read(
        self, arguments: RowArguments, row: Int64, first: Int32, squares: Float32, amax: Float32
    ) -> tuple[list[list[Float32]], Float32, Float32]:
        """Returns this thread's runs times the norm's weight, and `squares` and `amax` updated with them."""
        spec, k, columns = self.spec, Int32(arguments.k), self._columns(arguments, first)
        runs = [load_run(arguments.x, spec.x, row, column, k, spec.aligned) for column in columns]
        if spec.weight is not None:
            weights = [load_run(arguments.weight, spec.weight, Int64(0), column, k, spec.aligned) for column in columns]
            squares += arithmetic.sum_of_squares(runs)
            runs = arithmetic.weighted(runs, weights, spec.adds_one)
        return runs, squares, fmax_reduce([amax, *map(amax_of, runs)])

    def _finalize(
        self, arguments: RowArguments, row: Int64, squares: Float32, amax: Float32, tensor_amax: Float32
    ) -> tuple[Float32 | None, Float32, Float32]:
        """Returns the norm's factor, the row's scale, and the tensor's amax."""
        spec, factor = self.spec, None
        if self.measures:
            squares, amax = _cta_reduce(squares, amax, Int32(arguments.threads) >> 5)
        if spec.weight is not None:
            factor = arithmetic.norm_factor(squares, arguments.k, arguments.eps)
            amax *= factor
        scale = self._scale(arguments, tensor_amax if spec.scales == Scales.TENSOR else amax)
        if spec.scales == Scales.ROW:
            ptx.store_global(arguments.scale + 4 * row, [scale], when=cute.arch.thread_idx()[0] == 0)
        return factor, scale, fmax_reduce([tensor_amax, amax]) if spec.scales == Scales.MEASURE else tensor_amax

    def _write(
        self, arguments: RowArguments, row: Int64, first: Int32, runs: Any, factor: Float32 | None, scale: Float32
    ) -> None:
        spec, k, lanes = self.spec, Int32(arguments.k), BLOCK // RUN
        address = arguments.out + row * arguments.k * spec.out.itemsize
        for column, run in zip(self._columns(arguments, first), runs, strict=True):
            values = run if factor is None else [value * factor for value in run]
            if spec.residual is not None:
                addends = load_run(arguments.residual, spec.residual, row, column, k, spec.aligned)
                values = [value + addend for value, addend in zip(values, addends, strict=True)]
            if spec.scales == Scales.BLOCK:
                scale = self._scale(arguments, warp_amax(amax_of(values), lanes))
                place = row * ceil_div(k, BLOCK) + ceil_div(column, BLOCK)
                ptx.store_global(arguments.scale + 4 * place, [scale], when=(column < k) & (column & BLOCK - 1 == 0))
            values = values if spec.scales == Scales.NONE else arithmetic.divide(values, scale)
            store_run(address, spec.out, column, k, spec.aligned, values)

    def _scale(self, arguments: RowArguments, amax: Float32) -> Float32:
        return arithmetic.scale_of(amax, self.spec.out, arguments.zero_scale)


def _cta_reduce(squares: Float32, amax: Float32, warps: Int32) -> tuple[Float32, Float32]:
    lane, shared = cute.arch.lane_idx(), ptx.shared_base()
    ptx.store_shared(
        shared + 8 * cute.arch.warp_idx(), [warp.reduce_float_sum(squares), warp_amax(amax)], when=lane == 0
    )
    cute.arch.sync_threads()
    partials = ptx.load_shared(Float32, 2, shared + 8 * cutlass.min(lane, warps - 1))
    return warp.reduce_float_sum(ptx.select(lane < warps, partials[0], 0.0)), warp_amax(partials[1])
