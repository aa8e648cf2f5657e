"""Multiplies a stage of packed weights by a few rows, with the warp-level MMA.

The time is that of widening, at two cycles an instruction. This MMA waits for no other warp, and its sums can be read
after each group. A warp's fragments of the weights and of the accumulator are those of WGMMA.
"""

from dataclasses import dataclass

import cutlass.cute as cute
import torch
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.packed import format_of
from cutlass_ops.kernels.sm90.gemm.widen import Widener
from cutlass_ops.kernels.sm90.gemm.widen.integer import Integer

_ONES = {torch.bfloat16: 0x3F803F80, torch.float16: 0x3C003C00}

_Sums = list[tuple[Float32, ...]]  # four for each eight rows of `a`


@dataclass(frozen=True)
class WarpStage:
    spec: GemmSpec
    widener: Widener
    stage: Int32
    first_rows: list[Int32]  # of this warp, in each block
    rows: Int32  # the address of the stages of `a`
    rows_stage: Int32

    def add_to(self, accumulators: list[cute.Tensor]) -> None:
        element, rows = self.widener.element, self._row_fragments()
        if isinstance(element, Integer) and element.packed.bits == 4:
            self._scale_sums(element, accumulators, rows)
            return
        streams = [self.widener.fragments(self.stage, first, block) for block, first in enumerate(self.first_rows)]
        sums = [self._zeros() for _ in accumulators]
        for step in rows:
            sums = [self._multiply(next(stream), step, each) for stream, each in zip(streams, sums, strict=True)]
        for accumulator, each in zip(accumulators, sums, strict=True):
            for i, value in enumerate(value for octet in each for value in octet):
                accumulator[i] += value

    def _scale_sums(self, element: Integer, accumulators: list[cute.Tensor], rows: list[list[list[Int32]]]) -> None:
        """Applies the zero point and the scale to a group's sums, in fp32, which saves half of the instructions."""
        groups, ones = format_of(self.spec).stage_groups, [Int32(_ONES[self.spec.a])] * 4
        streams = [self.widener.nibbles(self.stage, first, element.biased) for first in self.first_rows]
        for group in range(groups):
            totals, sums = self._zeros(), [self._zeros() for _ in accumulators]
            for step in rows[group * len(rows) // groups :][: len(rows) // groups]:
                totals = self._multiply(ones, step, totals)
                sums = [self._multiply(next(stream), step, each) for stream, each in zip(streams, sums, strict=True)]
            for block, accumulator in enumerate(accumulators):
                terms = list(
                    map(element.on_sums, self.widener.entries(self.stage, self.first_rows[block], block, group))
                )
                for i in range(cute.size(accumulator)):
                    (zero, scale, shift), total = terms[i // 2 % 2], totals[i // 4][i % 4]
                    value = ptx.fma(ptx.fma(-zero, total, sums[block][i // 4][i % 4]), scale, accumulator[i])
                    accumulator[i] = value if shift is None else ptx.fma(shift, total, value)

    def _multiply(self, weights: list[Int32], rows: list[list[Int32]], sums: _Sums) -> _Sums:
        return [ptx.mma(self.spec.a, weights, *pair) for pair in zip(rows, sums, strict=True)]

    def _zeros(self) -> _Sums:
        return [(Float32(0),) * 4] * (self.spec.config.tile_m // 8)

    def _row_fragments(self) -> list[list[list[Int32]]]:
        """Returns, for each 16 of K, the fragment of each eight rows."""
        octets, runs = range(self.spec.config.tile_m // 8), range(self.spec.tile_k // 32)
        words = [[ptx.load_matrices(self._address(octet, run)) for octet in octets] for run in runs]
        return [[list(octet[half : half + 2]) for octet in run] for run in words for half in (0, 2)]

    def _address(self, octet: int, run: int) -> Int32:
        """Returns the address that this lane gives to load 32 of K for eight rows."""
        spec, row, piece = self.spec, cute.arch.lane_idx() & 7, cute.arch.lane_idx() >> 3
        if spec.prologue:
            return (
                self.rows + ((self.rows_stage * (spec.tile_k // 8) + 4 * run + piece) * spec.prologue.rows + row) * 16
            )
        line = (2 * self.rows_stage + run // 2) * spec.config.tile_m + 8 * octet + row
        return self.rows + line * STAGE_K_BYTES + ((4 * (run % 2) + piece) ^ row) * 16
