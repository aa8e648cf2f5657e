"""Blockwise scales. They travel with the stages, and multiply each stage's accumulator as it is promoted."""

import itertools
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.gather import source_row
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import RESIDENT_SCALE_BYTES
from cutlass_ops.kernels.gemm.cute.warp_epilogue import position
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec

_MOST_HELD = 6  # scales of a tile's columns, in the registers of a lane


@dataclass(frozen=True)
class BlockScales:
    """A stage has a scale for each row of the tile, and then one for each `scale_span` of its columns.

    Copied one by one they may have any layout, but each such copy holds up the tensor cores: by a tenth in all. So
    column-major scales of the rows come by the copy engine.
    """

    spec: GemmSpec
    pipeline: Pipeline
    shared: Int32  # the address of the CTA's shared memory

    @cute.jit
    def load(self, arguments: GemmArguments, tile: Tile, first_step: Int32) -> None:
        """Copies the scales of each of a tile's stages. One warp calls this."""
        if cutlass.const_expr(self._may_come_in_bulk):
            if self._is_one_run(arguments, tile):
                self._load_in_bulk(arguments, tile, first_step)
            else:
                self._load_singly(arguments, tile, first_step)
        else:
            self._load_singly(arguments, tile, first_step)

    @cute.jit
    def _load_singly(self, arguments: GemmArguments, tile: Tile, first_step: Int32) -> None:
        rows = self._rows(arguments, tile)
        for i in cutlass.range(tile.k_steps, unroll=1):
            self.pipeline.wait_empty(first_step + i)
            self._copy(arguments, tile, rows, self._slot(first_step + i), divide(tile.k, BLOCK)[0] + i)
            cute.arch.cp_async_mbarrier_arrive_noinc(self.pipeline.full(first_step + i))

    @cute.jit
    def _load_in_bulk(self, arguments: GemmArguments, tile: Tile, first_step: Int32) -> None:
        """Each lane holds the columns' scales of one of 32 steps, and serves that step."""
        lane, first_block = cute.arch.lane_idx(), divide(tile.k, BLOCK)[0]
        for first in cutlass.range(0, tile.k_steps, 32, unroll=1):
            block = first_block + cutlass.min(first + lane, tile.k_steps - 1)
            of_columns = self._read_columns(arguments, tile, block)
            of_rows = arguments.a_scales.at(torch.float32, tile.m, block, tile.group)
            for i in cutlass.range(cutlass.min(tile.k_steps - first, 32), unroll=1):
                self.pipeline.wait_empty(first_step + first + i)
                self._serve(first_step + first + i, of_rows, of_columns, lane == i)

    def _serve(self, step: Int32, of_rows: Int64, of_columns: list[Float32], when: Boolean) -> None:
        slot, height, full = self._slot(step), self.spec.config.tile_m, self.pipeline.full(step)
        ptx.copy_bulk(slot, of_rows, 4 * height, full, when)
        for place, scale in enumerate(of_columns, height):
            ptx.store_shared(slot + 4 * place, [scale], when=when)
        cute.arch.mbarrier_arrive(full)

    @property
    def _may_come_in_bulk(self) -> bool:
        spec = self.spec
        return spec.loads_a and not spec.config.swap and spec.config.tile_n // spec.scale_span <= _MOST_HELD

    def _is_one_run(self, arguments: GemmArguments, tile: Tile) -> Boolean:
        """Returns whether the rows' scales of each step are adjacent, aligned, and all there."""
        scales = arguments.a_scales
        starts = scales.at(torch.float32, tile.m, 0, tile.group) | 4 * scales.column_stride
        return (scales.row_stride == 1) & (starts & 15 == 0) & (tile.m + self.spec.config.tile_m <= tile.m_end)

    def _read_columns(self, arguments: GemmArguments, tile: Tile, block: Int32) -> list[Float32]:
        places = itertools.product(range(len(arguments.weights)), range(self.spec.out_tile_n // self.spec.scale_span))
        return [ptx.load(torch.float32, self._of_column(arguments, tile, block, *place)) for place in places]

    def _of_column(self, arguments: GemmArguments, tile: Tile, block: Int32, side: int, place: Int32 | int) -> Int64:
        before = tile.n_end if side and self.spec.blockwise and self.spec.blockwise.continued else 0
        column = before + cutlass.min(tile.n + place * self.spec.scale_span, tile.n_end - 1)
        return arguments.weights[side].scales.at(torch.float32, block, divide(column, BLOCK)[0], tile.group)

    def factors(self, step: Int32, first_step: Int32 | int, first_row: Int32) -> list[Float32]:
        """Returns the scale of each of a lane's values in the warp's 16 rows from `first_row`."""
        config, span, slot = self.spec.config, self.spec.scale_span, self._slot(step)
        resident = self.shared + config.shared.resident_scales + (step - first_step) * RESIDENT_SCALE_BYTES
        row_slot = resident if self.spec.prologue else slot
        known: dict[Any, Float32] = {}

        def scale(key: Any, address: Int32) -> Float32:
            if key not in known:
                known[key] = ptx.load_shared(Float32, 1, address)[0]
            return known[key]

        def factor(octet: int, i: int) -> Float32:
            m, n = position(config, first_row, octet, i)
            row, column = 8 * (i // 2), 8 * octet + i % 2  # These are the same for every lane.
            of_m, of_n = (column, row // span) if config.swap else (row, column // span)
            if (of_m, of_n) not in known:
                n_place = of_n if span >= 8 and not config.swap else divide(n, span)[0]
                row_scale = scale(("m", of_m), row_slot + 4 * m)
                known[of_m, of_n] = row_scale * scale(("n", of_n), slot + 4 * (config.tile_m + n_place))
            return known[of_m, of_n]

        return [factor(octet, i) for octet in range(config.columns // 8) for i in range(4)]

    def _slot(self, step: Int32) -> Int32:
        return self.shared + self.spec.config.shared.scales + self.pipeline.stage(step) * self.spec.config.scale_bytes

    def _rows(self, arguments: GemmArguments, tile: Tile) -> list[Int32]:
        height = 0 if self.spec.prologue else self.spec.config.tile_m  # A prologue keeps the rows' scales itself.
        rows = (tile.m + first + cute.arch.lane_idx() for first in range(0, height, 32))
        return [source_row(self.spec, arguments, cutlass.min(row, tile.m_end - 1)) for row in rows]

    def _copy(self, arguments: GemmArguments, tile: Tile, rows: list[Int32], slot: Int32, block: Int32) -> None:
        spec, lane = self.spec, cute.arch.lane_idx()
        for first, row in zip(range(0, spec.config.tile_m, 32), rows, strict=False):
            source = arguments.a_scales.at(torch.float32, row, block, tile.group)
            read = Int32(4) if spec.gather is None else ptx.select(row >= 0, Int32(4), 0)
            ptx.copy_async(
                slot + 4 * (first + lane), source, 4, read, ptx.EVICT_NORMAL, first + lane < spec.config.tile_m
            )
        count = spec.out_tile_n // spec.scale_span
        for index in range(len(arguments.weights)):
            for first in range(0, count, 32):
                source = self._of_column(arguments, tile, block, index, first + lane)
                destination = slot + 4 * (spec.config.tile_m + index * count + first + lane)
                ptx.copy_async(destination, source, 4, Int32(4), ptx.EVICT_NORMAL, first + lane < count)
