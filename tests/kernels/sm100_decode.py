"""The Blackwell decode kernel with plain loops for its two products, so that all the rest of it runs on Hopper."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from cutlass_ops.kernels.common.attention.arguments import AttentionArguments
from cutlass_ops.kernels.common.attention.logits import mma_dtype
from cutlass_ops.kernels.sm100.decode.config import LANES, DecodeSpec
from cutlass_ops.kernels.sm100.decode.kernel import Decode
from cutlass_ops.kernels.sm100.decode.mma import TensorCores
from cutlass_ops.kernels.sm100.decode.shared import consumer_thread, sync_consumers


@dataclass(frozen=True)
class Loops(TensorCores):
    """They read the operands through the layouts from which the tensor cores' descriptors are made."""

    def allocate(self):
        cute.arch.sync_threads()

    def free(self):
        cute.arch.sync_threads()

    def multiply(self, a, b, transposed, step):
        dtype, depth = mma_dtype(self.spec.features), LANES if transposed else self.spec.depth
        a, b = a.tensor(dtype, transposed), b.tensor(dtype)
        sync_consumers()
        blocks = [_dots(a, b, first + consumer_thread(), depth) for first in range(0, cute.size(a, [0]), LANES)]
        sync_consumers()
        return [[sums[row] for row in range(self.spec.rows)] for sums in blocks]


@cute.jit
def _dots(a, b, lane, depth: cutlass.Constexpr):
    sums = cute.make_rmem_tensor(cute.size(b, [0]), Float32)
    sums.fill(0.0)
    for k in cutlass.range(depth, unroll=1):
        for row in cutlass.range_constexpr(cute.size(b, [0])):
            sums[row] += Float32(a[lane, k]) * Float32(b[row, k])
    return sums


class LoopsSpec(DecodeSpec):
    def program(self):
        return Decode(self, Loops), AttentionArguments()


def on_hopper(spec):
    return LoopsSpec(spec.features, spec.rows, spec.stages, spec.copy_bytes, "sm_90a")
