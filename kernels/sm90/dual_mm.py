"""Launches `dual_mm` on Hopper: a gated matmul whose two sides are tensors of their own."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import Form, GemmArguments, Side
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90 import mm
from cutlass_ops.kernels.sm90.gemm import dense, host
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig

_MANY_ROWS = 2048


def describe(target: Target, m: int, n: int, k: int, dtype: torch.dtype, fast_accum: bool) -> str:
    return dense.describe(target, m, n, k, dtype, fast_accum, sides=2) + "_gated"


def loses_to_stock(target: Target, m: int, n: int, k: int, dtype: torch.dtype, fast_accum: bool) -> str | None:
    # With very many rows the pass over both products that stock needs costs more than cuBLAS gains.
    return mm.has_too_many_rows(m) if dtype.itemsize == 2 and m < _MANY_ROWS else None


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
    config: GemmConfig | None = None,
) -> None:
    """The matrices are all 2D or all 3D, and the vectors have one dimension fewer. Two biases have one dtype."""
    (m, n), k, groups = out.shape[-2:], a.shape[-1], len(out) if out.ndim == 3 else 1
    if out.numel() == 0:
        return
    if k == 0:
        k, (a, b0, b1) = 16, host.with_some_k(a, b0, b1)
        scale_a, blockwise = None if blockwise else scale_a, False
    operands, majors = zip(*map(host.in_best_layout, (a, b0.mT, b1.mT)), strict=True)
    scale_a_view, _ = host.scale_views(scale_a, None, blockwise)
    sides = tuple(
        Side(host.matrix_view(weight.mT), host.scale_views(None, scale, blockwise)[1], host.by_column(bias))
        for weight, scale, bias in zip(operands[1:], (scale_b0, scale_b1), (bias0, bias1), strict=True)
    )

    device = out.get_device()
    bias_dtype = host.dtype_of(bias1 if bias0 is None else bias0)
    terms = (out.dtype, scale_a is not None and not blockwise, bias_dtype, activation, True)
    function, clusters = dense.prepare(
        device, m, (n,), k, a.dtype, b0.dtype, terms, fast_accum, host.is_aligned_output(out), config,
        majors[: 2 + (majors[1] != majors[2])], blockwise, Form.BATCHED if groups > 1 else Form.DENSE, groups,
    )  # fmt: skip
    a_view, out_view = host.matrix_view(operands[0]), host.matrix_view(out)
    compiler.run(function, device, GemmArguments(m, n, k, groups, clusters, a_view, scale_a_view, sides, out_view))
