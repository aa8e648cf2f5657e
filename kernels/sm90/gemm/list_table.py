"""The kernel that writes a list's table: each group's record, and tensor maps for its operands.

The records arrive as kernel parameters, which a CUDA graph keeps by value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.gemm_arguments import TENSOR_MAP_BYTES, GemmArguments, Record, View
from cutlass_ops.kernels.common.group_records import record_address, record_arguments, tensor_map_address
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.sm90.gemm.config import GemmSpec
from cutlass_ops.kernels.sm90.gemm.operands import OperandLayout, operand_layouts, transposed


class TableArguments(NamedTuple):
    table: Any  # the address of the first of these records
    count: Any
    records: Any  # the address of `capacity` of them in the host's memory, read before the launch returns


class TableWriter:
    """One warp for each group."""

    def __init__(self, spec: GemmSpec, capacity: int) -> None:
        self.spec = spec
        self.capacity = capacity

    def example_arguments(self) -> TableArguments:
        return TableArguments(0, 0, 0)

    @cute.jit
    def __call__(self, arguments: TableArguments, stream: CUstream) -> None:
        name_kernel(self.kernel, "list_table")
        self.kernel(arguments.table, self._read(arguments.records), self._templates(arguments.table)).launch(
            grid=(Int32(arguments.count), 1, 1),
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
        record = Record(*self._pick(records, group))
        self._draft(record, templates)
        cute.arch.sync_warp()
        cute.arch.griddepcontrol_wait()  # The kernel before may still be using this memory.
        self._publish(record, table, group)

    def _read(self, address: Int64) -> tuple[Record, ...]:
        fields = len(Record._fields)
        pointer = cute.make_ptr(Int64, address, cutlass.AddressSpace.generic, assumed_align=8)
        words = cute.make_tensor(pointer, cute.make_layout(fields * self.capacity))
        return tuple(Record(*(words[group * fields + i] for i in range(fields))) for group in range(self.capacity))

    def _pick(self, records: Sequence[Record], index: Int32) -> Any:
        """Parameters cannot be indexed, so this is a search by branches."""
        if len(records) == 1:
            return list(records[0])
        half = len(records) // 2
        return cutlass.if_generate(
            index < half,
            lambda: self._pick(records[:half], index),
            lambda: self._pick(records[half:], index - half),
            return_types=[Int64] * len(Record._fields),
        )

    def _templates(self, address: Int64) -> tuple[cute.CopyAtom, ...]:
        """Tensor maps with the right boxes. Their addresses, sizes and strides are all replaced."""
        size = Int64(1024) + (address & 1)  # The compiler drops a dimension that it knows to have one entry.
        layouts = operand_layouts(self.spec)
        return tuple(layout.tensor_map(View(address, size, size, size), (size, size, size)).atom for layout in layouts)

    def _operands(self, group: GemmArguments) -> list[tuple[int, OperandLayout, View, Int32]]:
        a, b = operand_layouts(self.spec)
        return [(0, a, group.a, group.m), *((1, b, transposed(side.b), group.n) for side in group.sides)]

    def _draft(self, record: Record, templates: Any) -> None:
        group = record_arguments(record, self.spec.b, self.spec.k_major, self.spec.epilogue)
        for index, (template, layout, view, rows) in enumerate(self._operands(group)):
            shape = (cutlass.max(rows, 1), cutlass.max(group.k, 1), 1)
            with cute.arch.elect_one():
                cpasync.copy_tensormap(templates[template], _draft_at(index))
            cute.arch.sync_warp()
            cpasync.update_tma_descriptor(templates[template], layout.source(view, shape), _draft_at(index))

    def _publish(self, record: Record, table: Int64, group: Int32) -> None:
        for i, field in enumerate(record):
            ptx.store_global(record_address(table, group) + 8 * i, [Int32(field), Int32(field >> 32)])
        for index in range(1 + self.spec.epilogue.sides):
            address = ptx.global_pointer(Int64, tensor_map_address(table, group, index), TENSOR_MAP_BYTES)
            cpasync.cp_fence_tma_desc_release(address, _draft_at(index))


def _draft_at(index: int) -> cute.Pointer:
    return ptx.shared_pointer(Int64, ptx.shared_base() + index * TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
