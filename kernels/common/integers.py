"""Integer arithmetic inside a kernel."""

import cutlass
from cutlass import Int32, Int64, Uint32


def divide(a: Int32, b: Int32 | int) -> tuple[Int32, Int32]:
    """Returns `divmod` of numbers that are not negative, without the cost of rounding towards minus infinity."""
    quotient = Int32(Uint32(a) // Uint32(b))
    return quotient, a - quotient * b


def ceil_div(a: Int32, b: Int32 | int) -> Int32:
    return Int32((Uint32(a) + Uint32(b) - 1) // Uint32(b))


def bits_between(begin: Int32, end: Int32) -> Int32:
    """Returns a word with the bits from `begin` up to `end` set. Both may lie outside the word."""
    below_begin, below_end = (Int32((Int64(1) << cutlass.min(cutlass.max(i, 0), 32)) - 1) for i in (begin, end))
    return below_end & ~below_begin
