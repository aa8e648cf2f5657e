"""Online softmax.

A row's state is its largest logit so far, `row_max`, and relative to that the sum of its weights, `row_sum`, and the
accumulator. `row_max` stays in natural units, since a mask of `finfo.min` would overflow in powers of two.
"""

import functools
import math
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32

from cutlass_ops.kernels.common import device_math, ptx

NEG_INF = -math.inf


def fmax_reduce(values: Sequence[Float32]) -> Float32:
    return functools.reduce(cute.arch.fmax, values)


def weights(logits: Sequence[Float32], row_max: Float32) -> list[Float32]:
    """Returns `exp(logit - row_max)`, which is 0 and not NaN in a row that has no key yet."""
    base = ptx.select(row_max == NEG_INF, Float32(0), row_max)
    return [device_math.exp(logit - base) for logit in logits]


def weights_log2(old_max: Float32, products: Sequence[Float32], scale: Float32, row_max: Float32) -> list[Float32]:
    """Returns `exp2(x - row_max)` for `old_max` and then for each of `products * scale`.

    It takes one instruction where `weights` takes three, and will do if nothing was added to the logits.
    """
    base = ptx.select(row_max == NEG_INF, Float32(0), row_max)
    exponents = [old_max - base, *(ptx.fma(product, scale, -base) for product in products)]
    return [cute.math.exp2(exponent, fastmath=True) for exponent in exponents]


def finalize(row_max: Float32, row_sum: Float32, sink: Float32 | None) -> tuple[Float32, Float32]:
    """Returns the factor that turns a finished row's accumulator into its output, and the row's log-sum-exp."""
    row_scale = Float32(1)
    if sink is not None:
        new_max = fmax_reduce([row_max, sink])
        row_scale, sink_weight = weights([row_max, sink], new_max)
        row_max, row_sum = new_max, row_sum * row_scale + sink_weight
    factor = ptx.select(row_sum == 0.0, Float32(0), row_scale * cute.arch.rcp_approx(row_sum))
    return factor, row_max + cute.math.log(row_sum, fastmath=True)
