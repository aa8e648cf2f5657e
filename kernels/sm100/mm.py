"""Launches `mm` on Blackwell: `scaled_mm`'s kernel, on 16-bit operands with no scales."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.mm import has_too_many_rows
from cutlass_ops.kernels.sm100 import scaled_mm
from cutlass_ops.kernels.sm100.gemm.choice import dense_configs, specify
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig


def describe(target: Target, m: int, n: int, k: int, dtype: torch.dtype) -> str:
    return scaled_mm.describe(target, m, n, k, False, dtype)


def loses_to_stock(target: Target, m: int, n: int, k: int, dtype: torch.dtype) -> str | None:
    return has_too_many_rows(m)


def specs(arch: str) -> list[KernelSpec]:
    dtype = torch.bfloat16
    return [specify(arch, config, dtype, dtype, Epilogue(dtype), True) for config in dense_configs()]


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
