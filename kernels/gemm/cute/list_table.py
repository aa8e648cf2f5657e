"""Writes and reads a list's table inside kernels.

The records arrive as parameters of the kernel that writes it, which a CUDA graph keeps by value.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.gemm.arguments import GemmArguments, View
from cutlass_ops.kernels.gemm.cute.operands import OperandLayout, operand_layouts
from cutlass_ops.kernels.gemm.cute.records import (
    FIELD_BYTES,
    RECORD_BYTES,
    TENSOR_MAP_BYTES,
    from_record,
    record_length,
)
from cutlass_ops.kernels.gemm.cute.spec import TileSpec


def record_address(table: Int64, group: Int32) -> Int64:
    return table + Int64(group) * RECORD_BYTES


def tensor_map_address(table: Int64, group: Int32, index: int) -> Int64:
    return record_address(table, group) + FIELD_BYTES + index * TENSOR_MAP_BYTES


def read_sizes(table: Int64, group: Int32) -> tuple[Int32, ...]:
    return tuple(ptx.load(torch.int32, record_address(table, group) + 8 * i) for i in range(3))


def read_group(spec: TileSpec, table: Int64, group: Int32) -> GemmArguments:
    """Returns a group's arguments. Only the fields that are used are loaded."""
    words = [ptx.load(torch.int64, record_address(table, group) + 8 * i) for i in range(record_length(spec))]
    return from_record(spec, words, Int64)


class TableWriter:
    """One warp for each group."""

    def __init__(self, spec: TileSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(self, arguments: tuple[Int64, Int64, Any], stream: CUstream) -> None:
        table, count, records = arguments
        name_kernel(self.kernel, "list_table")
        self.kernel(table, records, self._templates(table)).launch(
            grid=(Int32(count), 1, 1),
            block=(32, 1, 1),
            smem=3 * TENSOR_MAP_BYTES,
            preferred_smem_carveout=100,  # as in the kernel that starts beside it
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, table: Int64, records: Any, templates: Any) -> None:
        group = cute.arch.block_idx()[0]
        cute.arch.griddepcontrol_launch_dependents()
        record = tuple(self._pick(records, group))
        self._draft(record, templates)
        cute.arch.sync_warp()
        cute.arch.griddepcontrol_wait()  # The kernel before may still be using this memory.
        self._publish(record, table, group)

    def _pick(self, records: Sequence[Any], index: Int32) -> Any:
        """Parameters cannot be indexed, so this is a search by branches."""
        if len(records) == 1:
            return list(records[0])
        half = len(records) // 2
        return cutlass.if_generate(
            index < half,
            lambda: self._pick(records[:half], index),
            lambda: self._pick(records[half:], index - half),
            return_types=[Int64] * len(records[0]),
        )

    def _templates(self, address: Int64) -> tuple[cute.CopyAtom, ...]:
        """Returns tensor maps with the right boxes. Their addresses, sizes and strides are all replaced."""
        size = Int64(1024) + (address & 1)  # The compiler drops a dimension that it knows to have one entry.
        layouts = operand_layouts(self.spec)
        return tuple(layout.tensor_map(View(address, size, size, size), (size, size, size)).atom for layout in layouts)

    def _operands(self, group: GemmArguments) -> list[tuple[int, OperandLayout, View, Int32]]:
        a, b = operand_layouts(self.spec)
        return [(0, a, group.a, group.m), *((1, b, weight.b, group.n) for weight in group.weights)]

    def _draft(self, record: Sequence[Int64], templates: Any) -> None:
        group = from_record(self.spec, record, Int64)
        for index, (template, layout, view, rows) in enumerate(self._operands(group)):
            shape = (cutlass.max(Int32(rows), 1), cutlass.max(Int32(group.k), 1), 1)
            with cute.arch.elect_one():
                cpasync.copy_tensormap(templates[template], _draft_at(index))
            cute.arch.sync_warp()
            cpasync.update_tma_descriptor(templates[template], layout.source(view, shape), _draft_at(index))

    def _publish(self, record: Sequence[Int64], table: Int64, group: Int32) -> None:
        for i, field in enumerate(record):
            ptx.store_global(record_address(table, group) + 8 * i, [Int32(field), Int32(field >> 32)])
        for index in range(1 + self.spec.epilogue.sides):
            address = ptx.global_pointer(Int64, tensor_map_address(table, group, index), TENSOR_MAP_BYTES)
            cpasync.cp_fence_tma_desc_release(address, _draft_at(index))


def _draft_at(index: int) -> cute.Pointer:
    return ptx.shared_pointer(Int64, ptx.shared_base() + index * TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
