"""Launches `scaled_mm` in Triton. Before sm89, FP8 operands are widened to fp16 in registers."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import ABSENT, Side, View
from cutlass_ops.kernels.portable.gemm import host
from cutlass_ops.kernels.portable.gemm.arguments import Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.spec import Config, Spec, Variant
from cutlass_ops.kernels.runtime.target import Target, capability
from cutlass_ops.kernels.sm90.gemm.host import by_column, check_sizes, dtype_of, matrix_view

_E4M3 = torch.float8_e4m3fn


def describe(
    target: Target, m: int, n: int, k: int, fast_accum: bool, dtype: torch.dtype = _E4M3, blockwise: bool = False
) -> str:
    variant = Variant(dtype, dtype, Epilogue(torch.bfloat16), fast_accum=fast_accum, blockwise=blockwise)
    return host.describe(target, variant, m, n, k)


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
    if blockwise and not stock_is_triton and target.arch != "sm90":  # cuBLAS has these scales for Hopper alone.
        return None
    return unless_stock_lacks(target, dtype)


def unless_stock_lacks(target: Target, dtype: torch.dtype) -> str | None:
    is_fp8 = dtype.itemsize == 1 and dtype.is_floating_point
    return None if is_fp8 and capability(target.arch) < 89 else host.STOCK_IS_AS_FAST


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
    config: Config | None = None,
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
    blockwise: bool = False,
) -> None:
    """`out` is `[M, N]` with contiguous rows. 16-bit operands have no scales. `config` overrides the choice of one."""
    if out.numel():
        scaled = scale_a is not None and not blockwise
        terms = dtype_of(bias), activation, False, dtype_of(residual), None, out_scale is not None, azp is not None
        spec = _specify(out, a, b, residual, Epilogue(out.dtype, scaled, *terms), fast_accum, blockwise, config)
        _run(spec, out, a, b, scale_a, scale_b, bias, residual, out_scale, azp, azp_adj)


def _specify(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    residual: Tensor | None,
    epilogue: Epilogue,
    fast_accum: bool,
    blockwise: bool,
    config: Config | None,
) -> Spec:
    (m, n), k = out.shape, a.shape[1]
    check_sizes(m, n, k)
    layouts, aligned = host.access([host.layout_of([a]), host.layout_of([b.mT])], [out, residual])
    variant = Variant(
        a.dtype, b.dtype, epilogue, fast_accum=fast_accum, blockwise=blockwise, layouts=layouts, aligned=aligned
    )
    return host.specify(out.device, variant, config, m, n, k)


def _run(
    spec: Spec,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    azp: Tensor | None,
    azp_adj: Tensor | None,
) -> None:
    m, n = out.shape
    side = Side(matrix_view(b.mT), _broadcast(scale_b), by_column(bias))
    args = Arguments(
        Matmul(m, n, a.shape[1], matrix_view(a), _broadcast(scale_a), matrix_view(out), (side,)),
        out_scale=_broadcast(out_scale).address,
        residual=matrix_view(residual),
        zeros=_broadcast(azp),
        azp_adj=matrix_view(azp_adj),
    )
    host.launch(spec, spec.tiles(m, n), args, out.device)


def _broadcast(term: Tensor | None) -> View:
    """Of a matrix, or of one value of any rank."""
    return ABSENT if term is None else View(term.data_ptr()) if term.numel() == 1 else matrix_view(term)
