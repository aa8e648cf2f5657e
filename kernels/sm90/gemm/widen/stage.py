"""Reads a lane's share of a stage of packed weights, and of its tables, from shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES, WARP_ROWS
from cutlass_ops.kernels.gemm.formats.packed import TILE_K
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.packed import format_of, table_offset
from cutlass_ops.kernels.sm90.gemm.widen.e2m1 import E2M1ToBf16, E2M1ToFp16
from cutlass_ops.kernels.sm90.gemm.widen.e4m3 import E4M3
from cutlass_ops.kernels.sm90.gemm.widen.element import Element, Entries
from cutlass_ops.kernels.sm90.gemm.widen.integer import Integer, IntegerWithOffset
from cutlass_ops.kernels.sm90.gemm.widen.table import Table

_K_STEPS = TILE_K // 16


@dataclass(frozen=True)
class Widener:
    spec: GemmSpec
    weights: Int32
    tables: Int32

    @property
    def element(self) -> Element:
        packed, dtype = format_of(self.spec), self.spec.b
        e2m1 = E2M1ToBf16 if dtype == torch.bfloat16 else E2M1ToFp16
        kinds = {"int": Integer, "offset": IntegerWithOffset, "e2m1": e2m1, "e4m3": E4M3, "table": Table}
        return kinds[packed.element](packed, dtype)

    def fragments(self, stage: Int32, first_row: Int32, block: int) -> Iterator[list[Int32]]:
        """Yields a lane's four registers for each 16 of K, of the warp's 16 columns of the tile from `first_row`."""
        packed, element, config = format_of(self.spec), self.element, self.spec.config
        address = self.weights + stage * config.tile_n * config.footprint.operand_bytes[1]
        pairs = self._nibbles(address, first_row) if packed.bits == 4 else self._bytes(address, first_row)
        side = block * self.spec.epilogue.sides // config.blocks
        column = first_row - side * self.spec.out_tile_n + (cute.arch.lane_idx() >> 2)
        for group in range(packed.stage_groups):
            terms = [element.terms(self._entries(stage, side, group, column + below)) for below in (0, 8)]
            for _ in range(_K_STEPS // packed.stage_groups):
                yield [element.weight(pair, terms[i % 2]) for i, pair in enumerate(next(pairs))]

    def _nibbles(self, address: Int32, first_row: Int32) -> Iterator[list[Any]]:
        """Yields 4-bit fragments. They are stored in WGMMA's order, so a word makes one."""
        own = address + first_row * (TILE_K // 2) + 16 * cute.arch.lane_idx()
        words = [word for chunk in (0, 512) for word in ptx.load_shared(Int32, 4, own + chunk)]
        if format_of(self.spec).block_n == WARP_ROWS:
            yield from map(self.element.from_nibbles, words)
            return
        for both in zip(words[:4], words[4:], strict=True):  # Two blocks of 8 columns, whose words make two halves.
            upper, lower = map(self.element.from_nibbles, both)
            yield from ([upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in (0, 2))

    def _bytes(self, address: Int32, first_row: Int32) -> Iterator[list[Any]]:
        """Yields 8-bit fragments from plain rows that TMA swizzled. Two lanes read each word and keep a half each."""
        lane = cute.arch.lane_idx()
        own = address + (first_row + (lane >> 2)) * STAGE_K_BYTES + (lane & 2) * 2
        for k in range(_K_STEPS):
            line = own + (16 * k ^ (lane >> 2) * 16)
            words = [ptx.load_shared(Int32, 1, line + i % 2 * 8 * STAGE_K_BYTES + i // 2 * 8)[0] for i in range(4)]
            yield [self.element.from_bytes(word, lane & 1) for word in words]

    def _entries(self, stage: Int32, side: int, group: int, column: Int32) -> Entries:
        start, place = self.tables + stage * self.spec.config.scale_bytes, group * self.spec.out_tile_n + column
        return {
            name: ptx.load_shared_bits(
                size.itemsize, start + table_offset(self.spec, name, side) + place * size.itemsize
            )
            for name, size in format_of(self.spec).tables.items()
        }
