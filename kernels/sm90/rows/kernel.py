"""An RMS norm, a quantization, or both, with a CTA for each row.

The norm multiplies a whole row by one positive factor, so the sum of squares and the amax are found together.
"""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import ceil_div
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.rows import RUN, Scales
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.sm90.rows.config import MAX_THREADS, RowArguments, RowSpec
from cutlass_ops.kernels.sm90.rows.runs import load_run, store_run

_SHARED_BYTES = 8 * MAX_THREADS // 32
_SAFE_SCALES = (2.0**-80, 2.0**80)  # Between these, no step of `_divide` overflows or loses a bit that counts.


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
                amax = _fmax_reduce([amax, ptx.load(torch.float32, arguments.amaxes + 4 * i)])
            amax = _warp_amax(amax)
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
            squares = sum((sum(x * x for x in run) for run in runs), squares)
            runs = [[x * w for x, w in zip(*pair, strict=True)] for pair in zip(runs, weights, strict=True)]
        return runs, squares, _fmax_reduce([amax, *map(_amax_of, runs)])

    def _finalize(
        self, arguments: RowArguments, row: Int64, squares: Float32, amax: Float32, tensor_amax: Float32
    ) -> tuple[Float32 | None, Float32, Float32]:
        """Returns the norm's factor, the row's scale, and the tensor's amax."""
        spec, factor = self.spec, None
        if self.measures:
            squares, amax = _cta_reduce(squares, amax, Int32(arguments.threads) >> 5)
        if spec.weight is not None:
            factor = cute.math.rsqrt(squares / Float32(arguments.k) + arguments.eps)
            amax *= factor
        scale = self._scale(arguments, tensor_amax if spec.scales == Scales.TENSOR else amax)
        if spec.scales == Scales.ROW:
            ptx.store_global(arguments.scale + 4 * row, [scale], when=cute.arch.thread_idx()[0] == 0)
        return factor, scale, _fmax_reduce([tensor_amax, amax]) if spec.scales == Scales.MEASURE else tensor_amax

    def _write(
        self, arguments: RowArguments, row: Int64, first: Int32, runs: Any, factor: Float32 | None, scale: Float32
    ) -> None:
        spec, k, lanes = self.spec, Int32(arguments.k), BLOCK // RUN
        address = arguments.out + row * arguments.k * spec.out.itemsize
        for column, run in zip(self._columns(arguments, first), runs, strict=True):
            values = run if factor is None else [value * factor for value in run]
            if spec.scales == Scales.BLOCK:
                scale = self._scale(arguments, _warp_amax(_amax_of(values), lanes))
                place = row * ceil_div(k, BLOCK) + ceil_div(column, BLOCK)
                ptx.store_global(arguments.scale + 4 * place, [scale], when=(column < k) & (column & BLOCK - 1 == 0))
            values = values if spec.scales == Scales.NONE else _divide(values, scale)
            store_run(address, spec.out, column, k, spec.aligned, values)

    def _scale(self, arguments: RowArguments, amax: Float32) -> Float32:
        out = self.spec.out
        scale = amax / float((torch.finfo if out.is_floating_point else torch.iinfo)(out).max)
        return ptx.select(scale == 0.0, arguments.zero_scale, scale)


def _fmax_reduce(values: Sequence[Float32]) -> Float32:
    return functools.reduce(functools.partial(cute.arch.fmax, nan=True), values)


def _amax_of(values: Sequence[Float32]) -> Float32:
    return _fmax_reduce([cute.math.absf(value) for value in values])


def _warp_amax(amax: Float32, lanes: int = 32) -> Float32:
    if lanes == 32:  # Floats with no sign are in the order of their bits, with NaN last.
        return Int32(cute.arch.warp_redux_sync(amax.bitcast(Int32), "max")).bitcast(Float32)
    for bit in range(lanes.bit_length() - 1):
        amax = _fmax_reduce([amax, cute.arch.shuffle_sync_bfly(amax, 1 << bit)])
    return amax


def _warp_sum(value: Float32) -> Float32:
    for bit in range(5):
        value += cute.arch.shuffle_sync_bfly(value, 1 << bit)
    return value


def _cta_reduce(squares: Float32, amax: Float32, warps: Int32) -> tuple[Float32, Float32]:
    lane, shared = cute.arch.lane_idx(), ptx.shared_base()
    ptx.store_shared(shared + 8 * cute.arch.warp_idx(), [_warp_sum(squares), _warp_amax(amax)], when=lane == 0)
    cute.arch.sync_threads()
    partials = ptx.load_shared(Float32, 2, shared + 8 * cutlass.min(lane, warps - 1))
    return _warp_sum(ptx.select(lane < warps, partials[0], 0.0)), _warp_amax(partials[1])


def _divide(values: Sequence[Float32], scale: Float32) -> Sequence[Float32]:
    """Returns correctly rounded quotients, from one reciprocal and a correction at a third of a division's cost."""

    def corrected() -> list[Float32]:
        reciprocal = 1.0 / scale
        rough = [value * reciprocal for value in values]
        return [ptx.fma(ptx.fma(q, scale, -value), -reciprocal, q) for q, value in zip(rough, values, strict=True)]

    is_safe = (scale > _SAFE_SCALES[0]) & (scale < _SAFE_SCALES[1])
    return cutlass.if_generate(
        is_safe, corrected, lambda: [value / scale for value in values], return_types=[Float32] * len(values)
    )
