"""Launches `dual_mm` in Triton: a gated matmul whose two sides are tensors of their own."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import Side
from cutlass_ops.kernels.portable import scaled_mm
from cutlass_ops.kernels.portable.gemm import host
from cutlass_ops.kernels.portable.gemm.arguments import Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.spec import Config, Variant
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.gemm.host import by_column, check_sizes, dtype_of, matrix_view, scale_views


def describe(target: Target, m: int, n: int, k: int, dtype: torch.dtype, fast_accum: bool) -> str:
    variant = Variant(dtype, dtype, Epilogue(torch.bfloat16, gated=True), fast_accum=fast_accum)
    return host.describe(target, variant, m, n, k) + "_gated"


def loses_to_stock(target: Target, m: int, n: int, k: int, dtype: torch.dtype, fast_accum: bool) -> str | None:
    return scaled_mm.unless_stock_lacks(target, dtype)


def launch(
    out: Tensor,
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None,
    scale_b0: Tensor | None,
    scale_b1: Tensor | None,
    bias0: Tensor | None,
    bias1: Tensor | None,
    activation: str | None,
    fast_accum: bool,
    blockwise: bool = False,
    config: Config | None = None,
) -> None:
    """The matrices are all 2D or all 3D, and the vectors have one dimension fewer. Two biases have one dtype."""
    (m, n), k, groups = out.shape[-2:], a.shape[-1], len(out) if out.ndim == 3 else 1
    if out.numel() == 0:
        return
    check_sizes(m, n, k)
    bias_dtype = dtype_of(bias1 if bias0 is None else bias0)
    epilogue = Epilogue(out.dtype, scale_a is not None and not blockwise, bias_dtype, activation, True)
    layouts, aligned = host.access([host.layout_of([operand]) for operand in (a, b0.mT, b1.mT)], [out])
    variant = Variant(
        a.dtype, b0.dtype, epilogue, fast_accum=fast_accum, blockwise=blockwise, layouts=layouts, aligned=aligned
    )
    spec = host.specify(out.device, variant, config, m, n, k, groups)
    sides = tuple(
        Side(matrix_view(b.mT), scale_views(None, scale, blockwise)[1], by_column(bias))
        for b, scale, bias in ((b0, scale_b0, bias0), (b1, scale_b1, bias1))
    )
    matmul = Matmul(m, n, k, matrix_view(a), scale_views(scale_a, None, blockwise)[0], matrix_view(out), sides)
    host.launch(spec, groups * spec.tiles(m, n), Arguments(matmul), out.device)
