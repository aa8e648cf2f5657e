"""Launches `mixed_mm` on Hopper."""

from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import Form, GemmArguments, Side, View
from cutlass_ops.kernels.runtime import compiler, layout
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90 import mm
from cutlass_ops.kernels.sm90.gemm import dense, host
from cutlass_ops.kernels.sm90.gemm.choice import choose_packed
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, Packed

_MAX_ROWS = 2048


def describe(target: Target, m: int, n: int, k: int, bits: int) -> str:
    return f"{choose_packed(target.sm_count, m, n, k).name}_int{bits}"


def loses_to_stock(target: Target, m: int, n: int, k: int, bits: int) -> str | None:
    if m > _MAX_ROWS:
        return f"with more than {_MAX_ROWS} rows, widening the weight once for cuBLAS is faster"
    return None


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
    config: GemmConfig | None = None,
) -> None:
    """`data` is `[N, K]` bytes, or the blocks of the 4-bit format. `scales` and `zeros` are `[K / group, N]`."""
    (m, n), k = out.shape, a.shape[1]
    if m == 0 or n == 0 or k == 0:
        mm.launch(out, a, a.new_empty(0, n), bias, activation, None)
        return
    group = 0 if len(scales) == 1 else k // len(scales)
    a = host.readable(a, True)
    if bits == 8:
        data = host.readable(data, True)
        weight = host.matrix_view(data.mT)
    else:
        data = layout.with_aligned_rows(data.flatten(1))
        weight = View(data.data_ptr(), data.stride(0), 1)
    scales = host.readable(scales, True) if group else scales
    zeros = None if zeros is None else host.readable(zeros, True)

    device = out.get_device()
    channel_scale = None if group else scales.dtype
    terms = (out.dtype, False, host.dtype_of(bias), activation, False, None, None, False, False, channel_scale)
    function, clusters = dense.prepare(
        device, m, (n,), k, a.dtype, a.dtype, terms, False, host.is_aligned_output(out), config, (True, True), False,
        Form.DENSE, 1, Packed(bits, signed, group, scales.dtype, host.dtype_of(zeros)),
    )  # fmt: skip
    side = Side(weight, host.matrix_view(scales), host.by_column(bias))
    a_view, out_view, zeros_view = map(host.matrix_view, (a, out, zeros))
    arguments = GemmArguments(m, n, k, 1, clusters, a_view, sides=(side,), out=out_view, zeros=(zeros_view,))
    compiler.run(function, device, arguments)
