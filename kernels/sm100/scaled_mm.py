"""Launches `scaled_mm` on Blackwell. The tensor cores sum FP8 products in full, so `fast_accum` has no faster way."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import ABSENT, GemmArguments, Side, View
from cutlass_ops.kernels.runtime import compiler, layout
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.gemm import host
from cutlass_ops.kernels.sm90.gemm.choice import Problem
from cutlass_ops.kernels.sm90.gemm.host import by_column, dtype_of, matrix_view
from cutlass_ops.kernels.sm100.gemm import forms
from cutlass_ops.kernels.sm100.gemm.choice import choose, dense_configs, spec_for, specify
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig

_E4M3 = torch.float8_e4m3fn


def describe(
    target: Target, m: int, n: int, k: int, fast_accum: bool, dtype: torch.dtype = _E4M3, blockwise: bool = False
) -> str:
    forms.check_supported(dtype, blockwise)
    return choose(target.sm_count, Problem(max(m, 1), max(n, 1), k * dtype.itemsize, False)).name


def loses_to_stock(
    target: Target,
    m: int,
    n: int,
    k: int,
    fast_accum: bool,
    rowwise: bool,
    dtype: torch.dtype = _E4M3,
    blockwise: bool = False,
    stock_is_triton: bool = False,
) -> str | None:
    forms.check_supported(dtype, blockwise)
    return None


def specs(arch: str) -> list[KernelSpec]:
    return [specify(arch, config, _E4M3, _E4M3, Epilogue(torch.bfloat16, True), True) for config in dense_configs()]


def launch(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    fast_accum: bool,
    config: GemmConfig | None = None,
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
    blockwise: bool = False,
) -> None:
    """`out` is `[M, N]` with contiguous rows. 16-bit operands have no scales. `config` overrides the choice of one."""
    forms.check_supported(a.dtype if azp is None and azp_adj is None else torch.int8, blockwise)
    if out.numel() == 0:
        return
    if a.shape[1] == 0:
        a, b = host.with_some_k(a, b)
    (m, n), k = out.shape, a.shape[1]
    host.check_sizes(m, n, k)
    (a, a_k_major), (weight, b_k_major) = host.in_best_layout(a), host.in_best_layout(b.mT)

    device, k_major = out.get_device(), (a_k_major, b_k_major)
    target = gpu_target(device)
    problem = Problem(m, n, k * a.itemsize, False, k_major=k_major)
    terms = dtype_of(bias), activation, False, dtype_of(residual), None, out_scale is not None
    epilogue = Epilogue(out.dtype, scale_a is not None, *terms)
    aligned = host.is_aligned_output(out) and (residual is None or layout.has_aligned_rows(residual))
    spec = spec_for(target, problem, config, a.dtype, b.dtype, epilogue, aligned)

    bias_view = by_column(bias if bias is None or bias.ndim == 1 else bias[0])
    arguments = GemmArguments(
        m, n, k, 1, spec.clusters(target.sm_count, spec.tiles(m, n)), matrix_view(a), _scale_view(scale_a, 0),
        (Side(matrix_view(weight.mT), _scale_view(scale_b, 1), bias_view),),
        matrix_view(out), matrix_view(residual), 0 if out_scale is None else out_scale.data_ptr(),
    )  # fmt: skip
    compiler.launch(spec, device, arguments)


def _scale_view(scale: Tensor | None, axis: int) -> View:
    """Of one value, or of a matrix that varies along `axis` alone."""
    if scale is None:
        return ABSENT
    stride = 0 if scale.numel() == 1 else scale.stride(axis)
    return View(scale.data_ptr(), 0, stride) if axis else View(scale.data_ptr(), stride)
