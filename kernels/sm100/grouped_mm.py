"""Launches the stacked forms of `grouped_mm` on Blackwell. As in `scaled_mm`, `fast_accum` has no faster way."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import PLAIN_GATE, Epilogue, Gate
from cutlass_ops.kernels.common.gemm_arguments import Form
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90 import grouped_mm as hopper
from cutlass_ops.kernels.sm90.gemm.choice import Problem
from cutlass_ops.kernels.sm100.gemm import forms
from cutlass_ops.kernels.sm100.gemm.choice import choose_grouped, grouped_specs, spec_for
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig, GemmSpec


def describe(
    target: Target,
    m: int,
    n: int,
    k: int,
    groups: int,
    dtype: torch.dtype,
    fast_accum: bool,
    sides: int = 1,
    gathers: bool = False,
) -> str:
    problem = Problem(ceil_div(m, max(groups, 1)), n, k * dtype.itemsize, False, sides=sides)
    return f"{choose_grouped(problem).name}_grouped"


def loses_to_stock(
    target: Target, m: int, n: int, k: int, groups: int, dtype: torch.dtype, fast_accum: bool, **fused: int
) -> str | None:
    return None


def specs(arch: str) -> list[KernelSpec]:
    return [*grouped_specs(arch, Form.RAGGED_M)]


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
    blockwise: bool = False,
    gate: Gate = PLAIN_GATE,
) -> None:
    """The scales and the bias are `[G, M]` and `[G, N]`, or 1D along a ragged dimension."""
    forms.check_supported(a.dtype, blockwise)
    epilogue = scale_a, scale_b, bias, activation, gated, gather, row_weight
    hopper.launch(out, a, b, offs, *epilogue, fast_accum, config, specifier=grouped_spec, gate=gate)


def grouped_spec(
    target: Target,
    problem: Problem,
    config: GemmConfig | None,
    a: torch.dtype,
    b: torch.dtype,
    epilogue: Epilogue,
    aligned: bool,
    form: Form,
    gather: torch.dtype | None,
    blockwise: None,
) -> GemmSpec:
    return spec_for(target, problem._replace(promote=False), config, a, b, epilogue, aligned, form, gather)
