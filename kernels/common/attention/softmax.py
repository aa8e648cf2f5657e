"""A softmax taken piece by piece.

A piece of a row is its largest logit, `peak`, and sums relative to that: `total` of the weights, and a weighted
sum of values. Peaks stay in natural units, since a mask of `finfo.min` would overflow in powers of two.
"""

import functools
import math
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32

from cutlass_ops.kernels.common import device_math, ptx

NO_LOGIT = -math.inf


def highest(values: Sequence[Float32]) -> Float32:
    return functools.reduce(cute.arch.fmax, values)


def weights(logits: Sequence[Float32], peak: Float32) -> list[Float32]:
    """`exp(logit - peak)`; zeros, and not NaN, in a row that has no key yet."""
    base = ptx.select(peak == NO_LOGIT, Float32(0), peak)
    return [device_math.exp(logit - base) for logit in logits]


def binary_weights(earlier: Float32, products: Sequence[Float32], scale: Float32, peak: Float32) -> list[Float32]:
    """The same in powers of two, for an earlier peak and for logits that are `products * scale`.

    It takes one instruction where `weights` takes three, and will do if nothing was added to the logits.
    """
    base = ptx.select(peak == NO_LOGIT, Float32(0), peak)
    exponents = [earlier - base, *(ptx.fma(product, scale, -base) for product in products)]
    return [cute.math.exp2(exponent, fastmath=True) for exponent in exponents]


def close(peak: Float32, total: Float32, sink: Float32 | None) -> tuple[Float32, Float32]:
    """The factor that turns a whole row's weighted sum into its output, and the row's log-sum-exp."""
    kept = Float32(1)
    if sink is not None:
        top = highest([peak, sink])
        kept, sunk = weights([peak, sink], top)
        peak, total = top, total * kept + sunk
    factor = ptx.select(total == 0.0, Float32(0), kept * cute.arch.rcp_approx(total))
    return factor, peak + cute.math.log(total, fastmath=True)
