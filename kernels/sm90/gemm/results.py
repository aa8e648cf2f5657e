"""Applies the epilogue to a warp's accumulators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import device_math, epilogue, ptx, warp
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, GemmSpec
from cutlass_ops.kernels.sm90.gemm.vectors import Vectors


def position(config: GemmConfig, first_row: Int32, octet: int, i: int) -> tuple[Int32, Int32]:
    """The offsets along M and N of value `i` of the four that a lane holds of a 16×8 piece of WGMMA's result.

    Its rows run along M and its columns along N, or the reverse if the operands are swapped.
    """
    lane = cute.arch.lane_idx()
    row = first_row + (lane >> 2) + 8 * (i // 2)
    column = 2 * (lane & 3) + 8 * octet + i % 2
    return (column, row) if config.swap else (row, column)


def interleaved_position(octet: int, i: int) -> tuple[Int32, Int32]:
    """The row and column of an output that an unswapped, interleaved gate makes from two adjacent pieces."""
    lane = cute.arch.lane_idx()
    return (lane >> 2) + 8 * (i // 2), (lane & 3) + 8 * octet + 4 * (i % 2)


@dataclass(frozen=True)
class Results:
    """A warp's outputs: for each of `blocks` blocks, 16 of WGMMA's rows by `octets` runs of 8 columns.

    Under an interleaved gate the sums lie in the order of the weight's columns, and outputs stay where their sums are:

    - Unswapped, a lane's two adjacent columns are a pair. Its two outputs in a row come from two pieces.
    - Swapped, a pair is in adjacent rows, and so four lanes apart. The lane with the even rows finishes the pair in
      the upper half of a piece, and the other the pair in the lower half. Two blocks give one block of outputs.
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
        return cute.size(self.accumulators[0]) // 4 if self.spec.config.swap else self.spec.out_tile_n // 8

    def position(self, block: int, octet: int, i: int) -> tuple[Int32, Int32]:
        """The offsets along M and N, within the tile, of a lane's value."""
        if not self.spec.interleaved:
            return position(self.spec.config, self.first_rows[block], octet, i)
        if not self.spec.config.swap:
            row, column = interleaved_position(octet, i)
            return self.first_rows[block] + row, column
        m, n = position(self.spec.config, self.first_rows[2 * block + i // 2], octet, i % 2)
        return m, (n >> 1) + 4 * (n & 1)

    def values(self, block: int, octets: Sequence[int], residuals: Sequence[Any] | None = None) -> list[Float32]:
        """A lane's four values of each of these pieces, in fp32. `residuals` are in the same order."""
        terms = self.spec.epilogue
        loaded: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        dtypes = terms.row_vectors | terms.column_vectors

        def entry(vector: str, side: int, octet: int, i: int) -> Any:
            axis = int(vector in terms.column_vectors)
            along_columns = (axis == 0) == self.spec.config.swap
            is_pair = along_columns and not (axis and self.spec.interleaved)  # Both of a row's entries are one load.
            place = i // 2 if not along_columns else octet if is_pair else (octet, i % 2)
            key = (vector, side if axis else 0, place)
            if key not in loaded:
                start = self.vectors.start(vector, self.turn, side)
                offset = self.position(block, octet, i & 2 if is_pair else i)[axis]
                kind = Float32 if dtypes[vector].is_floating_point else Int32
                loaded[key] = ptx.load_shared(kind, 2 if is_pair else 1, start + 4 * offset)
            return loaded[key][i % 2 if is_pair else 0]

        def one_side(side: int, octet: int, i: int) -> Float32:
            product = self._product(side, block, octet, i)
            if terms.zero_point:
                integers = product, entry("azp", side, octet, i), entry("azp_adj", side, octet, i)
                product = epilogue.without_zero_point(*map(Int64, integers))
            names = (name for name in ("scale_a", "scale_b", "bias") if name in dtypes)
            return epilogue.affine(Float32(product), **{name: entry(name, side, octet, i) for name in names})

        values: list[Float32] = []
        for octet in octets:
            for i in range(4):
                sides = [one_side(side, octet, i) for side in range(terms.sides)]
                residual = None if residuals is None else residuals[len(values)]
                factor = entry("row_weight", 0, octet, i) if terms.row_weight else self.factor
                values.append(epilogue.finish(device_math, sides, terms.activation, residual, factor, terms.gate))
        return values

    def _product(self, side: int, block: int, octet: int, i: int) -> Any:
        if self.spec.interleaved:
            return self._interleaved_product(side, block, octet, i)
        if self.spec.config.swap:
            return self.accumulators[side * self.blocks + block][4 * octet + i]
        return self.accumulators[block][4 * (side * self.octets + octet) + i]

    def _interleaved_product(self, side: int, block: int, octet: int, i: int) -> Float32:
        if not self.spec.config.swap:
            return self.accumulators[block][4 * (2 * octet + i % 2) + (i & 2) + side]
        upper, lower = (self.accumulators[2 * block + i // 2][4 * octet + half + i % 2] for half in (0, 2))
        has_odd_rows = (cute.arch.lane_idx() & 4) != 0
        if side == 0:
            return ptx.select(has_odd_rows, warp.from_partner(lower, 4), upper)
        return ptx.select(has_odd_rows, lower, warp.from_partner(upper, 4))
