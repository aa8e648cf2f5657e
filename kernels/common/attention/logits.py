"""The scaling of q before a decode kernel's `q @ K.T`, and the scale, softcap and bias after it."""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import device_math, ptx
from cutlass_ops.kernels.common.attention import softmax
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.attention.masking import Masking


def mma_dtype(features: Features) -> torch.dtype:
    """Returns the MMA's dtype. An FP8 cache gets fp16, to which it widens in one instruction; bf16 takes several."""
    return torch.float16 if features.cache.itemsize == 1 else features.q


def scale_to_fp16(q: list[list[Int32]], across_row: Callable[..., Float32]) -> tuple[list[list[Int32]], Float32]:
    """Returns a bf16 row in fp16, scaled by a power of two to a maximum near 2^14, and the inverse of that scale.

    Every value within 2^-30 of the largest is kept exactly. `across_row` reduces over the lanes of the row.
    """
    values = [[ptx.unpack(torch.bfloat16, word) for word in pairs] for pairs in q]
    sizes = [cute.math.absf(value) for pairs in values for pair in pairs for value in pair]
    exponent = cutlass.max(across_row(cute.arch.fmax, softmax.fmax_reduce(sizes)).bitcast(Int32) >> 23, 15)
    power, inverse = ((268 - exponent) << 23).bitcast(Float32), ((exponent - 14) << 23).bitcast(Float32)
    return [[ptx.pack(torch.float16, low * power, high * power) for low, high in pairs] for pairs in values], inverse


def compute_logits(masking: Masking, products: list[Float32], scale: Float32, biases: list[Float32]) -> list[Float32]:
    logits = [product * scale for product in products]
    if masking.features.softcap:
        cap = masking.arguments.softcap
        logits = [cap * device_math.tanh(logit * cute.arch.rcp_approx(cap)) for logit in logits]
    # A select and not only an add: the logit of a dropped key may be NaN.
    return [ptx.select(bias == softmax.NEG_INF, bias, x + bias) for x, bias in zip(logits, biases, strict=True)]
