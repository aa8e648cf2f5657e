"""`mm`: a bf16 or fp16 matmul with its bias, activation and residual in the epilogue."""

from collections.abc import Callable

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import affine, finish
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import gradients, library, limits, shortcut
from cutlass_ops.ops.checks import (
    FLOATS,
    HALF,
    check_activation,
    check_are_tensors,
    check_bias,
    check_option_types,
    check_tensor,
    checked_width,
    refuse_shape,
)


def mm(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """Returns `activation(a @ b + bias) + residual`, rounded once to the dtype of `a`. Every tensor has a gradient.

    Args:
        a: `[M, K]`, bf16 or fp16; row-major or column-major.
        b: `[K, N]`, of the same dtype; likewise.
        bias: `[N]` or `[1, N]`; bf16, fp16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        residual: `[M, N]` with any strides; bf16, fp16 or fp32.
    """
    check_are_tensors({"a": a, "b": b}, {"bias": bias, "residual": residual})
    check_option_types(activation)
    return OP(a, b, bias, activation, residual)


def run_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> None:
    """Writes the result to `out`, which is `[M, N]` with rows contiguous. The arguments are already checked."""
    kernel = dispatch.kernel_for("mm", out.device)
    if kernel is None:
        out.copy_(reference(a, b, bias, activation, residual))
    else:
        kernel(out, a, b, bias if bias is None or bias.ndim == 1 else bias[0], activation, residual)


def reference(
    a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU."""
    with torch.autocast(a.device.type, enabled=False):
        product = a.float() @ b.float()
    return finish(torch, [affine(product, bias=bias)], activation, residual).to(a.dtype)


def _checked_output(
    a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    """Checks the arguments and returns the output, unwritten. This is also the op's fake."""
    device, dtype = a.device, a.dtype
    check_tensor("a", a, HALF, device)
    check_tensor("b", b, (dtype,), device)
    if a.ndim != 2:
        refuse_shape("a", a, "[M, K]")
    m, k = a.shape
    n = checked_width("b", b, k)
    limits.check_dimensions("a", a)
    limits.check_dimensions("b", b)
    if bias is not None:
        check_bias("bias", bias, n, device)
    check_activation(activation)
    if residual is not None:
        check_tensor("residual", residual, FLOATS, device)
        if residual.shape != (m, n):
            refuse_shape("residual", residual, f"[M, N] = [{m}, {n}]")
    return torch.empty(m, n, dtype=dtype, device=device)


def _run(
    a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    out = _checked_output(a, b, bias, activation, residual)
    run_into(out, a, b, bias, activation, residual)
    return out


def _with_gradient(
    run: Callable[[], Tensor],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return gradients.with_gradient(run, a, [b], [bias], activation, residual)


OP = library.define(
    "mm(Tensor a, Tensor b, Tensor? bias=None, str? activation=None, Tensor? residual=None) -> Tensor",
    shortcut.replayed("mm", _run),
    _checked_output,
    _with_gradient,
)
