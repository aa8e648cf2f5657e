"""Launches `grouped_mm` on lists on Blackwell, with Hopper's table of the groups and the kernel that writes it."""

from collections.abc import Sequence

from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import Form
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.sm90 import grouped_mm_list as hopper
from cutlass_ops.kernels.sm100.gemm import forms
from cutlass_ops.kernels.sm100.gemm.choice import grouped_specs
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig
from cutlass_ops.kernels.sm100.grouped_mm import grouped_spec


def specs(arch: str) -> list[KernelSpec]:
    return [spec for gemm in grouped_specs(arch, Form.LIST) for spec in (gemm, gemm.table(hopper.CAPACITIES[0]))]


def launch(
    outs: Sequence[Tensor],
    a_list: Sequence[Tensor],
    b_list: Sequence[Tensor],
    scales_a: Sequence[Tensor] | None,
    scales_b: Sequence[Tensor] | None,
    biases: Sequence[Tensor] | None,
    activation: str | None,
    gated: bool,
    fast_accum: bool,
    config: GemmConfig | None = None,
    blockwise: bool = False,
) -> None:
    """The scales and biases are 1D."""
    if a_list:
        forms.check_supported(a_list[0].dtype, blockwise)
    epilogue = scales_a, scales_b, biases, activation, gated
    hopper.launch(outs, a_list, b_list, *epilogue, fast_accum, config, specifier=grouped_spec)
