"""Elementwise fp32 functions inside a kernel: the namespace that the epilogue's terms take."""

import math

import cutlass.cute as cute
from cutlass import Float32, Int64

LOG2_E = math.log2(math.e)

to_float32, to_int64 = Float32, Int64


def reciprocal(x: Float32) -> Float32:
    return Float32(1) / x


def relu(x: Float32) -> Float32:
    return cute.arch.fmax(x, Float32(0), nan=True)


def clamp(x: Float32, low: float | None, high: float) -> Float32:
    return cute.arch.fmin(x if low is None else cute.arch.fmax(x, Float32(low), nan=True), Float32(high), nan=True)


def erf(x: Float32) -> Float32:
    return cute.math.erf(x)


def exp(x: Float32) -> Float32:
    return cute.math.exp2(x * LOG2_E, fastmath=True)


def sigmoid(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + exp(-x))


def tanh(x: Float32) -> Float32:
    """Returns tanh to 2e-7 absolute. The hardware's has 11 bits, an error that a softcap of 50 would magnify."""
    return 1.0 - 2.0 * sigmoid(-2.0 * x)
