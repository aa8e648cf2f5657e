"""Launches `scaled_mm` on Hopper. An eager call spends its host time here, so the common path is kept short."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.runtime import compiler, layout
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.gemm.choice import Problem, choose
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, GemmSpec
from cutlass_ops.kernels.sm90.gemm.host import check_sizes

_ABSENT = (0, 0, 0, 0)


def describe(target: Target, m: int, n: int, k: int, fast_accum: bool) -> str:
    return choose(target.sm_count, Problem(max(m, 1), max(n, 1), k, not fast_accum)).name


def loses_to_stock(target: Target, m: int, n: int, k: int, fast_accum: bool, rowwise: bool) -> str | None:
    return None


def launch(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    fast_accum: bool,
    config: GemmConfig | None = None,
) -> None:
    """`out` is `[M, N]` with contiguous rows. `config` overrides the choice of one."""
    m, n = out.shape
    k = a.shape[1]
    if m == 0 or n == 0:
        return
    if k == 0:  # A tensor map cannot be empty.
        k, a, b = 16, a.new_zeros(m, 16), b.new_zeros(n, 16).t()
    a_address, (a_stride, a_step) = a.data_ptr(), a.stride()
    if (a_address | a_stride) & 15 or a_step != 1 or a_stride < k:
        a = layout.copy_with_aligned_rows(a)
        a_address, a_stride = a.data_ptr(), a.stride(0)
    b_address, (b_step, b_stride) = b.data_ptr(), b.stride()
    if (b_address | b_stride) & 15 or b_step != 1 or b_stride < k:
        b = layout.copy_with_aligned_rows(b.t())
        b_address, b_stride = b.data_ptr(), b.stride(0)

    out_dtype, out_address, out_stride = out.dtype, out.data_ptr(), out.stride(0)
    aligned = not (out_address | (out_stride | n) * out_dtype.itemsize) & 15
    bias_dtype, bias_view = (None, _ABSENT) if bias is None else (bias.dtype, (bias.data_ptr(), 0, bias.stride(-1), 0))
    residual_dtype, residual_view = None, _ABSENT
    if residual is not None:
        residual_dtype, residual_view = residual.dtype, (residual.data_ptr(), residual.stride(0), residual.stride(1), 0)
        aligned = aligned and layout.has_aligned_rows(residual)

    device = out.get_device()
    terms = (out_dtype, True, bias_dtype, activation, False, residual_dtype, None, out_scale is not None)
    function, clusters = _prepare(device, m, n, k, a.dtype, b.dtype, terms, not fast_accum, aligned, config)
    scale_a_view = (scale_a.data_ptr(), 0 if scale_a.numel() == 1 else scale_a.stride(0), 0, 0)
    scale_b_view = (scale_b.data_ptr(), 0, 0 if scale_b.numel() == 1 else scale_b.stride(1), 0)
    arguments = (  # as in GemmArguments
        m, n, k, 1, clusters,
        (a_address, a_stride, 1, 0), scale_a_view,
        (((b_address, 1, b_stride, 0), scale_b_view, bias_view),),
        (out_address, out_stride, 1, 0), residual_view, 0 if out_scale is None else out_scale.data_ptr(), (),
    )  # fmt: skip
    compiler.run(function, device, arguments)


@functools.lru_cache(maxsize=4096)
def _prepare(
    device: int,
    m: int,
    n: int,
    k: int,
    a: torch.dtype,
    b: torch.dtype,
    terms: tuple[Any, ...],
    promote: bool,
    aligned: bool,
    config: GemmConfig | None,
) -> tuple[Callable[..., None], int]:
    check_sizes(m, n, k)
    sm_count = gpu_target(device).sm_count
    config = config or choose(sm_count, Problem(m, n, k, promote))
    spec = GemmSpec(config, a, b, Epilogue(*terms), promote, aligned and config.store_buffers > 0)
    return compiler.load(spec), spec.clusters(sm_count, spec.tiles(m, n))
