"""Launches `mm` in Triton: `scaled_mm`'s kernel, on 16-bit operands with no scales."""

import torch
from torch import Tensor

from cutlass_ops.kernels.portable import scaled_mm
from cutlass_ops.kernels.portable.gemm import host
from cutlass_ops.kernels.portable.gemm.spec import Config
from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, m: int, n: int, k: int, dtype: torch.dtype) -> str:
    return scaled_mm.describe(target, m, n, k, False, dtype)


def loses_to_stock(target: Target, m: int, n: int, k: int, dtype: torch.dtype) -> str | None:
    return host.STOCK_IS_AS_FAST


def launch(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    config: Config | None = None,
) -> None:
    scaled_mm.launch(out, a, b, None, None, bias, activation, residual, None, False, config)
