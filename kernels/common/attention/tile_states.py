"""Classifies a mask's tiles as empty (every key is dropped), full (no logit changes) or partial."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import PrefillArguments, Strided
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.common.naming import name_kernel

EMPTY, FULL, PARTIAL = 0, 1, 2
_WARPS = 4
_LOADS_AT_ONCE = 8
_PATTERNS = {  # a word of entries that drop their keys, and one of entries that change nothing
    torch.bool: (0, 0x01010101),
    torch.bfloat16: (0xFF80FF80 - 2**32, 0),
    torch.float16: (0xFC00FC00 - 2**32, 0),
    torch.float32: (0xFF800000 - 2**32, 0),
}


@dataclass(frozen=True)
class TileClassifier:
    """The kernel that classifies the tiles, one for each warp. A broadcast dimension of the mask is read once."""

    dtype: torch.dtype
    tile_rows: int
    tile_keys: int
    aligned: bool  # its rows are contiguous runs of aligned 16 bytes

    @cute.jit
    def launch(self, arguments: PrefillArguments, stream: CUstream) -> None:
        batch, heads, blocks, tiles = self._extents(arguments)
        name_kernel(self.kernel, "mask_plan")
        self.kernel(arguments).launch(
            grid=(ceil_div(batch * heads * blocks * tiles, _WARPS), 1, 1),
            block=(32 * _WARPS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: PrefillArguments) -> None:
        sizes, mask = arguments.attention.sizes, arguments.attention.mask
        batches, heads, blocks, tiles = self._extents(arguments)
        rest, tile = divide(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx(), tiles)
        rest, block = divide(rest, blocks)
        batch, head = divide(rest, heads)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        if batch < batches:
            first_row, first_key = block * self.tile_rows, tile * self.tile_keys
            rows = ptx.select(mask.stride2 == 0, Int32(1), Int32(sizes.queries) - first_row)
            state = Int32(PARTIAL)  # A last, short tile is not looked at.
            if first_key + self.tile_keys <= Int32(sizes.capacity):
                start = mask.at(self.dtype, batch, head, first_row, first_key)
                state = self._classify(mask._replace(address=start), cutlass.min(rows, self.tile_rows))
            address = arguments.states.at(torch.uint8, batch, head, block, tile)
            ptx.store_global_bits(1, address, state, when=cute.arch.lane_idx() == 0)

    @cute.jit
    def _classify(self, tile: Strided, rows: Int32) -> Int32:
        keeps, changes = Int32(0), Int32(0)
        for first in cutlass.range(0, rows, _LOADS_AT_ONCE * 32 // self._row_lanes(), unroll=1):
            keeps, changes = self._scan_rows(tile, first, rows, keeps, changes)
        state = ptx.select(cute.arch.vote_any_sync(changes != 0), Int32(PARTIAL), FULL)
        return ptx.select(cute.arch.vote_any_sync(keeps != 0), state, EMPTY)

    def _scan_rows(self, tile: Strided, first: Int32, rows: Int32, keeps: Int32, changes: Int32) -> tuple[Int32, Int32]:
        """Sets bits in `keeps` for an entry that keeps its key, and in `changes` for one that changes its logit."""
        own_row, part = divide(cute.arch.lane_idx(), self._row_lanes())
        places = [cutlass.min(first + own_row + i * 32 // self._row_lanes(), rows - 1) for i in range(_LOADS_AT_ONCE)]
        words = [word for row in places for word in self._read(tile, row, part)]
        dropped, unchanged = _PATTERNS[self.dtype]
        used = -1 if self.aligned or self.dtype.itemsize == 4 else 2 ** (8 * self.dtype.itemsize) - 1
        for word in words:
            keeps |= word ^ dropped & used
            changes |= word ^ unchanged & used
        return keeps, changes

    def _read(self, tile: Strided, row: Int32, part: Int32) -> Sequence[Int32]:
        size = self.dtype.itemsize
        if self.aligned:
            return ptx.load_global(Int32, 4, tile.at(self.dtype, 0, 0, row) + 16 * part)
        keys = (first + part for first in range(0, self.tile_keys, 32))
        return [ptx.load_global_bits(size, tile.at(self.dtype, 0, 0, row, key)) for key in keys]

    def _row_lanes(self) -> int:
        return self.tile_keys * self.dtype.itemsize // 16 if self.aligned else 32

    def _extents(self, arguments: PrefillArguments) -> list[Int32]:
        sizes = arguments.attention.sizes
        whole = sizes.batch, sizes.kv_heads * sizes.ratio, sizes.row_blocks
        outer = zip(arguments.states[1:4], whole, strict=True)
        tiles = ceil_div(Int32(sizes.capacity), self.tile_keys)
        return [*(ptx.select(stride == 0, Int32(1), Int32(size)) for stride, size in outer), tiles]
