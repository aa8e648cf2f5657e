"""Applies the epilogue to a warp's accumulators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import device_math, epilogue, ptx
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.vectors import Vectors


@dataclass(frozen=True)
class Results:
    """A warp's outputs: for each of `blocks` blocks, 16 of WGMMA's rows by `octets` runs of 8 columns.

    Of such a 16×8 piece a lane holds four values: value `i` is in row `lane // 4 + 8 * (i // 2)` and column
    `2 * (lane % 4) + i % 2`. Rows run along M and columns along N, or the reverse if the operands are swapped.
    """

    spec: GemmSpec
    accumulators: list[cute.Tensor]
    first_rows: list[Int32]  # of this warp, in each block
    vectors: Vectors
    turn: Int32
    factor: Float32 | None

    @property
    def blocks(self) -> int:
        config = self.spec.config
        return config.blocks // self.spec.epilogue.sides if config.swap else config.blocks

    @property
    def octets(self) -> int:
        config = self.spec.config
        return (config.tile_m if config.swap else self.spec.out_tile_n) // 8

    def position(self, block: int, octet: int, i: int) -> tuple[Int32, Int32]:
        """The offsets along M and N, within the tile, of a lane's value."""
        lane = cute.arch.lane_idx()
        row = self.first_rows[block] + (lane >> 2) + 8 * (i // 2)
        column = 2 * (lane & 3) + 8 * octet + i % 2
        return (column, row) if self.spec.config.swap else (row, column)

    def values(self, block: int, octets: Sequence[int], residuals: Sequence[Any] | None = None) -> list[Float32]:
        """A lane's four values of each of these pieces, in fp32. `residuals` are in the same order."""
        terms = self.spec.epilogue
        loaded: dict[tuple[Any, ...], tuple[Float32, ...]] = {}

        def entry(vector: str, side: int, octet: int, i: int) -> Float32:
            axis = 0 if vector in ("scale_a", "row_weight") else 1
            along_columns = (axis == 0) == self.spec.config.swap
            key = (vector, side if axis else 0, octet if along_columns else i // 2)
            if key not in loaded:
                start = getattr(self.vectors, vector)(self.turn, *[side][:axis])
                offset = self.position(block, octet, i & 2)[axis]
                loaded[key] = ptx.load_shared(Float32, 2 if along_columns else 1, start + 4 * offset)
            return loaded[key][i % 2 if along_columns else 0]

        names = ["scale_a", "scale_b"] * terms.scaled + ["bias"] * (terms.bias is not None)
        values: list[Float32] = []
        for octet in octets:
            for i in range(4):
                sides = [
                    epilogue.affine(
                        self._product(side, block, octet, i), **{v: entry(v, side, octet, i) for v in names}
                    )
                    for side in range(terms.sides)
                ]
                residual = None if residuals is None else residuals[len(values)]
                factor = entry("row_weight", 0, octet, i) if terms.row_weight else self.factor
                values.append(epilogue.finish(device_math, sides, terms.activation, residual, factor))
        return values

    def _product(self, side: int, block: int, octet: int, i: int) -> Float32:
        if self.spec.config.swap:
            return self.accumulators[side * self.blocks + block][4 * octet + i]
        return self.accumulators[block][4 * (side * self.octets + octet) + i]
