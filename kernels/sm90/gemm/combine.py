"""Adds up each token's experts, in a fixed order. Inside the matmul's last CTA, the sum measured 3 µs slower."""

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.rows import RUN
from cutlass_ops.kernels.gemm.arguments import View
from cutlass_ops.kernels.gemm.combine import CombineArguments, CombineVariant
from cutlass_ops.kernels.sm90.rows.runs import load_run, store_words, words_of

THREADS = 128


def _combine_run(variant: CombineVariant, given: CombineArguments, token: Int64, column: Int32) -> None:
    pairs = [token * variant.terms + term for term in range(variant.terms)]
    places = [ptx.load(torch.int64, given.places + 8 * pair) for pair in pairs]
    weights = [Float32(ptx.load(variant.weights, given.weights + variant.weights.itemsize * pair)) for pair in pairs]
    total, addends = [Float32(0)] * RUN, [Float32(0)] * RUN
    if variant.residual is not None:
        addends = load_run(View(given.residual, given.residual_stride), variant.residual, token, column, None)
    exist = [(place >= 0) & (place < given.pairs) for place in places]
    rows = [ptx.select(exists, place, 0) for exists, place in zip(exist, places, strict=True)]
    runs = [load_run(View(given.rows, given.n), variant.rows, row, column, None) for row in rows]
    for run, weight, exists in zip(runs, weights, exist, strict=True):
        total = [ptx.select(exists, so_far + weight * x, so_far) for so_far, x in zip(total, run, strict=True)]
    words = words_of(variant.out, [x + addend for x, addend in zip(total, addends, strict=True)])
    store_words(given.out + (token * given.n + column) * variant.out.itemsize, words, None)


class CombineKernel:
    def __init__(self, variant: CombineVariant) -> None:
        self.variant = variant

    @cute.jit
    def __call__(self, given: CombineArguments, stream: CUstream) -> None:
        name_kernel(self.kernel, "sm90_combine_experts")
        ctas = Int32(given.tokens) * ceil_div(Int32(given.n), THREADS * RUN)
        self.kernel(given).launch(grid=(ctas, 1, 1), block=(THREADS, 1, 1), use_pdl=True, stream=stream)

    @cute.kernel
    def kernel(self, given: CombineArguments) -> None:
        token, part = divide(cute.arch.block_idx()[0], ceil_div(Int32(given.n), THREADS * RUN))
        column = (part * THREADS + cute.arch.thread_idx()[0]) * RUN
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        if column < given.n:
            _combine_run(self.variant, given, Int64(token), column)
