"""`scaled_mm`: an FP8 matmul with its scales, bias, activation and residual in the epilogue."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.activations import ACTIVATIONS
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    check_activation,
    check_are_tensors,
    check_tensor,
    either,
    refuse_shape,
    refuse_type,
)

OUT_DTYPES = (*FLOATS, *FP8)
_SCALE_DTYPES = (torch.float32,)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out_scale: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Returns `(activation(a @ b * scale_a * scale_b + bias) + residual) / out_scale`, rounded once.

    Args:
        a: `[M, K]`, e4m3 or e5m2. Row-major is the fast layout.
        b: `[K, N]`, e4m3 or e5m2. Column-major is the fast layout.
        scale_a: float32, one value or `[M, 1]`.
        scale_b: float32, one value or `[1, N]`.
        bias: `[N]` or `[1, N]`; bf16, fp16 or fp32, whatever the output's dtype.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        residual: `[M, N]` with any strides; bf16, fp16 or fp32.
        azp: a zero point of `a`. FP8 operands have none, so it must be None.
        azp_adj: the column sums of `b` that go with `azp`; likewise None.
        out_dtype: bf16, fp16, fp32, e4m3 or e5m2. A cast to FP8 saturates.
        out_scale: float32, one value.
        fast_accum: keep the running sum in the tensor cores, which lose small terms. By default it is
            promoted to fp32 after every 128 of K.
    """
    check_are_tensors(
        {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b},
        {"bias": bias, "residual": residual, "azp": azp, "azp_adj": azp_adj, "out_scale": out_scale},
    )
    if activation is not None and not isinstance(activation, str):
        refuse_type("activation", activation, f"None, {either(ACTIVATIONS)}")
    if not isinstance(out_dtype, torch.dtype):
        refuse_type("out_dtype", out_dtype, either(OUT_DTYPES))
    if not isinstance(fast_accum, bool):
        refuse_type("fast_accum", fast_accum, "True or False")
    return OP(a, b, scale_a, scale_b, bias, activation, residual, azp, azp_adj, out_dtype, out_scale, fast_accum)


def run_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_scale: Tensor | None,
    fast_accum: bool,
) -> None:
    """Writes the result to `out`, which is `[M, N]` with rows contiguous. The arguments are already checked."""
    kernel = dispatch.kernel_for("scaled_mm", out.device)
    if kernel is None:
        out.copy_(reference(a, b, scale_a, scale_b, bias, activation, residual, out.dtype, out_scale))
    else:
        kernel(out, a, b, scale_a, scale_b, bias, activation, residual, out_scale, fast_accum)


def reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    out_scale: Tensor | None,
) -> Tensor:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU."""
    with torch.autocast(a.device.type, enabled=False):
        result = (a.float() @ b.float()) * scale_a.reshape(scale_a.numel(), 1) * scale_b.reshape(1, scale_b.numel())
    if bias is not None:
        result = result + bias
    if activation is not None:
        result = ACTIVATIONS[activation](torch, result)
    if residual is not None:
        result = result + residual
    if out_scale is not None:
        result = result / out_scale.reshape(())
    if out_dtype in FP8:
        result = result.clamp(torch.finfo(out_dtype).min, torch.finfo(out_dtype).max)
    return result.to(out_dtype)


def _checked_output(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Checks the arguments and returns the output, unwritten. This is also the op's fake."""
    device = a.device
    check_tensor("a", a, FP8, device)
    check_tensor("b", b, FP8, device)
    check_tensor("scale_a", scale_a, _SCALE_DTYPES, device)
    check_tensor("scale_b", scale_b, _SCALE_DTYPES, device)
    if a.ndim != 2:
        refuse_shape("a", a, "[M, K]")
    m, k = a.shape
    b_shape = b.shape
    if len(b_shape) != 2 or b_shape[0] != k:
        refuse_shape("b", b, f"[K, N] with K = {k}, as in a")
    n = b_shape[1]
    if scale_a.shape != (m, 1) and scale_a.numel() != 1:
        refuse_shape("scale_a", scale_a, f"one value or [M, 1] = [{m}, 1]")
    if scale_b.shape != (1, n) and scale_b.numel() != 1:
        refuse_shape("scale_b", scale_b, f"one value or [1, N] = [1, {n}]")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, device)
        if bias.shape != ((n,) if bias.ndim == 1 else (1, n)):
            refuse_shape("bias", bias, f"[N] or [1, N] with N = {n}")
    check_activation(activation)
    if residual is not None:
        check_tensor("residual", residual, FLOATS, device)
        if residual.shape != (m, n):
            refuse_shape("residual", residual, f"[M, N] = [{m}, {n}]")
    if azp is not None or azp_adj is not None:
        name = "azp_adj" if azp is None else "azp"
        raise ValueError(f"{name} was given, but {a.dtype} operands have no zero point; it must be None")
    if out_dtype is None:
        out_dtype = torch.bfloat16
    elif out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {either(OUT_DTYPES)}")
    if out_scale is not None:
        check_tensor("out_scale", out_scale, _SCALE_DTYPES, device)
        if out_scale.numel() != 1:
            refuse_shape("out_scale", out_scale, "one value")
    return torch.empty(m, n, dtype=out_dtype, device=device)


def _run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    out = _checked_output(a, b, scale_a, scale_b, bias, activation, residual, azp, azp_adj, out_dtype, out_scale)
    run_into(out, a, b, scale_a, scale_b, bias, activation, residual, out_scale, fast_accum)
    return out


OP = library.define(
    "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, str? activation=None,"
    " Tensor? residual=None, Tensor? azp=None, Tensor? azp_adj=None, ScalarType? out_dtype=None,"
    " Tensor? out_scale=None, bool fast_accum=False) -> Tensor",
    _run,
    _checked_output,
)
