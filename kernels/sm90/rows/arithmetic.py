"""The steps of an RMS norm and a quantization, on the runs of a row that one thread holds.

The norm multiplies a whole row by one positive factor, so the sum of squares and the amax are found together.
"""

import functools
from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx, warp

Run = Sequence[Float32]

_SAFE_SCALES = (2.0**-80, 2.0**80)  # Between these, no step of `divide` overflows or loses a bit that counts.


def sum_of_squares(runs: Sequence[Run]) -> Float32:
    return sum((sum(x * x for x in run) for run in runs), Float32(0))


def weighted(runs: Sequence[Run], weights: Sequence[Run], adds_one: bool) -> list[list[Float32]]:
    pairs = (zip(run, weight, strict=True) for run, weight in zip(runs, weights, strict=True))
    return [[x * (w + 1.0 if adds_one else w) for x, w in pair] for pair in pairs]


def norm_factor(squares: Float32, k: Int32 | int, eps: Float32) -> Float32:
    return cute.math.rsqrt(squares / Float32(k) + eps)


def scale_of(amax: Float32, out: torch.dtype, zero_scale: Float32) -> Float32:
    scale = amax / float((torch.finfo if out.is_floating_point else torch.iinfo)(out).max)
    return ptx.select(scale == 0.0, zero_scale, scale)


def fmax_reduce(values: Sequence[Float32]) -> Float32:
    """A NaN wins."""
    return functools.reduce(functools.partial(cute.arch.fmax, nan=True), values)


def amax_of(values: Run) -> Float32:
    return fmax_reduce([cute.math.absf(value) for value in values])


def warp_amax(amax: Float32, lanes: int = 32) -> Float32:
    if lanes == 32:  # Floats with no sign are in the order of their bits, with NaN last.
        return warp.reduce_max(amax.bitcast(Int32)).bitcast(Float32)
    for bit in range(lanes.bit_length() - 1):
        amax = fmax_reduce([amax, warp.from_partner(amax, 1 << bit)])
    return amax


def divide(values: Run, scale: Float32) -> Run:
    """Returns correctly rounded quotients, from one reciprocal and a correction at a third of a division's cost."""

    def corrected() -> list[Float32]:
        reciprocal = 1.0 / scale
        rough = [value * reciprocal for value in values]
        return [ptx.fma(ptx.fma(q, scale, -value), -reciprocal, q) for q, value in zip(rough, values, strict=True)]

    is_safe = (scale > _SAFE_SCALES[0]) & (scale < _SAFE_SCALES[1])
    return cutlass.if_generate(
        is_safe, corrected, lambda: [value / scale for value in values], return_types=[Float32] * len(values)
    )
