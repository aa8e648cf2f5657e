"""Launches `grouped_mm` on lists on Hopper: a small kernel writes a table of the groups, then one matmul walks it."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import RECORD_BYTES, Form, GemmArguments, Grouping, Record, Side, View
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import gpu_target
from cutlass_ops.kernels.sm90.gemm import host
from cutlass_ops.kernels.sm90.gemm.choice import Problem
from cutlass_ops.kernels.sm90.gemm.config import Blockwise, GemmSpec
from cutlass_ops.kernels.sm90.grouped_mm import grouped_spec

CAPACITIES = (8, 32, 128)  # records a launch; parameters are limited to 32 KiB, and large ones are slow


def launch(
    outs: Sequence[Tensor],
    a_list: Sequence[Tensor],
    b_list: Sequence[Tensor],
    scales_a: Sequence[Tensor] | None,
    scales_b: Sequence[Tensor] | None,
    biases: Sequence[Tensor] | None,
    activation: str | None,
    gated: bool,
    fast_accum: bool,
    config: Any = None,
    blockwise: bool = False,
    specifier: Callable[..., Any] = grouped_spec,
) -> None:
    """The scales and biases are 1D, or the scales are blocks. `specifier` may be another architecture's."""
    groups = [i for i, out in enumerate(outs) if out.numel()]
    if not groups:
        return
    # One kernel has one layout for each operand. That of the largest is taken, and any that differ are copied.
    largest_a, largest_b = (max((each[i] for i in groups), key=Tensor.numel) for each in (a_list, b_list))
    odd_gate = gated and any(outs[i].shape[1] % 8 for i in groups)  # An N-major second side would be misaligned.
    k_major = (host.is_k_major(largest_a), odd_gate or host.is_k_major(largest_b.mT))
    operands = [(_readable(a_list[i], k_major[0]), _readable(b_list[i].mT, k_major[1])) for i in groups]
    vectors = [
        [None if each is None else _narrow_stride(each[i]) for each in (scales_a, scales_b, biases)] for i in groups
    ]
    results = [out if (out := outs[i]).stride(0) < host.MAX_STRIDE else torch.empty_like(out) for i in groups]

    a, b, out = a_list[0], b_list[0], outs[0]
    scaled = scales_a is not None and not blockwise
    epilogue = Epilogue(out.dtype, scaled, biases[0].dtype if biases else None, activation, gated)
    promote = host.promotes(a.dtype, fast_accum)
    rows = ceil_div(sum(len(result) for result in results), len(results))
    problem = Problem(
        rows, largest_b.shape[1], len(largest_b) * b.itemsize, promote, len(groups), epilogue.sides, k_major
    )
    aligned = all(map(host.is_aligned_output, results))
    blocks = Blockwise.of_one_weight(gated, (result.shape[1] for result in results)) if blockwise else None
    device = out.get_device()
    target = gpu_target(device)
    spec = specifier(target, problem, config, a.dtype, b.dtype, epilogue, aligned, Form.LIST, None, blocks)

    table = torch.empty(len(groups) * RECORD_BYTES, dtype=torch.uint8, device=out.device)
    records = [
        _record(k_major, result, *pair, *rest) for result, pair, rest in zip(results, operands, vectors, strict=True)
    ]
    _write_table(spec, device, table.data_ptr(), records)
    tiles = sum(spec.tiles(*result.shape) for result in results)
    clusters = min(spec.resident_clusters(target.sm_count), tiles)
    unused = View(table.data_ptr(), 256, 256)  # The launch makes tensor maps, and these only have to be valid.
    sides = (Side(unused),) * epilogue.sides
    grouping = Grouping(table=table.data_ptr())
    compiler.launch(
        spec, device, GemmArguments(256, 256, 256, len(groups), clusters, unused, sides=sides, grouping=grouping)
    )
    for i, result in zip(groups, results, strict=True):
        if result is not outs[i]:
            outs[i].copy_(result)


def _write_table(spec: GemmSpec, device: int, table: int, records: list[Record]) -> None:
    capacity = next((size for size in CAPACITIES if size >= len(records)), CAPACITIES[-1])
    for first in range(0, len(records), capacity):
        part = records[first : first + capacity]
        words = array("q", [field for record in part + [Record()] * (capacity - len(part)) for field in record])
        arguments = (table + first * RECORD_BYTES, len(part), words.buffer_info()[0])
        compiler.launch(spec.table(capacity), device, arguments)


def _readable(operand: Tensor, k_major: bool) -> Tensor:
    if operand.shape[1] == 0:  # A tensor map cannot be empty.
        operand = operand.new_zeros(len(operand), 16)
    return host.readable(operand, k_major)


def _narrow_stride(vector: Tensor) -> Tensor:
    if vector.numel() == 0:  # The blocks of an empty K, which is run as one step of zeros.
        return vector.new_zeros(()).expand(2, 2)
    return vector if max(vector.stride()) < host.MAX_STRIDE else vector.clone(memory_format=torch.contiguous_format)


def _record(k_major: tuple[bool, bool], out: Tensor, a: Tensor, b: Tensor, *vectors: Tensor | None) -> Record:
    """`a` and `b` are both `[rows, K]`."""
    (m, n), k = out.shape, a.shape[1]
    host.check_sizes(m, n, k)
    a_stride, b_stride = (_outer_stride(operand, major) for operand, major in zip((a, b), k_major, strict=True))
    scale_a, scale_b = host.scale_views(vectors[0], vectors[1], vectors[0] is not None and vectors[0].ndim == 2)
    pairs = (
        (m, n), (k, a_stride), (b_stride, out.stride(0)), (scale_a.row_stride, scale_b.column_stride),
        (scale_a.column_stride, scale_b.row_stride), (host.by_column(vectors[2]).column_stride, 0),
    )  # fmt: skip
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (a, b, out, *vectors))
    return Record(*(low | high << 32 for low, high in pairs), *addresses)


def _outer_stride(operand: Tensor, k_major: bool) -> int:
    outer = 0 if k_major else 1
    return operand.stride(outer) if operand.shape[outer] > 1 else 0
