"""Launches `grouped_mm` on lists on Blackwell, with Hopper's table of the groups and the kernel that writes it."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import RECORD_BYTES, Form, GemmArguments, Grouping, Record, Side, View
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import gpu_target
from cutlass_ops.kernels.sm90.gemm import host
from cutlass_ops.kernels.sm90.gemm.choice import Problem
from cutlass_ops.kernels.sm90.grouped_mm_list import _CAPACITIES, _narrow_stride, _readable, _record
from cutlass_ops.kernels.sm100.gemm import forms
from cutlass_ops.kernels.sm100.gemm.choice import choose_grouped, grouped_specs, specify
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig, GemmSpec


def specs(arch: str) -> list[KernelSpec]:
    return [spec for gemm in grouped_specs(arch, Form.LIST) for spec in (gemm, gemm.table(_CAPACITIES[0]))]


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
    config: GemmConfig | None = None,
    blockwise: bool = False,
) -> None:
    """The scales and biases are 1D."""
    groups = [i for i, out in enumerate(outs) if out.numel()]
    if not groups:
        return
    a, b, out = a_list[0], b_list[0], outs[0]
    forms.check_supported(a.dtype, blockwise)
    # One kernel has one layout for each operand. That of the largest is taken, and any that differ are copied.
    largest_a, largest_b = (max((each[i] for i in groups), key=Tensor.numel) for each in (a_list, b_list))
    odd_gate = gated and any(outs[i].shape[1] % 8 for i in groups)  # An N-major second side would be misaligned.
    k_major = (host.is_k_major(largest_a), odd_gate or host.is_k_major(largest_b.mT))
    results = [outs[i] if outs[i].stride(0) < host.MAX_SIZE else torch.empty_like(outs[i]) for i in groups]
    tensors = [  # Any copies among them must live until the launch.
        (result, _readable(a_list[i], k_major[0]), _readable(b_list[i].mT, k_major[1]))
        for i, result in zip(groups, results, strict=True)
    ]
    vectors = [
        [None if each is None else _narrow_stride(each[i]) for each in (scales_a, scales_b, biases)] for i in groups
    ]
    records = [_record(k_major, *matrices, *rest) for matrices, rest in zip(tensors, vectors, strict=True)]

    device = out.get_device()
    target = gpu_target(device)
    epilogue = Epilogue(out.dtype, scales_a is not None, biases[0].dtype if biases else None, activation, gated)
    rows = ceil_div(sum(len(result) for result in results), len(results))
    problem = Problem(rows, largest_b.shape[1], len(largest_b) * b.itemsize, False, k_major=k_major, sides=1 + gated)
    config, aligned = config or choose_grouped(problem), all(map(host.is_aligned_output, results))
    spec = specify(target.arch, config, a.dtype, b.dtype, epilogue, aligned, form=Form.LIST, k_major=k_major)

    table = torch.empty(len(groups) * RECORD_BYTES, dtype=torch.uint8, device=out.device)
    _write_table(spec, device, table.data_ptr(), records)
    clusters = min(spec.resident_clusters(target.sm_count), sum(spec.tiles(*result.shape) for result in results))
    unused = View(table.data_ptr(), 256, 256)  # The launch makes tensor maps, and these only have to be valid.
    sides, grouping = (Side(unused),) * epilogue.sides, Grouping(table=table.data_ptr())
    arguments = GemmArguments(256, 256, 256, len(groups), clusters, unused, sides=sides, grouping=grouping)
    compiler.launch(spec, device, arguments)
    for i, result in zip(groups, results, strict=True):
        if result is not outs[i]:
            outs[i].copy_(result)


def _write_table(spec: GemmSpec, device: int, table: int, records: list[Record]) -> None:
    capacity = next((size for size in _CAPACITIES if size >= len(records)), _CAPACITIES[-1])
    for first in range(0, len(records), capacity):
        part = records[first : first + capacity]
        words = array("q", [field for record in part + [Record()] * (capacity - len(part)) for field in record])
        compiler.launch(spec.table(capacity), device, (table + first * RECORD_BYTES, len(part), words.buffer_info()[0]))
