"""Turns a stage of integer weights into the register operand of WGMMA, two values at a time.

No conversion instruction is used. An integer that is written into the mantissa of a float whose last bit is worth 1
gives that float plus the integer, and one exact subtraction removes both the float and the zero point.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES
from cutlass_ops.kernels.gemm.formats.packed import TILE_K
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.packed import format_of, table_offset

_BASES = {torch.bfloat16: (128, 0x4300), torch.float16: (1024, 0x6400)}  # such a float, and its bits
_BOTH_HALVES = 0x00010001
_K_STEPS = TILE_K // 16


class _Affine(NamedTuple):
    """For one column and group, `weight = (value - offset) * (scale + scale_rest) + shift`. None skips a term."""

    offset: Int32 | None
    scale: Int32 | Float32 | None
    scale_rest: Int32 | None
    shift: Int32 | Float32 | None


@dataclass(frozen=True)
class Widener:
    spec: GemmSpec
    weights: Int32
    tables: Int32

    def fragments(self, stage: Int32, first_row: Int32) -> Iterator[list[Int32]]:
        """Yields a lane's four registers for each 16 of K, of the warp's 16 columns of the weight from `first_row`."""
        packed = format_of(self.spec)
        address = self.weights + stage * self.spec.config.tile_n * self.spec.config.footprint.operand_bytes[1]
        values = self._nibbles(address, first_row) if packed.bits == 4 else self._bytes(address, first_row)
        row = first_row + (cute.arch.lane_idx() >> 2)
        for group in range(packed.stage_groups):
            terms = [self._affine(stage, group, row + below) for below in (0, 8)]
            for _ in range(_K_STEPS // packed.stage_groups):
                yield [self._weight(pair, terms[i % 2]) for i, pair in enumerate(next(values))]

    def _nibbles(self, address: Int32, first_row: Int32) -> Iterator[list[Int32]]:
        """Yields 4-bit fragments. They are stored in WGMMA's order, so a shift and a mask make a register."""
        own = address + first_row * (TILE_K // 2) + 16 * cute.arch.lane_idx()
        base = _BASES[self.spec.b][1] * _BOTH_HALVES
        for word in [word for chunk in (0, 512) for word in ptx.load_shared(Int32, 4, own + chunk)]:
            yield [ptx.mask_and_set(word >> 4 * i, 0xF * _BOTH_HALVES, base) for i in range(4)]

    def _bytes(self, address: Int32, first_row: Int32) -> Iterator[list[Int32]]:
        """Yields 8-bit fragments from plain rows that TMA swizzled. Two lanes read each word and keep a half each."""
        lane = cute.arch.lane_idx()
        own = address + (first_row + (lane >> 2)) * STAGE_K_BYTES + (lane & 2) * 2
        spread = 0x4140 + (lane & 1) * 0x0202
        for k in range(_K_STEPS):
            line = own + (16 * k ^ (lane >> 2) * 16)
            words = [ptx.load_shared(Int32, 1, line + i % 2 * 8 * STAGE_K_BYTES + i // 2 * 8)[0] for i in range(4)]
            yield [self._from_bytes(word, spread) for word in words]

    def _from_bytes(self, word: Int32, spread: Int32) -> Int32:
        signed, base = format_of(self.spec).signed, _BASES[self.spec.b][1]
        pair = ptx.permute_bytes(word, base >> 8, spread)
        if self.spec.b == torch.float16:
            return pair ^ 0x80 * _BOTH_HALVES if signed else pair
        # bf16 has room for seven bits. The eighth turns a second base from 128 into 256, and is subtracted.
        low = ptx.mask_and_set(pair, 0x7F * _BOTH_HALVES, base * _BOTH_HALVES)
        top = ptx.mask_and_set(pair, 0x80 * _BOTH_HALVES, base * _BOTH_HALVES, invert=not signed)
        return ptx.pairwise("sub", self.spec.b, low, top)

    def _value_of_zero(self) -> int:
        """Returns what `_nibbles` or `_bytes` make of the integer 0."""
        packed = format_of(self.spec)
        if (packed.bits, self.spec.b) == (8, torch.bfloat16):
            return 0 if packed.signed else -128
        return _BASES[self.spec.b][0] + packed.signed * 2 ** (packed.bits - 1)

    def _affine(self, stage: Int32, group: int, column: Int32) -> _Affine:
        packed, dtype = format_of(self.spec), self.spec.b
        bits = {name: self._entry(name, size.itemsize, stage, group, column) for name, size in packed.tables.items()}
        scale = ptx.from_bits(packed.scales, bits["scales"]) if packed.group else None
        whole, shift = Float32(0), None
        if packed.zeros is not None:
            whole = zero = Float32(ptx.from_bits(packed.zeros, bits["zeros"]))
            if packed.zeros.is_floating_point:  # Its nearest integer is subtracted exactly, so that nothing cancels.
                least = -packed.signed * 2 ** (packed.bits - 1)
                whole = cutlass.min(cutlass.max(cute.math.floor(zero + 0.5), least), least + 2**packed.bits)
                shift = whole - zero if scale is None else (whole - zero) * scale
        offset = self._splat(whole + self._value_of_zero()) if packed.zeros or self._value_of_zero() else None
        if scale is not None and packed.scales != dtype and dtype == torch.float16:
            return _Affine(offset, scale, None, shift)  # fp16 may not have the range for the scale.
        shift = None if shift is None else self._splat(shift)
        if scale is None:
            return _Affine(offset, None if shift is None else self._splat(Float32(1)), None, shift)
        if packed.scales == dtype:
            return _Affine(offset, ptx.permute_bytes(bits["scales"], 0, 0x1010), None, shift)
        rounded = self._splat(scale)
        return _Affine(offset, rounded, self._splat(scale - ptx.unpack(dtype, rounded)[0]), shift)

    def _weight(self, pair: Int32, terms: _Affine) -> Int32:
        dtype = self.spec.b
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

    def _entry(self, name: str, size: int, stage: Int32, group: int, column: Int32) -> Int32:
        table = self.tables + stage * self.spec.config.scale_bytes + table_offset(self.spec, name)
        return ptx.load_shared_bits(size, table + (group * self.spec.config.tile_n + column) * size)

    def _splat(self, value: Float32) -> Int32:
        return ptx.pack(self.spec.b, value, value)
