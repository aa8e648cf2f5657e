"""Applies the epilogue to a warp's accumulators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import device_math, ptx, warp
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.spec import TileConfig, TileSpec
from cutlass_ops.kernels.gemm.cute.vectors import Vectors
from cutlass_ops.kernels.gemm.epilogue.term import Operand, Staging


def position(config: TileConfig, first_row: Int32, octet: int, i: int) -> tuple[Int32, Int32]:
    """Returns the offsets along M and N of value `i` of the four that a lane holds of a 16×8 piece of an accumulator.

    Its rows run along M and its columns along N, or the reverse if the operands are swapped.
    """
    lane = cute.arch.lane_idx()
    row = first_row + (lane >> 2) + 8 * (i // 2)
    column = 2 * (lane & 3) + 8 * octet + i % 2
    return (column, row) if config.swap else (row, column)


def interleaved_position(octet: int, i: int) -> tuple[Int32, Int32]:
    """Returns the row and column of an output that an unswapped, interleaved gate makes from two adjacent pieces."""
    lane = cute.arch.lane_idx()
    return (lane >> 2) + 8 * (i // 2), (lane & 3) + 8 * octet + 4 * (i % 2)


def load_scalars(spec: TileSpec, arguments: GemmArguments) -> tuple[Float32, ...]:
    pairs = zip(spec.epilogue.shared_operands, arguments.operands, strict=True)
    return tuple(
        Float32(ptx.load(each.content, view.address)) for each, view in pairs if each.staging is Staging.SCALAR
    )


@dataclass(frozen=True)
class WarpEpilogue:
    """A warp's outputs: for each of `blocks` blocks, 16 of the MMA's rows by `octets` runs of 8 columns.

    Under an interleaved gate the sums lie in the order of the weight's columns, and outputs stay where their sums are:

    - Unswapped, a lane's two adjacent columns are a pair. Its two outputs in a row come from two pieces.
    - Swapped, a pair is in adjacent rows, and so four lanes apart. The lane with the even rows finishes the pair in
      the upper half of a piece, and the other the pair in the lower half. Two blocks give one block of outputs.
    """

    spec: TileSpec
    accumulators: list[cute.Tensor]
    first_rows: list[Int32]  # of this warp, in each block
    vectors: Vectors
    turn: Int32
    scalars: tuple[Float32, ...]  # from `load_scalars`

    @property
    def blocks(self) -> int:
        config = self.spec.config
        return config.blocks // self.spec.epilogue.sides if config.swap else config.blocks

    @property
    def octets(self) -> int:
        return cute.size(self.accumulators[0]) // 4 if self.spec.config.swap else self.spec.out_tile_n // 8

    def position(self, block: int, octet: int, i: int) -> tuple[Int32, Int32]:
        """Returns the offsets along M and N, within the tile, of a lane's value."""
        if not self.spec.interleaved:
            return position(self.spec.config, self.first_rows[block], octet, i)
        if not self.spec.config.swap:
            row, column = interleaved_position(octet, i)
            return self.first_rows[block] + row, column
        m, n = position(self.spec.config, self.first_rows[2 * block + i // 2], octet, i % 2)
        return m, (n >> 1) + 4 * (n & 1)

    def values(self, block: int, octets: Sequence[int], tiles: Mapping[str, Sequence[Float32]]) -> list[Float32]:
        """Returns a lane's four values of each of these pieces. `tiles` has the tile operands in the same order."""
        loaded: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        values: list[Float32] = []

        def load(octet: int, i: int, operand: Operand, side: int) -> Any:
            if operand.is_tile:
                return tiles[operand.name][len(values)]
            if operand.staging is Staging.SCALAR:
                return self.scalars[self.spec.epilogue.staged(Staging.SCALAR).index(operand)]
            axis = int(operand.is_by_column)
            along_columns = (axis == 0) == self.spec.config.swap
            is_pair = along_columns and not (axis and self.spec.interleaved)  # Both of a row's entries are one load.
            place = i // 2 if not along_columns else octet if is_pair else (octet, i % 2)
            key = (operand.name, side if axis else 0, place)
            if key not in loaded:
                start = self.vectors.start(operand, self.turn, side)
                offset = self.position(block, octet, i & 2 if is_pair else i)[axis]
                kind = Float32 if operand.content.is_floating_point else Int32
                loaded[key] = ptx.load_shared(kind, 2 if is_pair else 1, start + 4 * offset)
            return loaded[key][i % 2 if is_pair else 0]

        for octet in octets:
            for i in range(4):
                products = (self._product(side, block, octet, i) for side in range(self.spec.epilogue.sides))
                values.append(self.spec.epilogue.apply(device_math, products, partial(load, octet, i)))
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
