"""The two ways to store a warp's outputs. No warp waits for another."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.gemm.arguments import GemmArguments, View
from cutlass_ops.kernels.gemm.cute.operands import TensorMap, box, global_tensor, group_coordinate
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import STORE_BUFFER_BYTES, WARP_ROWS, TileSpec
from cutlass_ops.kernels.gemm.cute.warp_epilogue import WarpEpilogue, interleaved_position
from cutlass_ops.kernels.gemm.epilogue.term import Operand
from cutlass_ops.kernels.gemm.request import Form

_OCTETS_AT_ONCE = 4  # bounds the registers that tile operands take


@dataclass(frozen=True)
class DirectStore:
    """Each lane writes its own elements. Any strides and dtypes will do."""

    spec: TileSpec

    def write(self, arguments: GemmArguments, tile: Tile, epilogue: WarpEpilogue) -> None:
        out = self.spec.epilogue.out
        for block in range(epilogue.blocks):
            for first in range(0, epilogue.octets, _OCTETS_AT_ONCE):
                octets = range(first, min(first + _OCTETS_AT_ONCE, epilogue.octets))
                offsets = [epilogue.position(block, octet, i) for octet in octets for i in range(4)]
                places = [(tile.m + m, tile.n + n) for m, n in offsets]
                tiles = {}
                for operand, view in _tile_operands(self.spec, arguments):
                    clamped = [(cutlass.min(m, tile.m_end - 1), cutlass.min(n, tile.n_end - 1)) for m, n in places]
                    addresses = [view.at(operand.content, m, n, tile.group) for m, n in clamped]
                    tiles[operand.name] = [Float32(ptx.load(operand.content, address)) for address in addresses]
                for (m, n), value in zip(places, epilogue.values(block, octets, tiles), strict=True):
                    address = arguments.out.at(out, m, n, tile.group)
                    ptx.store_rounded("global", out, address, [value], when=tile.has_row(m) & (n < tile.n_end))

    def finish(self) -> None:
        """Nothing is in flight."""


@dataclass(frozen=True)
class StagedStore:
    """A warp writes chunks of its 16 rows to swizzled buffers of its own, and TMA takes them from there."""

    spec: TileSpec
    tensor_map: TensorMap | None  # The groups of a list have none, nor do merged members.
    buffers: Int32

    @staticmethod
    def make_tensor_map(spec: TileSpec, arguments: GemmArguments) -> TensorMap:
        out = global_tensor(spec.epilogue.out, arguments.out, (arguments.m, arguments.n, arguments.groups), inner=1)
        layout = _chunk_layout(spec)
        return TensorMap(
            *cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), out, layout, _chunk_shape(spec))
        )

    def write(self, arguments: GemmArguments, tile: Tile, epilogue: WarpEpilogue) -> None:
        shape, swap = _chunk_shape(self.spec), self.spec.config.swap
        columns = shape[0 if swap else 1]
        chunks = [
            (block, first) for block in range(epilogue.blocks) for first in range(0, 8 * epilogue.octets, columns)
        ]
        offsets = [(epilogue.first_rows[block], first)[:: -1 if swap else 1] for block, first in chunks]
        corners = [(tile.m + m, tile.n + n) for m, n in offsets]
        chunk_bytes = shape[0] * self.spec.store_row_bytes
        buffers = self.spec.config.store_buffers * STORE_BUFFER_BYTES // chunk_bytes
        fetched = self._fetch_tiles(arguments, tile, *corners[0])
        for index, (block, first) in enumerate(chunks):
            buffer = self.buffers + index % buffers * chunk_bytes
            if index == 0 or index >= buffers:
                # The tile before this one was stored long ago, so waiting for all of it costs nothing.
                cute.arch.cp_async_bulk_wait_group(buffers - 1 if index else 0, read=True)
                cute.arch.sync_warp()
            tiles = {name: self._as_fragments(buffer, rows) for name, rows in fetched.items()}
            if index + 1 < len(chunks):
                fetched = self._fetch_tiles(arguments, tile, *corners[index + 1])
            self._fill(buffer, epilogue.values(block, range(first // 8, (first + columns) // 8), tiles))
            # Only a level tile's last run can be partial. Its many epilogues are slowed by every extra instruction.
            is_whole = self.spec.config.level > 0 and first + columns < 8 * epilogue.octets
            self._send(arguments, tile, buffer, *corners[index], self.spec.form == Form.RAGGED_M and not is_whole)

    def finish(self) -> None:
        """Shared memory must outlive the copies that read it."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _fill(self, buffer: Int32, values: list[Float32]) -> None:
        dtype, lane = self.spec.epilogue.out, cute.arch.lane_idx()
        pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
        if self.spec.interleaved:  # A lane's columns are not adjacent.
            for index, value in enumerate(values):
                row, column = interleaved_position(*divmod(index, 4))
                ptx.store_rounded("shared", dtype, self._swizzled(buffer, row, column * dtype.itemsize), [value])
        elif dtype.itemsize == 2:
            for square in range(len(pairs) // 4):
                words = [ptx.pack(dtype, *pair) for pair in pairs[4 * square : 4 * square + 4]]
                ptx.store_matrices(self._square(buffer, square), words, transpose=self.spec.config.swap)
        else:
            for index, pair in enumerate(pairs):
                row, column = (lane >> 2) + 8 * (index % 2), 2 * (lane & 3) + 8 * (index // 2)
                ptx.store_rounded("shared", dtype, self._swizzled(buffer, row, column * dtype.itemsize), pair)

    @cute.jit
    def _send(self, arguments: GemmArguments, tile: Tile, buffer: Int32, m: Int32, n: Int32, may_end: Any) -> None:
        """TMA stops at the ends of the tensor, but would write on into the next group if this one `may_end` here."""
        last = m + _chunk_shape(self.spec)[0] - 1
        if cutlass.const_expr(self.tensor_map is None):
            self._copy_rows(arguments, tile, buffer, m, n)
        elif cutlass.const_expr(not may_end) or tile.has_row(m) & tile.has_row(last):
            self._copy_box(self.tensor_map, arguments, tile, buffer, m, n)
        else:
            self._copy_rows(arguments, tile, buffer, m, n)
        cute.arch.cp_async_bulk_commit_group()

    def _copy_rows(self, arguments: GemmArguments, tile: Tile, buffer: Int32, m: Int32, n: Int32) -> None:
        dtype = self.spec.epilogue.out
        cute.arch.sync_warp()
        pieces = [
            (row, byte, ptx.load_shared(Int32, 4, self._swizzled(buffer, row, byte)))
            for row, byte in self._row_pieces()
        ]
        for row, byte, words in pieces:
            column = n + divide(byte, dtype.itemsize)[0]
            wanted = tile.has_row(m + row) & (column < tile.n_end)
            ptx.store_global(arguments.out.at(dtype, m + row, column, tile.group), words, when=wanted)

    def _copy_box(
        self, tensor_map: Any, arguments: GemmArguments, tile: Tile, buffer: Int32, m: Int32, n: Int32
    ) -> None:
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        layout = _chunk_layout(self.spec)
        pointer = ptx.shared_pointer(dsl_type(self.spec.epilogue.out), buffer, 8 * self.spec.store_row_bytes)
        sChunk = cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)
        gChunk = box(tensor_map, _chunk_shape(self.spec), m, n, group_coordinate(arguments.out, tile.group))
        source, destination = cpasync.tma_partition(
            tensor_map.atom, 0, cute.make_layout(1), cute.group_modes(sChunk, 0, 2), cute.group_modes(gChunk, 0, 2)
        )
        cute.copy(tensor_map.atom, source, destination)

    def _fetch_tiles(self, arguments: GemmArguments, tile: Tile, m: Int32, n: Int32) -> dict[str, list[Any]]:
        """Returns a chunk of the tile operand, if there is one, in whole rows, which is how memory likes to be read."""
        fetched: dict[str, list[Any]] = {}
        for operand, view in _tile_operands(self.spec, arguments):
            for row, byte in self._row_pieces():
                place = cutlass.min(m + row, tile.m_end - 1), cutlass.min(n + (byte >> 1), tile.n_end - 8)
                words = ptx.load_global(Int32, 4, view.at(operand.content, *place, tile.group))
                fetched.setdefault(operand.name, []).append(words)
        return fetched

    def _as_fragments(self, buffer: Int32, fetched: list[Any]) -> list[Float32]:
        """Passes rows through the buffer, to get them in the accumulators' order."""
        for (row, byte), words in zip(self._row_pieces(), fetched, strict=True):
            ptx.store_shared(self._swizzled(buffer, row, byte), words)
        cute.arch.sync_warp()
        words = [word for square in range(len(fetched)) for word in ptx.load_matrices(self._square(buffer, square))]
        return [value for word in words for value in ptx.unpack(self.spec.epilogue.out, word)]

    def _row_pieces(self) -> list[tuple[Int32, Int32]]:
        """Returns the row and byte of each 16 bytes that this lane takes when the warp walks a chunk row by row."""
        per_row, lane = self.spec.store_row_bytes // 16, cutlass.Uint32(cute.arch.lane_idx())
        rows = range(0, _chunk_shape(self.spec)[0], 32 // per_row)
        return [(Int32(lane // per_row) + row, Int32(lane % per_row) * 16) for row in rows]

    def _square(self, buffer: Int32, square: int) -> Int32:
        """Returns the address that this lane gives to move a 16×16 square as four matrices."""
        lane = cute.arch.lane_idx()
        if self.spec.config.swap:
            return self._swizzled(buffer, 16 * square + (lane & 7) + (lane >> 4) * 8, (lane & 8) * 2)
        return self._swizzled(buffer, lane & 15, 32 * square + (lane & 16))

    def _swizzled(self, buffer: Int32, row: Int32, byte: Int32) -> Int32:
        width = self.spec.store_row_bytes
        return buffer + row * width + (byte ^ (row * width >> 3 & width - 16))


def _tile_operands(spec: TileSpec, arguments: GemmArguments) -> list[tuple[Operand, View]]:
    pairs = zip(spec.epilogue.shared_operands, arguments.operands, strict=True)
    return [(operand, view) for operand, view in pairs if operand.is_tile]


def _chunk_shape(spec: TileSpec) -> tuple[int, int]:
    config, most = spec.config, STORE_BUFFER_BYTES // spec.store_row_bytes
    rows = math.gcd(config.level or config.tile_m, most) if config.swap else WARP_ROWS
    return rows, spec.store_row_bytes // spec.epilogue.out.itemsize


def _chunk_layout(spec: TileSpec) -> cute.ComposedLayout:
    kind = cute.nvgpu.warpgroup.SmemLayoutAtomKind[f"K_SW{spec.store_row_bytes}"]
    atom = cute.nvgpu.warpgroup.make_smem_layout_atom(kind, dsl_type(spec.epilogue.out))
    return cute.tile_to_shape(atom, _chunk_shape(spec), order=(0, 1))
