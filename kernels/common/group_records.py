"""The table that describes a list of matmuls, inside a kernel."""

import torch
from cutlass import Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import RECORD_BYTES, TENSOR_MAP_BYTES, GemmArguments, Record, Side, View


def record_address(table: Int64, group: Int32) -> Int64:
    return table + Int64(group) * RECORD_BYTES


def tensor_map_address(table: Int64, group: Int32, index: int) -> Int64:
    return record_address(table, group) + (1 + index) * TENSOR_MAP_BYTES


def read_record(table: Int64, group: Int32) -> Record:
    """Only the fields that are used are loaded."""
    return Record(*(ptx.load(torch.int64, record_address(table, group) + 8 * i) for i in range(len(Record._fields))))


def record_sizes(record: Record) -> tuple[Int32, Int32, Int32]:
    return Int32(record.m_n), Int32(record.m_n >> 32), Int32(record.k_a_stride)


def record_arguments(record: Record, b: torch.dtype, k_major: tuple[bool, ...], epilogue: Epilogue) -> GemmArguments:
    """The group as a matmul of its own. Blockwise scales stay whole: a second side may begin within a block."""
    m, n, k = record_sizes(record)
    zero, one = Int64(0), Int64(1)
    a_stride, (b_stride, out_stride) = record.k_a_stride >> 32, _halves(record.b_stride_out_stride)
    scale_a_stride, scale_b_stride = _halves(record.scale_strides)
    scale_a_k_stride, scale_b_k_stride = _halves(record.scale_k_strides)
    first = Side(
        View(record.b, *((one, b_stride) if k_major[1] else (b_stride, one)), zero),
        View(record.scale_b, scale_b_k_stride, scale_b_stride, zero),
        View(record.bias, zero, record.bias_stride, zero),
    )
    dtypes = b, torch.float32, epilogue.bias or torch.float32
    second = Side(*(view._replace(address=view.at(dtype, 0, n, 0)) for view, dtype in zip(first, dtypes, strict=True)))
    if not epilogue.scaled:
        second = second._replace(scale=first.scale)
    return GemmArguments(
        m,
        n,
        k,
        groups=one,
        a=View(record.a, *((a_stride, one) if k_major[0] else (one, a_stride)), zero),
        scale_a=View(record.scale_a, scale_a_stride, scale_a_k_stride, zero),
        sides=(first, second)[: epilogue.sides],
        out=View(record.out, out_stride, one, zero),
    )


def _halves(word: Int64) -> tuple[Int64, Int64]:
    return Int64(Int32(word)), word >> 32
