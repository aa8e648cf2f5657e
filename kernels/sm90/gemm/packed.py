"""Loads a packed weight, with its scales and zeros, from global to shared memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
import torch
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.gemm.arguments import GemmArguments, View, WeightViews
from cutlass_ops.kernels.gemm.cute.operands import TensorMap, box, global_tensor, group_coordinate, operand_layouts
from cutlass_ops.kernels.gemm.formats.packed import TILE_K, Packed
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec

_DATA = "b"
_Corner = tuple[Int32, Int32]


def format_of(spec: GemmSpec) -> Packed:
    assert spec.packed is not None
    return spec.packed


def table_offset(spec: GemmSpec, name: str, side: int) -> int:
    """Returns where a side's "scales" or "zeros" begin among a stage's scale bytes. Each is `[groups, columns]`."""
    packed = format_of(spec)
    follows = name == "zeros" and packed.group > 0
    within = follows * packed.stage_groups * spec.out_tile_n * packed.scales.itemsize
    return side * spec.config.scale_bytes // spec.epilogue.sides + within


class _Box(NamedTuple):
    """One side's TMA box of a tensor that is copied with no swizzle."""

    dtype: torch.dtype
    shape: tuple[int, int]

    @staticmethod
    def of(spec: GemmSpec, name: str) -> "_Box | None":
        """8-bit weights have none: they are plain bytes, swizzled like any operand."""
        packed = format_of(spec)
        if name == _DATA:
            return (
                _Box(torch.int32, (spec.out_tile_n // packed.block_n, packed.block_words)) if packed.bits == 4 else None
            )
        dtype = packed.tables[name]
        return _Box(torch.uint8 if dtype.itemsize == 1 else dtype, (packed.stage_groups, spec.out_tile_n))

    @property
    def layout(self) -> cute.Layout:
        return cute.make_layout(self.shape, stride=(self.shape[1], 1))


def _tensors(spec: GemmSpec) -> tuple[str, ...]:
    """Returns the fields of a weight's views that a stage has a box of."""
    return _DATA, *format_of(spec).tables


def packed_tensor_maps(spec: GemmSpec, arguments: GemmArguments) -> tuple[TensorMap, ...]:
    """Returns for each weight the maps of its data and of its tables."""
    widths = arguments.widths or [2 * arguments.n if spec.interleaved else arguments.n] * spec.weights
    return tuple(
        _tensor_map(spec, name, getattr(weight, name), Int32(width), arguments)
        for weight, width in zip(arguments.weights, widths, strict=True)
        for name in _tensors(spec)
    )


def _tensor_map(spec: GemmSpec, name: str, view: View, n: Int32, arguments: GemmArguments) -> TensorMap:
    part, k, packed = _Box.of(spec, name), Int32(arguments.k), format_of(spec)
    if part is None:
        return operand_layouts(spec)[1].tensor_map(view, (n, k, arguments.groups))
    if name == _DATA:
        shape = ceil_div(n, packed.block_n), ceil_div(k, TILE_K) * packed.block_words
    else:
        shape = ceil_div(k, packed.group) if packed.group else _dynamic_one(arguments.k), n
    source = global_tensor(part.dtype, view, (*shape, arguments.groups), inner=1)
    return TensorMap(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, part.layout, part.shape))


def _dynamic_one(size: Int64) -> Int32:
    """Returns a 1 that the compiler cannot see, since it drops a dimension that it knows to have one entry."""
    return Int32(size > 0)


@dataclass(frozen=True)
class PackedLoader:
    """Loads a stage of the packed weight of each side, and of its tables. It has the methods of `OperandLoader`."""

    spec: GemmSpec
    maps: tuple[TensorMap, ...]
    sides: tuple[WeightViews, ...]
    data: Int32  # The addresses of the stages.
    tables: Int32

    @staticmethod
    def of_members(spec: GemmSpec, maps: Any, weights: Any, data: Int32, tables: Int32) -> tuple["PackedLoader", ...]:
        """Returns a loader for each member of a merged matmul, and else one."""
        sides = spec.epilogue.sides
        count = sides * len(_tensors(spec))
        return tuple(
            PackedLoader(spec, maps[i * count : (i + 1) * count], weights[i * sides : (i + 1) * sides], data, tables)
            for i in range(spec.members)
        )

    def prefetch_descriptors(self) -> None:
        for tensor_map in self.maps:
            cpasync.prefetch_descriptor(tensor_map.atom)

    def load(self, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        policy = Int64(ptx.EVICT_FIRST if self.spec.config.read_once else ptx.EVICT_NORMAL)
        for atom, destination, source in self._partitions(row, k, group, stage):
            cute.copy(atom, source, destination, tma_bar_ptr=barrier, cache_policy=policy)

    def prefetch(self, row: Int32, k: Int32, group: Int32) -> None:
        for atom, _, source in self._partitions(row, k, group, Int32(0)):
            cute.prefetch(atom, source)

    def _partitions(self, n: Int32, k: Int32, group: Int32, stage: Int32) -> list[tuple[Any, cute.Tensor, cute.Tensor]]:
        maps, partitions = iter(self.maps), []
        for side, weight in enumerate(self.sides):
            # Under an interleaved gate, the sides are adjacent runs of one weight.
            column = 2 * n + side * self.spec.out_tile_n if self.spec.interleaved else n
            for name in _tensors(self.spec):
                tensor_map, (sBox, corner) = next(maps), self._destination(name, side, stage, column, k)
                shape = cute.size(sBox, mode=[0]), cute.size(sBox, mode=[1])
                gBox = box(tensor_map, shape, *corner, group_coordinate(getattr(weight, name), group))
                modes = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
                pair = cpasync.tma_partition(tensor_map.atom, 0, cute.make_layout(1), *modes)
                partitions.append((tensor_map.atom, *pair))
        return partitions

    def _destination(self, name: str, side: int, stage: Int32, n: Int32, k: Int32) -> tuple[cute.Tensor, _Corner]:
        """Returns a box in shared memory, and where it starts in its tensor."""
        spec, part, layout = self.spec, _Box.of(self.spec, name), operand_layouts(self.spec)[1]
        address = self.data + stage * layout.stage_bytes + side * layout.stage_bytes // layout.parts
        if part is None:
            return layout.tensor(address, spec.out_tile_n)[None, None, 0], (n, k)
        packed = format_of(spec)
        corner = divide(n, packed.block_n)[0], k * (packed.block_words // TILE_K)
        if name != _DATA:
            address = self.tables + stage * spec.config.scale_bytes + table_offset(spec, name, side)
            corner = divide(k, packed.group)[0] if packed.group else Int32(0), n
        return cute.make_tensor(ptx.shared_pointer(dsl_type(part.dtype), address, 128), part.layout), corner
