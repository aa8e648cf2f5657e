"""`scaled_mm`: an FP8 or int8 matmul with its scales, bias, activation and residual in the epilogue."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.activations import ACTIVATIONS
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, scales, shortcut
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    check_activation,
    check_are_tensors,
    check_bias,
    check_tensor,
    either,
    refuse_shape,
    refuse_type,
)

OUT_DTYPES = (*FLOATS, *FP8)
MAX_INT8_K = 131071  # One more product of -128 and -128 would overflow the int32 sum.
_INT8 = (torch.int8,)
_SCALE_DTYPES = (torch.float32,)
_SHORTCUTS = shortcut.Shortcuts("scaled_mm")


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
    """Returns `(activation((a @ b - azp * azp_adj) * scale_a * scale_b + bias) + residual) / out_scale`, rounded once.

    Args:
        a: `[M, K]`; e4m3, e5m2 or int8. Row-major is the fast layout.
        b: `[K, N]`; FP8 if `a` is, else int8. Column-major is the fast layout.
        scale_a: float32; one value, `[M, 1]`, or for FP8 in blocks, `[M, ceil(K / 128)]`.
        scale_b: float32; one value, `[1, N]`, or in blocks if `scale_a` is, `[ceil(K / 128), ceil(N / 128)]`.
        bias: `[N]` or `[1, N]`; bf16, fp16 or fp32, whatever the output's dtype.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        residual: `[M, N]` with any strides; bf16, fp16 or fp32.
        azp: the zero point of an int8 `a`; int32, one value or `[M, 1]`.
        azp_adj: the column sums of `b`, which `azp` needs; int32 `[1, N]`.
        out_dtype: bf16, fp16, fp32, e4m3 or e5m2. A cast to FP8 saturates.
        out_scale: float32, one value.
        fast_accum: keep the running sum in the tensor cores, which lose small terms. By default it is
            promoted to fp32 after every 128 of K. Not for int8, whose sums are exact, nor with blockwise scales.
    """
    is_simple = residual is None and azp is None and azp_adj is None and out_scale is None
    if not (is_simple and bias is None and type(a) is type(b) is type(scale_a) is type(scale_b) is Tensor):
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
    arguments = a, b, scale_a, scale_b, bias, activation, residual, azp, azp_adj, out_dtype, out_scale, fast_accum
    tensors = (a, b, scale_a, scale_b) if bias is None else (a, b, scale_a, scale_b, bias)
    if is_simple and shortcut.may_skip_dispatcher(tensors):
        options = activation, out_dtype, fast_accum
        return _SHORTCUTS.call(options, tensors, lambda: _run(*arguments), lambda: OP(*arguments))
    return OP(*arguments)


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
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
) -> None:
    """Writes the result to `out`, which is `[M, N]` with rows contiguous. The arguments are already checked."""
    kernel = dispatch.kernel_for("scaled_mm", out.device)
    if kernel is None:
        out.copy_(reference(a, b, scale_a, scale_b, bias, activation, residual, out.dtype, out_scale, azp, azp_adj))
    elif azp is not None:
        kernel(out, a, b, scale_a, scale_b, bias, activation, residual, out_scale, fast_accum, azp=azp, azp_adj=azp_adj)
    elif scales.has_blocks(scale_b, b):
        kernel(out, a, b, scale_a, scale_b, bias, activation, residual, out_scale, fast_accum, blockwise=True)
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
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
) -> Tensor:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU."""
    if scales.has_blocks(scale_b, b):
        result = scales.blockwise_product(a, b, scale_a, scale_b)
    else:
        result = _sums(a, b, azp, azp_adj) * scale_a.reshape(scale_a.numel(), 1) * scale_b.reshape(1, scale_b.numel())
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


