"""The tiles of q, k, v and the bias in shared memory, and what else a CTA's producer and consumers share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention.arguments import PrefillArguments, Strided
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.common.pipeline import BARRIER_BYTES, Pipeline
from cutlass_ops.kernels.gemm.cute.operands import TensorMap
from cutlass_ops.kernels.gemm.cute.spec import WARP_ROWS
from cutlass_ops.kernels.sm90.prefill.config import STAGES, TILE_INFO_BYTES, TILE_ROWS, WORK_BYTES, PrefillSpec

_WARP_BITS = (TILE_ROWS // WARP_ROWS).bit_length() - 1


@dataclass(frozen=True)
class SmemTile:
    """The stages of one operand. A stage is cut into strips of columns, each as wide as a swizzle."""

    dtype: torch.dtype
    rows: int
    columns: int
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def strip_bytes(self) -> int:
        return min(self.row_bytes & -self.row_bytes, 128)

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.row_bytes

    def at(self, stage: Int32, row: Int32, byte: int, own: Int32) -> Int32:
        """Returns the address of byte `byte + own` of a row. The two share no bit, and `own` lies within a strip."""
        strip, within = divmod(byte, self.strip_bytes)
        line = row * self.strip_bytes
        swizzled = own ^ (line >> 3 & self.strip_bytes - 16) ^ within
        return self._start(stage) + line + swizzled + strip * self.rows * self.strip_bytes

    def tensor(self, stage: Int32, transposed: bool = False) -> cute.Tensor:
        layout = self._layout(transposed)
        pointer = ptx.shared_pointer(dsl_type(self.dtype), self._start(stage), 1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)

    def tensor_map(self, view: Strided, batch: Any, heads: Any, rows: Any, columns: Any) -> TensorMap:
        unit = 16 // self.dtype.itemsize
        # The stride of a dimension of one entry may be anything, and a descriptor refuses most values.
        outer = zip((batch, heads, rows), view[1:4], strict=True)
        by_batch, by_head, by_row = (cute.assume(ptx.select(n == 1, Int64(unit), s), divby=unit) for n, s in outer)
        shape = tuple(map(Int32, (rows, columns, heads, batch)))
        layout = cute.make_layout(shape, stride=(by_row, 1, by_head, by_batch))
        source = cute.make_tensor(ptx.global_pointer(dsl_type(self.dtype), view.address, 16), layout)
        op = cpasync.CopyBulkTensorTileG2SOp()
        return TensorMap(*cpasync.make_tiled_tma_atom(op, source, self._layout(), (self.rows, self.columns)))

    def load(self, tensor_map: Any, origin: tuple[Int32, ...], stage: Int32, barrier: cute.Pointer) -> None:
        """Issues the TMA load of the tile at `origin` (sequence, head, row, column). A whole warp calls this."""
        batch, head, row, column = origin
        shifted = cute.domain_offset((row, column), tensor_map.coordinates[None, None, head, batch])
        box = cute.local_tile(shifted, (self.rows, self.columns), (0, 0))
        modes = cute.group_modes(self.tensor(stage), 0, 2), cute.group_modes(box, 0, 2)
        destination, source = cpasync.tma_partition(tensor_map.atom, 0, cute.make_layout(1), *modes)
        cute.copy(tensor_map.atom, source, destination, tma_bar_ptr=barrier)

    def _start(self, stage: Int32) -> Int32:
        return ptx.shared_base() + self.offset + stage * self.stage_bytes

    def _layout(self, transposed: bool = False) -> cute.ComposedLayout:
        kind = warpgroup.SmemLayoutAtomKind[f"{'MN' if transposed else 'K'}_SW{self.strip_bytes}"]
        atom, way = warpgroup.make_smem_layout_atom(kind, dsl_type(self.dtype)), -1 if transposed else 1
        return cute.tile_to_shape(atom, (self.rows, self.columns)[::way], order=(0, 1)[::way])


class WorkTile(NamedTuple):
    """A block of the queries of the pack that begins with `head`."""

    batch: Int32
    head: Int32
    first_row: Int32
    length: Int32  # of the sequence
    tiles: Int32  # of keys that it attends to; -1 says that no work is left
    split: Int32

    def of_warp(self, arguments: PrefillArguments, index: Int32) -> "WorkTile":
        """Returns the tile as if it all were that warp's head. A head that only pads its pack has no real rows."""
        sizes, bits = arguments.attention.sizes, Int32(arguments.pack_bits)
        member = index << bits >> _WARP_BITS
        exists = divide(self.head, Int32(sizes.ratio))[1] + member < Int32(sizes.ratio)
        first_row = ptx.select(exists, self.first_row - member * (Int32(TILE_ROWS) >> bits), Int32(sizes.queries))
        return self._replace(head=self.head + ptx.select(exists, member, 0), first_row=first_row)


