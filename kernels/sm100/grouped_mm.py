"""Launches the stacked forms of `grouped_mm` on Blackwell. As in `scaled_mm`, `fast_accum` has no faster way."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import ABSENT, Form, GemmArguments, Grouping, Side
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.gemm import host
from cutlass_ops.kernels.sm90.gemm.choice import Problem
from cutlass_ops.kernels.sm90.gemm.host import by_row, dtype_of, matrix_view
from cutlass_ops.kernels.sm90.grouped_mm import _from_column
from cutlass_ops.kernels.sm100.gemm import forms
from cutlass_ops.kernels.sm100.gemm.choice import choose, choose_grouped, grouped_specs, specify
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig


def describe(target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool) -> str:
    return f"{choose_grouped(Problem(ceil_div(m, max(groups, 1)), n, k * dtype.itemsize, False)).name}_grouped"


def loses_to_stock(
    target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool
) -> str | None:
    return None


def specs(arch: str) -> list[KernelSpec]:
    return [*grouped_specs(arch, Form.RAGGED_M)]


def launch(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    gather: Tensor | None,
    row_weight: Tensor | None,
    fast_accum: bool,
    config: GemmConfig | None = None,
    blockwise: bool = False,
) -> None:
    """The scales and the bias are `[G, M]` and `[G, N]`, or 1D along a ragged dimension."""
    forms.check_supported(a.dtype, blockwise)
    if a.ndim == 3 and b.ndim == 2:  # Ragged along N, which is the transpose of ragged along M.
        out, a, b, scale_a, scale_b = out.mT, b.mT, a.mT, scale_b, scale_a
    form = Form.BATCHED if a.ndim == 3 else Form.RAGGED_M if b.ndim == 3 else Form.RAGGED_K
    (m, n), k, groups = out.shape[-2:], a.shape[-1], len(b if offs is None else offs)
    if out.numel() == 0 or groups == 0:
        out.zero_()
        return
    if a.shape[-2] == 0:  # Every index of the gather is out of range.
        a, scale_a = a.new_zeros(1, k), None if scale_a is None else scale_a.new_zeros(1)
    if k == 0:
        k, (a, b) = 16, host.with_some_k(a, b)
    host.check_sizes(max(m, a.shape[-2]), n, k)

    weights = [b[..., :n].mT, b[..., n:].mT] if gated else [b.mT]
    k_major = (gather is not None or host.is_k_major(a), host.is_k_major(weights[0]))
    a, weights = host.readable(a, k_major[0]), [host.readable(weight, k_major[1]) for weight in weights]
    sides = tuple(
        Side(matrix_view(weight.mT), _from_column(scale_b, i * n), _from_column(bias, i * n))
        for i, weight in enumerate(weights)
    )

    device = out.get_device()
    target = gpu_target(device)
    each = ceil_div(m, groups) if form == Form.RAGGED_M else m
    problem = Problem(each, n * len(sides), k * a.itemsize, False, groups, len(sides), k_major)
    config = config or (choose(target.sm_count, problem) if form == Form.BATCHED else choose_grouped(problem))
    epilogue = Epilogue(out.dtype, scale_a is not None, dtype_of(bias), activation, gated, None, dtype_of(row_weight))
    spec = specify(
        target.arch, config, a.dtype, b.dtype, epilogue, host.is_aligned_output(out),
        form=form, k_major=k_major, gather=dtype_of(gather),
    )  # fmt: skip

    if form == Form.RAGGED_M:  # The number of tiles is on the device. This many there can be.
        clusters = min(spec.resident_clusters(target.sm_count), spec.tiles(m, n) + min(groups, m) * spec.tiles(1, n))
    else:
        clusters = spec.clusters(target.sm_count, groups * spec.tiles(m, n))
    grouping = () if offs is None else Grouping(by_row(offs), by_row(gather), a.shape[-2], by_row(row_weight))
    arguments = GemmArguments(
        m, n, k, groups, clusters, matrix_view(a), by_row(scale_a), sides, matrix_view(out), ABSENT, 0, grouping
    )
    compiler.launch(spec, device, arguments)
