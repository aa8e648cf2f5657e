"""`rms_norm`: each row over its root mean square, times a weight."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.common.rows import RowRequest
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import limits
from cutlass_ops.ops.checks import FLOATS, check_tensor, refuse_shape
from cutlass_ops.ops.operator import Call, Launch, Operator, Output

EPS = 1e-6


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = EPS) -> Tensor:
    """Returns `x * rsqrt(mean(x ** 2) + eps) * weight`, computed in fp32 and rounded once to the dtype of `x`.

    Args:
        x: `[..., K]`; bf16, fp16 or fp32. The mean is over K.
        weight: `[K]`; bf16, fp16 or fp32, whatever the dtype of `x`.
        eps: a finite number, 0 or more.
    """
    return OPERATOR(x, weight, eps)


@dataclass
class RmsNorm(Call):
    x: Tensor
    weight: Tensor
    eps: float = EPS
    adds_one: bool = False  # to the weight; for the pass, on Hopper

    name = "rms_norm"

    def check(self) -> list[Output]:
        check_rows(self.x)
        check_norm(self.x, "weight", self.weight, self.eps)
        return [Output(self.x.shape, self.x.dtype)]

    def reference(self, out: Tensor) -> None:
        out.copy_(normalized(self.x, self.weight, self.eps, self.adds_one))

    def launch(self, kernel: Launch, plan: Plan, out: Tensor) -> None:
        if out.numel():
            out, x = as_rows(plan, out), as_rows(plan, self.x)
            kernel(plan, RowRequest(out, x, self.weight, self.eps, adds_one=self.adds_one))


def normalized(x: Tensor, weight: Tensor, eps: float, adds_one: bool = False) -> Tensor:
    """Returns the norm in plain PyTorch, before it is rounded."""
    x = x.contiguous().float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * (weight.float() + 1 if adds_one else weight)


def as_rows(plan: Plan, x: Tensor) -> Tensor:
    """Returns `[..., K]` as `[M, K]`, which is a view where the strides allow one."""
    try:
        return x.view(-1, x.shape[-1])
    except RuntimeError:
        return plan.copy(x).view(-1, x.shape[-1])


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


OPERATOR = Operator(RmsNorm)
OP = OPERATOR.overload
