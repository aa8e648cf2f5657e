"""Launches `mixed_mm` in Triton. The packed integers are read as they are stored, and widened in registers."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Epilogue
from cutlass_ops.kernels.common.gemm_arguments import Side, View
from cutlass_ops.kernels.portable.gemm import host
from cutlass_ops.kernels.portable.gemm.arguments import Arguments, Matmul
from cutlass_ops.kernels.portable.gemm.spec import Config, Layout, Packed, Variant
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.gemm.host import by_column, check_sizes, dtype_of, matrix_view


def describe(target: Target, m: int, n: int, k: int, bits: int) -> str:
    dtype = torch.bfloat16
    variant = Variant(dtype, torch.int8, Epilogue(dtype), packed=Packed(bits, True, 0, dtype, None))
    return f"{host.describe(target, variant, m, n, k)}_int{bits}"


def loses_to_stock(target: Target, m: int, n: int, k: int, bits: int) -> str | None:
    return host.STOCK_IS_AS_FAST


def launch(
    out: Tensor,
    a: Tensor,
    data: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    signed: bool,
    bias: Tensor | None,
    activation: str | None,
    config: Config | None = None,
) -> None:
    """`data` is `[N, K]` bytes, or the blocks of the 4-bit format. `scales` and `zeros` are `[K / group, N]`."""
    (m, n), k = out.shape, a.shape[1]
    if out.numel() == 0:
        return
    check_sizes(m, n, k)
    group = 0 if len(scales) == 1 else k // len(scales)
    epilogue = Epilogue(out.dtype, False, dtype_of(bias), activation, channel_scale=None if group else scales.dtype)
    weight_layout = Layout.K_MAJOR if host.is_in_runs(data) else Layout.STRIDED
    layouts, aligned = host.access([host.layout_of([a]), weight_layout], [out])
    packed = Packed(bits, signed, group, scales.dtype, dtype_of(zeros))
    variant = Variant(a.dtype, data.dtype, epilogue, packed=packed, layouts=layouts, aligned=aligned)
    spec = host.specify(out.device, variant, config, m, n, k)
    side = Side(View(data.data_ptr(), *data.stride()), matrix_view(scales), by_column(bias))
    matmul = Matmul(m, n, k, matrix_view(a), out=matrix_view(out), sides=(side,))
    host.launch(spec, spec.tiles(m, n), Arguments(matmul, zeros=matrix_view(zeros)), out.device)
