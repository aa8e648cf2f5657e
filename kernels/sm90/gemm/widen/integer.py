"""Widens integers with no conversion instruction.

An integer that is written into the mantissa of a float whose last bit is worth 1 gives that float plus the integer, and
one exact subtraction removes both the float and the zero point.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.sm90.gemm.widen.element import BOTH_HALVES, Element, Entries

_BASES = {torch.bfloat16: (128, 0x4300), torch.float16: (1024, 0x6400)}  # such a float, and its bits
_SMALL_BASE = 16


class _Affine(NamedTuple):
    """For one column and group, `weight = (value - offset) * (scale + scale_rest) + shift`. None skips a term."""

    offset: Int32 | None
    scale: Int32 | Float32 | None
    scale_rest: Int32 | None
    shift: Int32 | Float32 | None


class OnSums(NamedTuple):
    """For one column and group, `weight = (biased - zero) * scale + shift`, in fp32."""

    zero: Float32
    scale: Float32
    shift: Float32 | None = None


class Integer(Element):
    def biased(self, word: Int32) -> list[Int32]:
        """As `from_nibbles`, with each value at the top of the mantissa of `_SMALL_BASE`, so that little cancels."""
        place, base = (3, 0x4180) if self.dtype == torch.bfloat16 else (6, 0x4C00)
        moved = [word << place - 4 * i if place > 4 * i else word >> 4 * i - place for i in range(4)]
        return [ptx.mask_and_set(x, (0xF << place) * BOTH_HALVES, base * BOTH_HALVES) for x in moved]

    def on_sums(self, entries: Entries) -> OnSums:
        packed, zero = self.packed, Float32(_SMALL_BASE + 8 * self.packed.signed)
        scale = ptx.from_bits(packed.scales, entries["scales"]) if packed.group else Float32(1)
        if packed.zeros is not None:
            zero += Float32(ptx.from_bits(packed.zeros, entries["zeros"]))
        return OnSums(zero, scale)

    def from_nibbles(self, word: Int32) -> list[Int32]:
        base = _BASES[self.dtype][1] * BOTH_HALVES
        return [ptx.mask_and_set(word >> 4 * i, 0xF * BOTH_HALVES, base) for i in range(4)]

    def from_bytes(self, word: Int32, is_upper: Int32) -> Int32:
        signed, base = self.packed.signed, _BASES[self.dtype][1]
        pair = ptx.permute_bytes(word, base >> 8, 0x4140 + is_upper * 0x0202)
        if self.dtype == torch.float16:
            return pair ^ 0x80 * BOTH_HALVES if signed else pair
        # bf16 has room for seven bits. The eighth turns a second base from 128 into 256, and is subtracted.
        low = ptx.mask_and_set(pair, 0x7F * BOTH_HALVES, base * BOTH_HALVES)
        top = ptx.mask_and_set(pair, 0x80 * BOTH_HALVES, base * BOTH_HALVES, invert=not signed)
        return ptx.pairwise("sub", self.dtype, low, top)

    def terms(self, entries: Entries) -> _Affine:
        packed, dtype, scale = self.packed, self.dtype, None
        if packed.group:
            scale = ptx.from_bits(packed.scales, entries["scales"])
        whole, shift = Float32(0), None
        if packed.zeros is not None:
            whole = zero = Float32(ptx.from_bits(packed.zeros, entries["zeros"]))
            if packed.zeros.is_floating_point:  # Its nearest integer is subtracted exactly, so that nothing cancels.
                least = -packed.signed * 2 ** (packed.bits - 1)
                whole = cutlass.min(cutlass.max(cute.math.floor(zero + 0.5), least), least + 2**packed.bits)
                shift = whole - zero if scale is None else (whole - zero) * scale
        offset = self.splat(whole + self._value_of_zero()) if packed.zeros or self._value_of_zero() else None
        if scale is not None and packed.scales != dtype and dtype == torch.float16:
            return _Affine(offset, scale, None, shift)  # fp16 may not have the range for the scale.
        shift = None if shift is None else self.splat(shift)
        if scale is None:
            return _Affine(offset, None if shift is None else self.splat(Float32(1)), None, shift)
        if packed.scales == dtype:
            return _Affine(offset, ptx.permute_bytes(entries["scales"], 0, 0x1010), None, shift)
        rounded = self.splat(scale)
        return _Affine(offset, rounded, self.splat(scale - ptx.unpack(dtype, rounded)[0]), shift)

    def weight(self, pair: Int32, terms: _Affine) -> Int32:
        dtype = self.dtype
        if terms.offset is not None:
            pair = ptx.pairwise("sub", dtype, pair, terms.offset)
        if isinstance(terms.scale, Float32):
            wide = [value * terms.scale for value in ptx.unpack(dtype, pair)]
            return ptx.pack(dtype, *(value if terms.shift is None else value + terms.shift for value in wide))
        result = terms.shift
        for factor in (terms.scale_rest, terms.scale):
            if factor is not None:
                operands = ("mul", dtype, pair, factor) if result is None else ("fma", dtype, pair, factor, result)
                result = ptx.pairwise(*operands)
        return pair if result is None else result

    def _value_of_zero(self) -> int:
        """Returns the value of a pair that was made of the integer 0."""
        packed = self.packed
        if (packed.bits, self.dtype) == (8, torch.bfloat16):
            return 0 if packed.signed else -128
        return _BASES[self.dtype][0] + packed.signed * 2 ** (packed.bits - 1)


class IntegerWithOffset(Integer):
    """`(q - 8) * scale + offset`, where a word of the scales has the two in bf16."""

    def on_sums(self, entries: Entries) -> OnSums:
        return OnSums(Float32(_SMALL_BASE + 8), *ptx.unpack(torch.bfloat16, entries["scales"]))

    def terms(self, entries: Entries) -> _Affine:
        middle, word = self.splat(Float32(self._value_of_zero() + 8)), entries["scales"]
        if self.dtype == torch.float16:
            scale, offset = ptx.unpack(torch.bfloat16, word)
            return _Affine(middle, scale, None, offset)
        return _Affine(middle, ptx.permute_bytes(word, 0, 0x1010), None, ptx.permute_bytes(word, 0, 0x3232))
