"""Reads a lane's share of a stage of packed weights, and of its tables, from shared memory."""

from collections.abc import Callable, Iterator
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
        packed, element = format_of(self.spec), self.element
        is_narrow = packed.bits == 4
        pairs = self.nibbles(stage, first_row, element.from_nibbles) if is_narrow else self._bytes(stage, first_row)
        for group in range(packed.stage_groups):
            terms = list(map(element.terms, self.entries(stage, first_row, block, group)))
            for _ in range(_K_STEPS // packed.stage_groups):
                yield [element.weight(pair, terms[i % 2]) for i, pair in enumerate(next(pairs))]

    def entries(self, stage: Int32, first_row: Int32, block: int, group: int) -> list[Entries]:
        """Returns those of a lane's two columns."""
        side = block * self.spec.epilogue.sides // self.spec.config.blocks
        column = first_row - side * self.spec.out_tile_n + (cute.arch.lane_idx() >> 2)
        return [self._entries(stage, side, group, column + below) for below in (0, 8)]

    def nibbles(self, stage: Int32, first_row: Int32, unpack: Callable[[Int32], list[Any]]) -> Iterator[list[Any]]:
        """Yields 4-bit fragments. They are stored in WGMMA's order, so a word makes one."""
        own = self._address(stage) + first_row * (TILE_K // 2) + 16 * cute.arch.lane_idx()
        words = [word for chunk in (0, 512) for word in ptx.load_shared(Int32, 4, own + chunk)]
        if format_of(self.spec).block_n == WARP_ROWS:
            yield from map(unpack, words)
            return
        for both in zip(words[:4], words[4:], strict=True):  # Two blocks of 8 columns, whose words make two halves.
            upper, lower = map(unpack, both)
            yield from ([upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in (0, 2))

    def _bytes(self, stage: Int32, first_row: Int32) -> Iterator[list[Any]]:
        """Yields 8-bit fragments from plain rows that TMA swizzled. Two lanes read each word and keep a half each."""
        lane = cute.arch.lane_idx()
        own = self._address(stage) + (first_row + (lane >> 2)) * STAGE_K_BYTES + (lane & 2) * 2
        for k in range(_K_STEPS):
            line = own + (16 * k ^ (lane >> 2) * 16)
            words = [ptx.load_shared(Int32, 1, line + i % 2 * 8 * STAGE_K_BYTES + i // 2 * 8)[0] for i in range(4)]
            yield [self.element.from_bytes(word, lane & 1) for word in words]

    def _address(self, stage: Int32) -> Int32:
        return self.weights + stage * self.spec.config.tile_n * self.spec.config.footprint.operand_bytes[1]

    def _entries(self, stage: Int32, side: int, group: int, column: Int32) -> Entries:
        start, place = self.tables + stage * self.spec.config.scale_bytes, group * self.spec.out_tile_n + column
        return {
            name: ptx.load_shared_bits(
                size.itemsize, start + table_offset(self.spec, name, side) + place * size.itemsize
            )
            for name, size in format_of(self.spec).tables.items()
        }
