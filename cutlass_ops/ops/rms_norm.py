"""`rms_norm`: each row over its root mean square, times a weight."""

import math

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, shortcut
from cutlass_ops.ops.checks import FLOATS, check_are_tensors, check_tensor, refuse_shape, refuse_type

EPS = 1e-6


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = EPS) -> Tensor:
    """Returns `x * rsqrt(mean(x ** 2) + eps) * weight`, computed in fp32 and rounded once to the dtype of `x`.

    Args:
        x: `[..., K]`; bf16, fp16 or fp32. The mean is over K.
        weight: `[K]`; bf16, fp16 or fp32, whatever the dtype of `x`.
        eps: a finite number, 0 or more.
    """
    check_are_tensors({"x": x, "weight": weight}, {})
    check_eps_type(eps)
    return OP(x, weight, eps)


def run_into(out: Tensor, x: Tensor, weight: Tensor, eps: float = EPS) -> None:
    """Writes the result to `out`, which is contiguous. The arguments are already checked."""
    kernel = dispatch.kernel_for("rms_norm", out.device)
    if kernel is None:
        out.copy_(reference(x, weight, eps))
    else:
        kernel(as_rows(out), as_rows(x), weight, eps)


def reference(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """The op in plain PyTorch. It is what runs on a CPU."""
    return normalized(x, weight, eps).to(x.dtype)


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The result before it is rounded."""
    x = x.contiguous().float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def as_rows(x: Tensor) -> Tensor:
    """`[..., K]` as `[M, K]`: a view where the strides allow one."""
    ndim = x.ndim
    if ndim == 2:
        return x
    return x.flatten(0, -2) if ndim > 2 else x.unsqueeze(0)


def check_eps_type(eps: object) -> None:
    if isinstance(eps, bool) or not isinstance(eps, (float, int)):
        refuse_type("eps", eps, "a float")


def check_rows(x: Tensor) -> None:
    check_tensor("x", x, FLOATS, x.device)
    if x.ndim == 0:
        refuse_shape("x", x, "[..., K]")
    limits.check_count("x", x.shape[-1], "values in a row")


def check_norm(x: Tensor, name: str, weight: Tensor, eps: float) -> None:
    check_tensor(name, weight, FLOATS, x.device)
    k = x.shape[-1]
    if weight.ndim != 1 or weight.shape[0] != k:
        refuse_shape(name, weight, f"[K] with K = {k}, as in x")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite, and 0 or more")


def _checked_output(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """Checks the arguments and returns the output, unwritten. This is also the op's fake."""
    check_rows(x)
    check_norm(x, "weight", weight, eps)
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _run(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    out = _checked_output(x, weight, eps)
    run_into(out, x, weight, eps)
    return out


OP = library.define(
    f"rms_norm(Tensor x, Tensor weight, float eps={EPS}) -> Tensor",
    shortcut.replayed("rms_norm", _run),
    _checked_output,
)