class SharedStorage:
    """A CTA's shared memory. A stage of q carries its work tile, and one of k its bias and its first key."""

    def __init__(self, spec: PrefillSpec) -> None:
        self.spec = spec
        features, plan = spec.features, spec.shared
        self.q = SmemTile(features.q, TILE_ROWS, spec.width, plan.q)
        # q is copied in pieces of one strip of one warp's rows, as each warp may have a head of its own.
        self.q_piece = SmemTile(features.q, WARP_ROWS, self.q.strip_bytes // features.q.itemsize, plan.q)
        self.k = SmemTile(features.q, spec.tile_keys, spec.width, plan.k)
        self.v = SmemTile(features.q, spec.tile_keys, spec.value_width, plan.v)
        entry = features.mask if features.mask and features.mask.is_floating_point else torch.uint8
        self.bias = SmemTile(entry, TILE_ROWS, spec.tile_keys, plan.bias)

    @property
    def k_pipeline(self) -> Pipeline:
        return self._pipeline(0, STAGES)

    @property
    def v_pipeline(self) -> Pipeline:
        return self._pipeline(1, STAGES)

    @property
    def q_pipeline(self) -> Pipeline:
        return self._pipeline(2, self.spec.q_stages)

    def write_work(self, q_step: Int32, work: WorkTile) -> None:
        ptx.store_shared(self._work_address(q_step), work[:4])
        ptx.store_shared(self._work_address(q_step) + 16, work[4:])

    def read_work(self, q_step: Int32) -> WorkTile:
        address = self._work_address(q_step)
        return WorkTile(*_read_and_broadcast(4, address), *_read_and_broadcast(2, address + 16))

    def write_tile_info(self, step: Int32, first_key: Int32, has_bias: Int32) -> None:
        ptx.store_shared(self._tile_info_address(step), [first_key, has_bias])

    def read_tile_info(self, step: Int32) -> tuple[Int32, ...]:
        return _read_and_broadcast(2, self._tile_info_address(step))

    @cute.jit
    def release(self, pipeline: Pipeline, step: Int32, wanted: Any = True) -> None:
        cute.arch.sync_warp()
        if (cute.arch.lane_idx() == 0) & cutlass.Boolean(wanted):
            cute.arch.mbarrier_arrive(pipeline.empty(step))

    def _pipeline(self, place: int, stages: int) -> Pipeline:
        return Pipeline(ptx.shared_base() + self.spec.shared.barriers + place * 2 * STAGES * BARRIER_BYTES, stages)

    def _work_address(self, q_step: Int32) -> Int32:
        return ptx.shared_base() + self.spec.shared.work_tiles + self.q_pipeline.stage(q_step) * WORK_BYTES

    def _tile_info_address(self, step: Int32) -> Int32:
        return ptx.shared_base() + self.spec.shared.tile_infos + self.k_pipeline.stage(step) * TILE_INFO_BYTES


def _read_and_broadcast(count: int, address: Int32) -> tuple[Int32, ...]:
    """Reads in the lane that releases the stage, since racecheck does not see that `sync_warp` orders the others."""
    words = ptx.load_shared(Int32, count, address, when=cute.arch.lane_idx() == 0)
    return tuple(warp.from_lane(word, 0) for word in words)
