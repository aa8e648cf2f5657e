"""The two ways from a warp's results to the output. No warp waits for another."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.gemm_arguments import Form, GemmArguments
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.common.tiles import Tile
from cutlass_ops.kernels.sm90.gemm.config import STORE_BUFFER_BYTES, WARP_ROWS, GemmSpec
from cutlass_ops.kernels.sm90.gemm.operands import TensorMap, box, global_tensor, group_coordinate
from cutlass_ops.kernels.sm90.gemm.results import Results, interleaved_position

_OCTETS_AT_ONCE = 4  # bounds the registers that residuals take


@dataclass(frozen=True)
class DirectStore:
    """Each lane writes its own elements. Any strides and dtypes will do."""

    spec: GemmSpec

    def write(self, arguments: GemmArguments, tile: Tile, results: Results) -> None:
        terms = self.spec.epilogue
        for block in range(results.blocks):
            for first in range(0, results.octets, _OCTETS_AT_ONCE):
                octets = range(first, min(first + _OCTETS_AT_ONCE, results.octets))
                offsets = [results.position(block, octet, i) for octet in octets for i in range(4)]
                places = [(tile.m + m, tile.n + n) for m, n in offsets]
                residuals = None
                if terms.residual is not None:
                    clamped = [(cutlass.min(m, tile.m_end - 1), cutlass.min(n, tile.n_end - 1)) for m, n in places]
                    addresses = [arguments.residual.at(terms.residual, m, n, tile.group) for m, n in clamped]
                    residuals = [Float32(ptx.load(terms.residual, address)) for address in addresses]
                for (m, n), value in zip(places, results.values(block, octets, residuals), strict=True):
                    address = arguments.out.at(terms.out, m, n, tile.group)
                    ptx.store_rounded("global", terms.out, address, [value], when=tile.has_row(m) & (n < tile.n_end))

    def finish(self) -> None:
        """Nothing is in flight."""


@dataclass(frozen=True)
class StagedStore:
    """A warp writes chunks of its 16 rows to swizzled buffers of its own, and TMA takes them from there."""

    spec: GemmSpec
    tensor_map: TensorMap | None  # The groups of a list have none, nor do merged members.
    buffers: Int32

    @staticmethod
    def make_tensor_map(spec: GemmSpec, arguments: GemmArguments) -> TensorMap:
        out = global_tensor(spec.epilogue.out, arguments.out, (arguments.m, arguments.n, arguments.groups), inner=1)
        layout = _chunk_layout(spec)
        return TensorMap(
            *cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), out, layout, _chunk_shape(spec))
        )

    def write(self, arguments: GemmArguments, tile: Tile, results: Results) -> None:
        shape, swap = _chunk_shape(self.spec), self.spec.config.swap
        columns = shape[0 if swap else 1]
        chunks = [(block, first) for block in range(results.blocks) for first in range(0, 8 * results.octets, columns)]
        offsets = [(results.first_rows[block], first)[:: -1 if swap else 1] for block, first in chunks]
        corners = [(tile.m + m, tile.n + n) for m, n in offsets]
        chunk_bytes = shape[0] * self.spec.store_row_bytes
        buffers = self.spec.config.store_buffers * STORE_BUFFER_BYTES // chunk_bytes
        fetched = self._fetch_residual(arguments, tile, *corners[0])
        for index, (block, first) in enumerate(chunks):
            buffer = self.buffers + index % buffers * chunk_bytes
            if index == 0 or index >= buffers:
                # The tile before this one was stored long ago, so waiting for all of it costs nothing.
                cute.arch.cp_async_bulk_wait_group(buffers - 1 if index else 0, read=True)
                cute.arch.sync_warp()
            residuals = self._as_fragments(buffer, fetched)
            if index + 1 < len(chunks):
                fetched = self._fetch_residual(arguments, tile, *corners[index + 1])
            self._fill(buffer, results.values(block, range(first // 8, (first + columns) // 8), residuals))
            # Only a level tile's last run can be partial. Its many epilogues are slowed by every extra instruction.
            is_whole = self.spec.config.level > 0 and first + columns < 8 * results.octets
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

    def _fetch_residual(self, arguments: GemmArguments, tile: Tile, m: Int32, n: Int32) -> list[Any] | None:
        """A chunk of the residual in whole rows, which is how memory likes to be read."""
        dtype = self.spec.epilogue.residual
        if dtype is None:
            return None
        fetched = []
        for row, byte in self._row_pieces():
            place = cutlass.min(m + row, tile.m_end - 1), cutlass.min(n + (byte >> 1), tile.n_end - 8)
            fetched.append(ptx.load_global(Int32, 4, arguments.residual.at(dtype, *place, tile.group)))
        return fetched

    def _as_fragments(self, buffer: Int32, fetched: list[Any] | None) -> list[Float32] | None:
        """Passes rows through the buffer, to get them in the accumulators' order."""
        if fetched is None:
            return None
        for (row, byte), words in zip(self._row_pieces(), fetched, strict=True):
            ptx.store_shared(self._swizzled(buffer, row, byte), words)
        cute.arch.sync_warp()
        words = [word for square in range(len(fetched)) for word in ptx.load_matrices(self._square(buffer, square))]
        return [value for word in words for value in ptx.unpack(self.spec.epilogue.out, word)]

    def _row_pieces(self) -> list[tuple[Int32, Int32]]:
        """The row and byte of each 16 bytes that this lane takes when the warp walks a chunk row by row."""
        per_row, lane = self.spec.store_row_bytes // 16, cutlass.Uint32(cute.arch.lane_idx())
        rows = range(0, _chunk_shape(self.spec)[0], 32 // per_row)
        return [(Int32(lane // per_row) + row, Int32(lane % per_row) * 16) for row in rows]

    def _square(self, buffer: Int32, square: int) -> Int32:
        """The address that this lane gives to move a 16×16 square as four matrices."""
        lane = cute.arch.lane_idx()
        if self.spec.config.swap:
            return self._swizzled(buffer, 16 * square + (lane & 7) + (lane >> 4) * 8, (lane & 8) * 2)
        return self._swizzled(buffer, lane & 15, 32 * square + (lane & 16))

    def _swizzled(self, buffer: Int32, row: Int32, byte: Int32) -> Int32:
        width = self.spec.store_row_bytes
        return buffer + row * width + (byte ^ (row * width >> 3 & width - 16))


def _chunk_shape(spec: GemmSpec) -> tuple[int, int]:
    config, most = spec.config, STORE_BUFFER_BYTES // spec.store_row_bytes
    rows = math.gcd(config.level or config.tile_m, most) if config.swap else WARP_ROWS
    return rows, spec.store_row_bytes // spec.epilogue.out.itemsize


def _chunk_layout(spec: GemmSpec) -> cute.ComposedLayout:
    kind = cute.nvgpu.warpgroup.SmemLayoutAtomKind[f"K_SW{spec.store_row_bytes}"]
    atom = cute.nvgpu.warpgroup.make_smem_layout_atom(kind, dsl_type(spec.epilogue.out))
    return cute.tile_to_shape(atom, _chunk_shape(spec), order=(0, 1))
