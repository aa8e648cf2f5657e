"""`scaled_mm`: an FP8 or int8 matmul with its scales, bias, activation and residual in the epilogue."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.out_scale import OutScale
from cutlass_ops.kernels.gemm.epilogue.residual import Residual
from cutlass_ops.kernels.gemm.epilogue.zero_point import ZeroPoint
from cutlass_ops.kernels.gemm.request import Request
from cutlass_ops.ops import limits, scales
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    check_activation,
    check_bias,
    check_residual,
    check_tensor,
    either,
    partner_dtypes,
    refuse_shape,
)
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term, scaled
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.schema import ActivationName

OUT_DTYPES = (*FLOATS, *FP8)
MAX_INT8_K = 131071  # One more product of -128 and -128 would overflow the int32 sum.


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
    return OPERATOR(a, b, scale_a, scale_b, bias, activation, residual, azp, azp_adj, out_dtype, out_scale, fast_accum)


@dataclass
class ScaledMm(MatmulCall):
    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None = None
    activation: ActivationName = None
    residual: Tensor | None = None
    azp: Tensor | None = None
    azp_adj: Tensor | None = None
    out_dtype: torch.dtype | None = None
    out_scale: Tensor | None = None
    fast_accum: bool = False

    name = "scaled_mm"

    def check(self) -> list[Output]:
        a, b, device = self.a, self.b, self.a.device
        check_tensor("a", a, (*FP8, torch.int8), device)
        check_tensor("b", b, partner_dtypes(a), device)
        check_tensor("scale_a", self.scale_a, scales.DTYPES, device)
        check_tensor("scale_b", self.scale_b, scales.DTYPES, device)
        m, n = limits.checked_sizes(a, b)
        if a.dtype == torch.int8:
            self._check_int8()
        scales.check(self._scales(), self.fast_accum)
        check_bias("bias", self.bias, n, device)
        check_activation(self.activation)
        check_residual(self.residual, m, n, device)
        if self.azp is not None or self.azp_adj is not None:
            _check_zero_point(a, n, self.azp, self.azp_adj)
        if self.out_dtype not in (None, *OUT_DTYPES):
            raise TypeError(f"out_dtype is {self.out_dtype}; it must be {either(OUT_DTYPES)}")
        if self.out_scale is not None:
            check_tensor("out_scale", self.out_scale, scales.DTYPES, device)
            if self.out_scale.numel() != 1:
                refuse_shape("out_scale", self.out_scale, "one value")
        return [Output((m, n), self.out_dtype or torch.bfloat16)]

    def requests(self, out: Tensor) -> Iterator[Request]:
        terms = (
            bias_term(self.bias),
            activation_term(self.activation),
            None if self.residual is None else Residual(self.residual),
            None if self.out_scale is None else OutScale(self.out_scale),
        )
        yield scaled(
            out, self.a, [self.b], self.scale_a, [self.scale_b], terms, fast_accum=self.fast_accum,
            before=None if self.azp is None else ZeroPoint(self.azp, (self.azp_adj,)),
            is_blockwise=scales.is_blockwise(*self._scales()),
        )  # fmt: skip

    def _scales(self) -> list[scales.Scale]:
        given = [scales.of_rows("scale_a", self.scale_a, self.a), scales.of_columns("scale_b", self.scale_b, self.b)]
        if self.a.dtype == torch.int8:
            return [scale.without_blocks("blockwise scales need FP8 operands") for scale in given]
        return given

    def _check_int8(self) -> None:
        if self.a.shape[1] > MAX_INT8_K:
            refuse_shape("a", self.a, f"[M, K] with K at most {MAX_INT8_K}, as int8 operands are summed in int32")
        if self.fast_accum:
            raise ValueError("fast_accum is True; it must be False with int8 operands, whose sums are exact")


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


OPERATOR = Operator(ScaledMm)
OP = OPERATOR.overload
