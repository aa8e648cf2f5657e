"""Widens e2m1, by moving its bits to where a 16-bit float has its sign and the end of its exponent.

That float is the value times 2^-126 in bf16, or 2^-14 in fp16, subnormals included. No product here is rounded, except
to fp16's range.
"""

import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.formats.encoding import E8M0
from cutlass_ops.kernels.gemm.formats.mxfp4 import MAX_EXPONENT
from cutlass_ops.kernels.sm90.gemm.widen.element import BOTH_HALVES, Element, Entries

_BF16, _FP16 = torch.bfloat16, torch.float16


def _in_both_halves(bits: int) -> Int32:
    return Int32(bits * BOTH_HALVES - (bits >> 15 << 32))


def _power_of_two(dtype: torch.dtype, exponent: int) -> Int32:
    return _in_both_halves(127 + exponent << 7 if dtype == _BF16 else 15 + exponent << 10)


class E2M1ToBf16(Element):
    """One multiplication mends the exponent and scales. bf16 lacks the range for it all, so the sums get the rest."""

    @property
    def gain(self) -> float:
        return 2.0**MAX_EXPONENT

    def from_nibbles(self, word: Int32) -> list[Int32]:
        # An integer product lays two copies of the nibble side by side: one gives the sign, the other the rest.
        return [
            (half & _in_both_halves(0xF << shift)) * (0x1040 >> shift) & _in_both_halves(0x81C0)
            for half in (word, word >> 8)
            for shift in (0, 4)
        ]

    def terms(self, entries: Entries) -> Int32:
        if self.packed.scales == E8M0:
            scale = entries["scales"] * (BOTH_HALVES << 7)
        else:  # Likewise from e4m3, which is not negative.
            scale = ptx.pairwise("mul", _BF16, entries["scales"] * (BOTH_HALVES << 4), _power_of_two(_BF16, 120))
        return ptx.pairwise("mul", _BF16, scale, _power_of_two(_BF16, 126 - MAX_EXPONENT))

    def weight(self, pair: Int32, terms: Int32) -> Int32:
        return ptx.pairwise("mul", _BF16, pair, terms)


class E2M1ToFp16(Element):
    def from_nibbles(self, word: Int32) -> list[Int32]:
        nibbles = [word >> 4 * i for i in range(4)]
        return [x << 12 & _in_both_halves(0x8000) | x << 9 & _in_both_halves(0x0E00) for x in nibbles]

    def terms(self, entries: Entries) -> Int32 | Float32:
        if self.packed.scales == E8M0:  # fp16 may not have the range for the scale.
            return (entries["scales"] << 23).bitcast(Float32) * 2.0**14
        return ptx.widen_fp8(self.packed.scales, entries["scales"] * 0x0101)[0]

    def weight(self, pair: Int32, terms: Int32 | Float32) -> Int32:
        if isinstance(terms, Float32):
            return super().weight(ptx.unpack(_FP16, pair), terms)
        return ptx.pairwise("mul", _FP16, ptx.pairwise("mul", _FP16, pair, _power_of_two(_FP16, 14)), terms)
