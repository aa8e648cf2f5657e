"""Launches the stacked forms of `grouped_mm` on Hopper."""

import functools

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import ABSENT, Form, GemmArguments, Grouping, Side, View
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.gemm import host
from cutlass_ops.kernels.sm90.gemm.choice import Problem, choose, choose_grouped
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, GemmSpec
from cutlass_ops.kernels.sm90.gemm.host import by_column, by_row, dtype_of, matrix_view


def describe(target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool) -> str:
    promote = dtype.itemsize == 1 and not fast_accum
    return f"{choose_grouped(Problem(ceil_div(m, max(groups, 1)), n, k * dtype.itemsize, promote)).name}_grouped"


def loses_to_stock(
    target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool
) -> str | None:
    return None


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
) -> None:
    """The scales and the bias are `[G, M]` and `[G, N]`, or 1D along a ragged dimension."""
    if a.ndim == 3 and b.ndim == 2:  # Ragged along N, which is the transpose of ragged along M.
        out, a, b, scale_a, scale_b = out.mT, b.mT, a.mT, scale_b, scale_a
    form = Form.BATCHED if a.ndim == 3 else Form.RAGGED_M if b.ndim == 3 else Form.RAGGED_K
    (m, n), k, groups = out.shape[-2:], a.shape[-1], len(b if offs is None else offs)
    if out.numel() == 0:
        return
    if groups == 0:
        out.zero_()
        return
    if a.shape[-2] == 0:  # Every index of the gather is out of range.
        a, scale_a = a.new_zeros(1, k), None if scale_a is None else scale_a.new_zeros(1)
    if k == 0:  # A tensor map cannot be empty.
        k, a, b = 16, a.new_zeros(*a.shape[:-1], 16), b.new_zeros(*b.shape[:-2], b.shape[-1], 16).mT
    host.check_sizes(max(m, a.shape[-2]), n, k)

    halves = [slice(0, n), slice(n, None)] if gated else None
    weights = [b[..., half].mT for half in halves] if halves else [b.mT]
    k_major = (gather is not None or host.is_k_major(a), host.is_k_major(weights[0]))
    a, weights = host.readable(a, k_major[0]), [host.readable(weight, k_major[1]) for weight in weights]
    sides = tuple(
        Side(matrix_view(weight.mT), *(_from_column(vector, index * n) for vector in (scale_b, bias)))
        for index, weight in enumerate(weights)
    )

    device = out.get_device()
    epilogue = Epilogue(out.dtype, scale_a is not None, dtype_of(bias), activation, gated, None, dtype_of(row_weight))
    each = ceil_div(m, groups) if form == Form.RAGGED_M else m
    depth = ceil_div(k, groups) if form == Form.RAGGED_K else k
    promote = a.itemsize == 1 and not fast_accum
    problem = Problem(each, n * len(sides), depth * a.itemsize, promote, groups, len(sides), k_major)
    sm_count = gpu_target(device).sm_count
    config = config or _choose(sm_count, problem, form, gather is not None, row_weight is not None)
    aligned = config.store_buffers > 0 and host.is_aligned_output(out)
    spec = GemmSpec(config, a.dtype, b.dtype, epilogue, promote, aligned, form, k_major, dtype_of(gather))

    if form == Form.RAGGED_M:  # The number of tiles is on the device. This many there can be.
        clusters = min(spec.resident_clusters(sm_count), spec.tiles(m, n) + min(groups, m) * spec.tiles(1, n))
    else:
        clusters = spec.clusters(sm_count, groups * spec.tiles(m, n))
    grouping = () if offs is None else Grouping(by_row(offs), by_row(gather), a.shape[-2], by_row(row_weight))
    arguments = GemmArguments(
        m, n, k, groups, clusters, matrix_view(a), by_row(scale_a), sides, matrix_view(out), ABSENT, 0, grouping
    )
    compiler.launch(spec, device, arguments)


@functools.lru_cache(maxsize=1024)
def _choose(sm_count: int, problem: Problem, form: Form, gathers: bool, row_weights: bool) -> GemmConfig:
    return choose(sm_count, problem) if form == Form.BATCHED else choose_grouped(problem, gathers, row_weights)


def _from_column(vector: Tensor | None, column: int) -> View:
    view = by_column(vector)
    return view if vector is None else view._replace(address=view.at(vector.dtype, 0, column, 0))
