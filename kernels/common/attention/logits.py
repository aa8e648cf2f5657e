"""What a decode kernel does to q before it multiplies by K, and to the products afterwards."""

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
    """FP8 widens to fp16 in one instruction, and to bf16 in several."""
    return torch.float16 if features.cache.itemsize == 1 else features.q


def as_fp16(q: list[list[Int32]], across_row: Callable[..., Float32]) -> tuple[list[list[Int32]], Float32]:
    """A bf16 row times the power of two that puts its largest value near 2^14, and the inverse of that power.

    Every value within 2^-30 of the largest is kept exactly. `across_row` reduces over the lanes of the row.
    """
    values = [[ptx.unpack(torch.bfloat16, word) for word in pairs] for pairs in q]
    sizes = [cute.math.absf(value) for pairs in values for pair in pairs for value in pair]
    exponent = cutlass.max(across_row(cute.arch.fmax, softmax.highest(sizes)).bitcast(Int32) >> 23, 15)
    power, inverse = ((268 - exponent) << 23).bitcast(Float32), ((exponent - 14) << 23).bitcast(Float32)
    return [[ptx.pack(torch.float16, low * power, high * power) for low, high in pairs] for pairs in values], inverse


def logits_of(masking: Masking, products: list[Float32], scale: Float32, biases: list[Float32]) -> list[Float32]:
    logits = [product * scale for product in products]
    if masking.features.softcap:
        cap = masking.arguments.softcap
        logits = [cap * device_math.tanh(logit * cute.arch.rcp_approx(cap)) for logit in logits]
    # A choice and not only a sum: the logit of a dropped key may be NaN.
    return [ptx.select(bias == softmax.NO_LOGIT, bias, x + bias) for x, bias in zip(logits, biases, strict=True)]
