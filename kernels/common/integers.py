"""Division of numbers that are not negative, without the cost of rounding towards minus infinity."""

from cutlass import Int32, Uint32


def divide(a: Int32, b: Int32 | int) -> tuple[Int32, Int32]:
    quotient = Int32(Uint32(a) // Uint32(b))
    return quotient, a - quotient * b


def ceil_div(a: Int32, b: Int32 | int) -> Int32:
    return Int32((Uint32(a) + Uint32(b) - 1) // Uint32(b))
