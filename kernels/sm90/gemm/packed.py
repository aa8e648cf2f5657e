"""Loads a packed weight, with its scales and zeros, from global to shared memory."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass.cute as cute
import torch
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.gemm.arguments import GemmArguments, View
from cutlass_ops.kernels.gemm.cute.operands import OperandLoader, TensorMap, box, global_tensor, operand_layouts
from cutlass_ops.kernels.gemm.cute.spec import WARP_ROWS
from cutlass_ops.kernels.gemm.formats.packed import TILE_K, Packed
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec

BLOCK_WORDS = 256  # 16 columns by 128 of K, in 4 bits


class _Box(NamedTuple):
    """A stage's TMA box of a tensor that is copied with no swizzle."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, int]

    @property
    def layout(self) -> cute.Layout:
        return cute.make_layout(self.shape, stride=(self.shape[1], 1))


def format_of(spec: GemmSpec) -> Packed:
    assert spec.packed is not None
    return spec.packed


def table_offset(spec: GemmSpec, name: str) -> int:
    """Returns where "scales" or "zeros" begin among a stage's scale bytes. Each is `[groups, tile_n]`."""
    packed = format_of(spec)
    follows = name == "zeros" and packed.group > 0
    return follows * packed.stage_groups * spec.config.tile_n * packed.scales.itemsize


def packed_tensor_maps(spec: GemmSpec, arguments: GemmArguments) -> tuple[TensorMap, ...]:
    """Returns the maps of the weight and of its tables. 8-bit weights are plain bytes, swizzled like any operand."""
    packed, weight = format_of(spec), arguments.weights[0]
    n, k = Int32(arguments.n), Int32(arguments.k)
    groups = ceil_div(k, packed.group) if packed.group else _dynamic_one(arguments.k)
    sources: dict[str, tuple[View, Any, Any]] = {
        "words": (weight.b, ceil_div(n, WARP_ROWS), ceil_div(k, TILE_K) * BLOCK_WORDS),
        "scales": (weight.scales, groups, n),
        "zeros": (weight.zeros, groups, n),
    }
    maps = []
    if packed.bits == 8:
        maps.append(operand_layouts(spec)[1].tensor_map(weight.b, (n, k, arguments.groups)))
    for part in _boxes(spec):
        view, rows, columns = sources[part.name]
        source = global_tensor(part.dtype, view, (rows, columns, arguments.groups), inner=1)
        op = cpasync.CopyBulkTensorTileG2SOp()
        maps.append(TensorMap(*cpasync.make_tiled_tma_atom(op, source, part.layout, part.shape)))
    return tuple(maps)


def _dynamic_one(size: Int64) -> Int32:
    """Returns a 1 that the compiler cannot see, since it drops a dimension that it knows to have one entry."""
    return Int32(size > 0)


def _boxes(spec: GemmSpec) -> list[_Box]:
    packed, width = format_of(spec), spec.config.tile_n
    words = [_Box("words", torch.int32, (width // WARP_ROWS, BLOCK_WORDS))] * (packed.bits == 4)
    return words + [_Box(name, dtype, (packed.stage_groups, width)) for name, dtype in packed.tables.items()]


@dataclass(frozen=True)
class PackedLoader:
    """Loads a stage of the packed weight and of its tables. It has the methods of `OperandLoader`."""

    spec: GemmSpec
    plain: OperandLoader  # has all the tensor maps, and the address of the weight's stages
    tables: Int32

    def prefetch_descriptors(self) -> None:
        self.plain.prefetch_descriptors()

    def load(self, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        if format_of(self.spec).bits == 8:
            self._bytes().load(row, k, group, stage, barrier)
        policy = Int64(ptx.EVICT_FIRST if self.plain.read_once else ptx.EVICT_NORMAL)
        for atom, destination, source in self._partitions(row, k, stage):
            cute.copy(atom, source, destination, tma_bar_ptr=barrier, cache_policy=policy)

    def prefetch(self, row: Int32, k: Int32, group: Int32) -> None:
        if format_of(self.spec).bits == 8:
            self._bytes().prefetch(row, k, group)
        for atom, _, source in self._partitions(row, k, Int32(0)):
            cute.prefetch(atom, source)

    def _bytes(self) -> OperandLoader:
        return replace(self.plain, maps=self.plain.maps[:1])

    def _partitions(self, n: Int32, k: Int32, stage: Int32) -> list[tuple[cute.CopyAtom, cute.Tensor, cute.Tensor]]:
        packed, boxes, partitions = format_of(self.spec), _boxes(self.spec), []
        for part, tensor_map in zip(boxes, self.plain.maps[packed.bits == 8 :], strict=True):
            if part.name == "words":
                address = self.plain.address + stage * self.plain.layout.stage_bytes
                corner = divide(n, WARP_ROWS)[0], k * (BLOCK_WORDS // TILE_K)
            else:
                address = self.tables + stage * self.spec.config.scale_bytes + table_offset(self.spec, part.name)
                corner = divide(k, packed.group)[0] if packed.group else Int32(0), n
            sBox = cute.make_tensor(ptx.shared_pointer(dsl_type(part.dtype), address, 128), part.layout)
            gBox = box(tensor_map, part.shape, *corner, Int32(0))
            modes = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
            partitions.append(
                (tensor_map.atom, *cpasync.tma_partition(tensor_map.atom, 0, cute.make_layout(1), *modes))
            )
        return partitions
