"""Launches `scaled_mm` on Hopper. An eager call spends its host time here, so the common path is kept short."""

from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import compiler, layout
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.gemm import dense, host
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig

_ABSENT = (0, 0, 0, 0)
_E4M3 = torch.float8_e4m3fn


def describe(
    target: Target, m: int, n: int, k: int, fast_accum: bool, dtype: torch.dtype = _E4M3, blockwise: bool = False
) -> str:
    return dense.describe(target, m, n, k, dtype, fast_accum, blockwise=blockwise)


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
    if dtype == torch.int8 or stock_is_triton:
        return None
    if blockwise and m > 512:
        return "cuBLAS is faster on blockwise scales with more than 512 rows"
    if m >= 4096 and (k >= 8192 or n >= 16384):
        return "at this size both run into the card's power limit, and stock is a few percent faster"
    if m > 256 and k % 32:
        return "stock is faster on many rows that do not start on 32 bytes"
    return None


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
    m, n = out.shape
    k = a.shape[1]
    if m == 0 or n == 0:
        return
    if k == 0:
        k, (a, b) = 16, host.with_some_k(a, b)
        scale_a, scale_b, blockwise = (None, None, False) if blockwise else (scale_a, scale_b, False)
    a_dtype, a_k_major, b_k_major = a.dtype, True, True
    size = a_dtype.itemsize
    a_address, (a_stride, a_step) = a.data_ptr(), a.stride()
    if (a_address | a_stride * size) & 15 or a_step != 1 or a_stride < k:
        a, a_k_major = host.in_best_layout(a)
        a_address, (a_stride, a_step) = a.data_ptr(), a.stride()
    b_address, (b_step, b_stride) = b.data_ptr(), b.stride()
    if (b_address | b_stride * size) & 15 or b_step != 1 or b_stride < k:
        b, b_k_major = host.in_best_layout(b.mT)
        b_address, (b_stride, b_step) = b.data_ptr(), b.stride()

    out_dtype, out_address, out_stride = out.dtype, out.data_ptr(), out.stride(0)
    aligned = not (out_address | (out_stride | n) * out_dtype.itemsize) & 15
    bias_dtype, bias_view = (None, _ABSENT) if bias is None else (bias.dtype, (bias.data_ptr(), 0, bias.stride(-1), 0))
    residual_dtype, residual_view = None, _ABSENT
    if residual is not None:
        residual_dtype, residual_view = residual.dtype, (residual.data_ptr(), residual.stride(0), residual.stride(1), 0)
        aligned = aligned and layout.has_aligned_rows(residual)
    if scale_a is None or scale_b is None or blockwise:
        scaled, scale_a_view, scale_b_view = False, (*host.matrix_view(scale_a),), (*host.matrix_view(scale_b),)
    else:
        scaled = True
        scale_a_view = (scale_a.data_ptr(), 0 if scale_a.numel() == 1 else scale_a.stride(0), 0, 0)
        scale_b_view = (scale_b.data_ptr(), 0, 0 if scale_b.numel() == 1 else scale_b.stride(1), 0)
    zeros: tuple[Any, ...] = ()
    if azp is not None and azp_adj is not None:
        zeros = (azp.data_ptr(), 0 if azp.numel() == 1 else azp.stride(0), 0, 0), host.by_column(azp_adj)

    device = out.get_device()
    terms = (out_dtype, scaled, bias_dtype, activation, False, residual_dtype, None, out_scale is not None, bool(zeros))
    function, clusters = dense.prepare(
        device, m, (n,), k, a_dtype, b.dtype, terms, fast_accum, aligned, config, (a_k_major, b_k_major), blockwise
    )
    arguments = (  # as in GemmArguments
        m, n, k, 1, clusters,
        (a_address, a_stride, a_step, 0), scale_a_view,
        (((b_address, b_step, b_stride, 0), scale_b_view, bias_view),),
        (out_address, out_stride, 1, 0), residual_view, 0 if out_scale is None else out_scale.data_ptr(), (), zeros,
    )  # fmt: skip
    compiler.run(function, device, arguments)
