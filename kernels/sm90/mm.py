"""Launches `mm` on Hopper: `scaled_mm`'s kernel, on 16-bit operands with no scales."""

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90 import scaled_mm
from cutlass_ops.kernels.sm90.gemm import dense
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig

_MAX_ROWS = 256
_HUGE_WEIGHT_BYTES = 192 * 2**20


def describe(target: Target, m: int, n: int, k: int, dtype: torch.dtype) -> str:
    return dense.describe(target, m, n, k, dtype, False)


def loses_to_stock(target: Target, m: int, n: int, k: int, dtype: torch.dtype) -> str | None:
    if m <= 16 and 2 * n * k > _HUGE_WEIGHT_BYTES:
        return "cuBLAS reads so large a weight faster"
    return has_too_many_rows(m)


def has_too_many_rows(m: int) -> str | None:
    return f"cuBLAS is as fast with more than {_MAX_ROWS} rows" if m > _MAX_ROWS else None


def launch(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    config: GemmConfig | None = None,
) -> None:
    scaled_mm.launch(out, a, b, None, None, bias, activation, residual, None, False, config)
