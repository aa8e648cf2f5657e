"""The TMA loaders, which bring the operands from global to shared memory."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int16, Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.tensor_utils import TensorMapManager, TensorMapUpdateMode

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.gemm.arguments import View
from cutlass_ops.kernels.gemm.cute.records import TENSOR_MAP_BYTES
from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES, TileSpec


class TensorMap(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor  # (rows, K, groups), or (M, N, groups) for the output


def global_tensor(dtype: torch.dtype, view: View, shape: tuple[Any, Any, Any], inner: int) -> cute.Tensor:
    """Returns a view as TMA wants it: dimension `inner` contiguous, and a broadcast group as an extent of 1."""
    unit = 16 // dtype.itemsize
    rows, columns, groups = map(Int32, shape)
    strides: list[Any] = [view.row_stride, view.column_stride, view.group_stride]
    groups = ptx.select(view.group_stride == 0, Int32(1), groups)
    # The stride of a dimension of one entry may be anything, and a descriptor refuses most values.
    strides = [
        1 if i == inner else cute.assume(ptx.select(size == 1, Int64(unit), stride), divby=unit)
        for i, (size, stride) in enumerate(zip((rows, columns, groups), strides, strict=True))
    ]
    layout = cute.make_layout((rows, columns, groups), stride=tuple(strides))
    return cute.make_tensor(ptx.global_pointer(dsl_type(dtype), view.address, 16), layout)


def descriptor_at(address: Int64) -> cute.Pointer:
    return TensorMapManager(TensorMapUpdateMode.GMEM, TENSOR_MAP_BYTES).get_tensormap_ptr(
        ptx.global_pointer(Int64, address, TENSOR_MAP_BYTES), cutlass.AddressSpace.generic
    )


def group_coordinate(view: View, group: Int32) -> Int32:
    return ptx.select(view.group_stride == 0, Int32(0), group)


@dataclass(frozen=True)
class OperandLayout:
    """The stages of one operand in shared memory. Each holds `rows` rows, in equal parts that are copied apart."""

    dtype: torch.dtype
    rows: int
    stages: int
    sharers: int = 1  # CTAs that each load a slice of a part, and multicast it to the others
    majors: tuple[bool, ...] = (True,)  # for each part, whether it is K-major
    row_bytes: int = STAGE_K_BYTES
    interleaved: bool = False  # The parts follow each other in one tensor, which has two rows for each of the output's.

    @property
    def parts(self) -> int:
        return len(self.majors)

    @property
    def tile_k(self) -> int:
        return self.row_bytes // self.dtype.itemsize

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def part_shape(self) -> tuple[int, int]:
        return self.rows // self.parts, self.tile_k

    def tensor(self, address: Int32, rows: int, stages: int = 1, part: int = 0) -> cute.Tensor:
        """Returns `rows` rows from `address` on, as (rows, K, stages)."""
        layout = self._layout(rows, part)
        staged = cute.append(layout.outer, cute.make_layout(stages, stride=self.rows * self.tile_k))
        pointer = ptx.shared_pointer(dsl_type(self.dtype), address, 1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), staged)

    def source(self, view: View, shape: tuple[Any, Any, Any], part: int = 0) -> cute.Tensor:
        """Returns the global tensor for a view of (rows, K, groups)."""
        return global_tensor(self.dtype, view, shape, inner=1 if self.majors[part] else 0)

    def tensor_map(self, view: View, shape: tuple[Any, Any, Any], part: int = 0) -> TensorMap:
        op = cpasync.CopyBulkTensorTileG2SMulticastOp() if self.sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        source, layout = self.source(view, shape, part), self._layout(self.part_shape[0], part)
        return TensorMap(*cpasync.make_tiled_tma_atom(op, source, layout, self.part_shape, self.sharers))

    def _layout(self, rows: int, part: int) -> cute.ComposedLayout:
        # In both orders a run of 64 rows is one piece of memory, so a part or a block of rows is an offset.
        kinds, k_major = warpgroup.SmemLayoutAtomKind, self.majors[part]
        atom = warpgroup.make_smem_layout_atom(kinds.K_SW128 if k_major else kinds.MN_SW128, dsl_type(self.dtype))
        return cute.tile_to_shape(atom, (rows, self.tile_k), order=(0, 1) if k_major else (1, 0))


def operand_layouts(spec: TileSpec) -> tuple[OperandLayout, OperandLayout]:
    config, (a_bytes, b_bytes) = spec.config, spec.config.footprint.operand_bytes
    majors = (spec.k_major[1], spec.k_major[-1])[: spec.epilogue.sides]
    b = torch.uint8 if spec.packed else spec.b
    return (
        OperandLayout(spec.a, config.tile_m, config.stages, config.cluster_n, spec.k_major[:1] * spec.a_parts, a_bytes),
        OperandLayout(b, config.tile_n, config.stages, config.cluster_m, majors, b_bytes, spec.interleaved),
    )


@dataclass(frozen=True)
class OperandLoader:
    """Issues one operand's copies. A whole warp calls it."""

    layout: OperandLayout
    maps: tuple[TensorMap, ...]  # one for each part, or one for them all
    views: tuple[View, ...]
    address: Int32
    slice_index: Int32  # this CTA's place among the sharers
    sharer_mask: Int32
    read_once: bool
    listed: tuple[Int64, ...] | None = None  # the addresses of a group's own descriptors, to use instead

    def for_group(self, addresses: list[Int64]) -> "OperandLoader":
        for address in addresses:
            cpasync.fence_tma_desc_acquire(descriptor_at(address))
        return dataclasses.replace(self, listed=tuple(addresses))

    def prefetch_descriptors(self) -> None:
        for tensor_map in self.maps:
            cpasync.prefetch_descriptor(tensor_map.atom)

    def load(self, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        for part in range(len(self.maps)):
            self.load_part(part, row, k, group, stage, barrier)

    def load_part(self, part: int, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        options: dict[str, Any] = {"tma_bar_ptr": barrier}
        if self.layout.sharers > 1:
            options["mcast_mask"] = Int16(self.sharer_mask)
        if self.read_once:
            options["cache_policy"] = Int64(ptx.EVICT_FIRST)
        tensor = part % len(self.maps)
        if self.listed is not None:
            options["tma_desc_ptr"] = descriptor_at(self.listed[tensor])
        destination, source = self._partition(part, row, k, group, stage)
        cute.copy(self.maps[tensor].atom, source, destination, **options)

    def prefetch(self, row: Int32, k: Int32, group: Int32) -> None:
        """Brings a stage's data to the L2."""
        for part, tensor_map in enumerate(self.maps):
            cute.prefetch(tensor_map.atom, self._partition(part, row, k, group, Int32(0))[1])

    def _partition(
        self, part: int, row: Int32, k: Int32, group: Int32, stage: Int32
    ) -> tuple[cute.Tensor, cute.Tensor]:
        layout, tensor_map, view = self.layout, self.maps[part % len(self.maps)], self.views[part % len(self.views)]
        address = self.address + stage * layout.stage_bytes + part * layout.stage_bytes // layout.parts
        sTile = layout.tensor(address, layout.part_shape[0], part=part)[None, None, 0]
        if layout.interleaved:
            row = 2 * row + part * layout.part_shape[0]
        gTile = box(tensor_map, layout.part_shape, row, k, group_coordinate(view, group))
        return cpasync.tma_partition(
            tensor_map.atom,
            self.slice_index if cutlass.const_expr(layout.sharers > 1) else 0,
            cute.make_layout(layout.sharers),
            cute.group_modes(sTile, 0, 2),
            cute.group_modes(gTile, 0, 2),
        )


@dataclass(frozen=True)
class MemberLoader:
    """Has the methods of `OperandLoader`, for a merged matmul: the group says which weight to load."""

    loaders: tuple[Any, ...]

    def prefetch_descriptors(self) -> None:
        for loader in self.loaders:
            loader.prefetch_descriptors()

    @cute.jit
    def load(self, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        for member in cutlass.range_constexpr(len(self.loaders)):
            if group == member:
                self.loaders[member].load(row, k, Int32(0), stage, barrier)

    @cute.jit
    def prefetch(self, row: Int32, k: Int32, group: Int32) -> None:
        for member in cutlass.range_constexpr(len(self.loaders)):
            if group == member:
                self.loaders[member].prefetch(row, k, Int32(0))


def box(tensor_map: TensorMap, shape: tuple[int, int], row: Int32, column: Int32, group: Int32) -> cute.Tensor:
    """Returns the coordinates of a box that starts at any element."""
    shifted = cute.domain_offset((row, column), tensor_map.coordinates[None, None, group])
    return cute.local_tile(shifted, shape, (0, 0))