def _sums(a: Tensor, b: Tensor, azp: Tensor | None, azp_adj: Tensor | None) -> Tensor:
    if a.dtype != torch.int8:
        with torch.autocast(a.device.type, enabled=False):
            return a.float() @ b.float()
    sums = (a.double() @ b.double()).long()  # Exact, and CUDA has no integer matmul for every shape.
    if azp is not None and azp_adj is not None:
        sums = sums - azp.reshape(azp.numel(), 1).long() * azp_adj
    return sums.float()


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
    is_fp8 = a.dtype in FP8
    # An eager call spends its host time here, so the common case is told without calling each check.
    has_usual_dtypes = is_fp8 and b.dtype in FP8 and scale_a.dtype is scale_b.dtype is torch.float32
    if not (has_usual_dtypes and device == b.device == scale_a.device == scale_b.device):
        check_tensor("a", a, (*FP8, *_INT8), device)
        check_tensor("b", b, FP8 if is_fp8 else _INT8, device)
        check_tensor("scale_a", scale_a, _SCALE_DTYPES, device)
        check_tensor("scale_b", scale_b, _SCALE_DTYPES, device)
    a_shape, b_shape = a.shape, b.shape
    if len(a_shape) != 2:
        refuse_shape("a", a, "[M, K]")
    m, k = a_shape
    if len(b_shape) != 2 or b_shape[0] != k:
        refuse_shape("b", b, f"[K, N] with K = {k}, as in a")
    n = b_shape[1]
    limits.check_dimensions("a", a)
    limits.check_dimensions("b", b)
    if not is_fp8:
        _check_int8(a, fast_accum)
    if not (scales.is_plainly(scale_a, (m, 1)) and scales.is_plainly(scale_b, (1, n))):
        _check_scales(a, b, scale_a, scale_b, fast_accum)
    if bias is not None:
        check_bias("bias", bias, n, device)
    if activation is not None:
        check_activation(activation)
    if residual is not None:
        check_tensor("residual", residual, FLOATS, device)
        if residual.shape != (m, n):
            refuse_shape("residual", residual, f"[M, N] = [{m}, {n}]")
    if azp is not None or azp_adj is not None:
        _check_zero_point(a, n, azp, azp_adj)
    if out_dtype is None:
        out_dtype = torch.bfloat16
    elif out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {either(OUT_DTYPES)}")
    if out_scale is not None:
        check_tensor("out_scale", out_scale, _SCALE_DTYPES, device)
        if out_scale.numel() != 1:
            refuse_shape("out_scale", out_scale, "one value")
    return torch.empty(m, n, dtype=out_dtype, device=device)


def _check_int8(a: Tensor, fast_accum: bool) -> None:
    if a.shape[1] > MAX_INT8_K:
        refuse_shape("a", a, f"[M, K] with K at most {MAX_INT8_K}, as int8 operands are summed in int32")
    if fast_accum:
        raise ValueError("fast_accum is True; it must be False with int8 operands, whose sums are exact")


def _check_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool) -> None:
    given = [scales.of_rows("scale_a", scale_a, a), scales.of_columns("scale_b", scale_b, b)]
    if a.dtype == torch.int8:
        given = [scale.without_blocks("blockwise scales need FP8 operands") for scale in given]
    scales.check(given, fast_accum)


def _check_zero_point(a: Tensor, n: int, azp: Tensor | None, azp_adj: Tensor | None) -> None:
    if a.dtype != torch.int8:
        name = "azp_adj" if azp is None else "azp"
        raise ValueError(f"{name} was given, but {a.dtype} operands have no zero point; it must be None")
    if azp is None:
        raise ValueError("azp is None; it must be given with azp_adj")
    if azp_adj is None:
        raise ValueError("azp_adj is None; it must be given with azp, as b.sum(0, keepdim=True, dtype=torch.int32)")
    check_tensor("azp", azp, (torch.int32,), a.device)
    check_tensor("azp_adj", azp_adj, (torch.int32,), a.device)
    if not scales.is_plainly(azp, (a.shape[0], 1)):
        refuse_shape("azp", azp, f"one value or [M, 1] = [{a.shape[0]}, 1]")
    if azp_adj.ndim != 2 or azp_adj.shape != (1, n):
        refuse_shape("azp_adj", azp_adj, f"[1, N] = [1, {n}]")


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
    out = _checked_output(
        a, b, scale_a, scale_b, bias, activation, residual, azp, azp_adj, out_dtype, out_scale, fast_accum
    )
    run_into(out, a, b, scale_a, scale_b, bias, activation, residual, out_scale, fast_accum, azp, azp_adj)
    return out


OP = library.define(
    "scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, str? activation=None,"
    " Tensor? residual=None, Tensor? azp=None, Tensor? azp_adj=None, ScalarType? out_dtype=None,"
    " Tensor? out_scale=None, bool fast_accum=False) -> Tensor",
    _run,
    _checked_output,
)
