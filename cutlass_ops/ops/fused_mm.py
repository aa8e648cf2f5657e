"""`fused_mm`: a matmul together with the norms and the quantization that make its rows. Only the pass calls it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.common.rows import RowRequest, Scales
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.checks import HALF, check_tensor, refuse_shape
from cutlass_ops.ops.dual_mm import DualMm
from cutlass_ops.ops.fused_mixed_mm import FusedMixedMm
from cutlass_ops.ops.matmul import MatmulCall
from cutlass_ops.ops.merged_mm import MergedMm
from cutlass_ops.ops.mm import Mm
from cutlass_ops.ops.operator import Call, Launch, Operator, Output
from cutlass_ops.ops.packed_operand import readable
from cutlass_ops.ops.quantize import Quantize
from cutlass_ops.ops.rms_norm import EPS, RmsNorm, check_norm, normalized
from cutlass_ops.ops.scaled_mm import ScaledMm
from cutlass_ops.ops.schema import ActivationName


@dataclass
class FusedMm(Call):
    """Three steps, of which the first is optional:

    1. `hidden = rms_norm(x, post_weight) + skip`, the norm after a block;
    2. `a = rms_norm(hidden, norm_weight)`, or with a `quantized` dtype, `a, scale = quantize(hidden, ...)`;
    3. one matmul of `a`, a merged one of several weights, or with `gated`, a dual one of two.

    With `bits`, the weights are packed: `bs` has their data, and the matmul is that of `fused_mixed_mm`.

    It returns the product, `a`, and then `scale` and `hidden` where there are such.
    """

    x: Tensor
    bs: list[Tensor]
    scales_b: list[Tensor]
    biases: list[Tensor | None]
    zeros: list[Tensor]
    column_scales: list[Tensor]
    post_weight: Tensor | None = None
    post_eps: float = EPS
    post_adds_one: bool = False
    skip: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = EPS
    adds_one: bool = False
    quantized: torch.dtype | None = None
    granularity: str = "row"
    zero_scale: float = 1.0
    activation: ActivationName = None
    gated: bool = False
    residual: Tensor | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    bits: int = 0
    signed: bool = False
    encoding: str = "int"

    name = "fused_mm"
    returns = "Tensor[]"

    def check(self) -> list[Output]:
        x = self.x
        if x.ndim != 2 or 0 in (x.shape[1], *(b.shape[-1] for b in self.bs)):
            refuse_shape("x", x, "[M, K], with neither K nor any weight's N 0")
        if self.quantized is None and self.norm_weight is None:
            raise ValueError("norm_weight is None; it must be given unless quantized is")
        if self.granularity == "tensor":
            raise ValueError("granularity is tensor; it must be row or block")
        hidden = []
        if self.post_weight is not None or self.skip is not None:
            if self.post_weight is None or self.skip is None or self.skip.shape != x.shape:
                raise ValueError("post_weight and skip must be given together, and skip in the shape of x")
            check_tensor("x", x, HALF, x.device)
            check_tensor("skip", self.skip, HALF, x.device)
            check_norm(x, "post_weight", self.post_weight, self.post_eps)
            hidden = [Output(x.shape, x.dtype)]
        rows = self._rows(x).check()
        return [*self._matmul(*(x.new_empty(shape, dtype=dtype) for shape, dtype in rows)).check(), *rows, *hidden]

    def reference(self, out: Tensor, *others: Tensor) -> None:
        x, rows = self.x, others[: 1 + (self.quantized is not None)]
        if self.post_weight is not None and self.skip is not None:
            x = others[-1].copy_(normalized(x, self.post_weight, self.post_eps, self.post_adds_one) + self.skip)
        self._rows(x).reference(*rows)
        self._matmul(*rows).reference(out)

    def launch(self, kernel: Launch, plan: Plan, out: Tensor, *others: Tensor) -> None:
        call = replace(self, bs=[readable(plan, b) for b in self.bs])
        for request in call._matmul(*others[: 1 + (self.quantized is not None)]).requests(out) if len(out) else ():
            kernel(plan, replace(request, prologue=tuple(self._steps(*others))))

    def _steps(self, a: Tensor, *others: Tensor) -> Iterator[RowRequest]:
        x = self.x
        if self.post_weight is not None:
            yield RowRequest(
                others[-1], x, self.post_weight, self.post_eps, adds_one=self.post_adds_one, residual=self.skip
            )
            x = others[-1]
        scales, scale = (Scales.NONE, None) if self.quantized is None else (Scales[self.granularity.upper()], others[0])
        yield RowRequest(a, x, self.norm_weight, self.eps, scales, scale, self.zero_scale, self.adds_one)

    def _rows(self, x: Tensor) -> Call:
        if self.quantized is not None:
            return Quantize(
                x, self.quantized, self.granularity, self.norm_weight, self.eps, self.zero_scale, self.adds_one
            )
        assert self.norm_weight is not None
        return RmsNorm(x, self.norm_weight, self.eps, self.adds_one)

    def _matmul(self, a: Tensor, scale: Tensor | None = None) -> MatmulCall:
        bs, dtype, fast_accum = self.bs, self.out_dtype, self.fast_accum
        scales, biases = (list(given or [None] * len(bs)) for given in (self.scales_b, self.biases))
        if self.residual is not None and len(bs) != 1:
            raise ValueError("residual was given with several weights; it must be None")
        if self.bits:
            if scale is not None or fast_accum or dtype not in (None, a.dtype):
                raise ValueError("quantized, fast_accum or another out_dtype was given; packed weights take none")
            tensors = bs, self.scales_b, self.zeros, self.column_scales, self.biases
            return FusedMixedMm(
                a, *tensors, self.bits, self.signed, self.encoding, self.activation, self.gated, self.residual
            )
        if self.zeros or self.column_scales:
            raise ValueError("zeros or column_scales was given; they must be empty unless bits is")
        if self.gated:
            (b0, b1), (scale_b0, scale_b1), (bias0, bias1) = bs, scales, biases
            return DualMm(a, b0, b1, scale, scale_b0, scale_b1, bias0, bias1, self.activation, dtype, fast_accum)
        if len(bs) != 1:
            if self.activation is not None:
                raise ValueError("activation was given with several weights and no gate; it must be None")
            return MergedMm(a, bs, scale, self.scales_b, self.biases, dtype, fast_accum)
        epilogue = biases[0], self.activation, self.residual
        if scale is not None:
            (scale_b,) = self.scales_b
            return ScaledMm(a, bs[0], scale, scale_b, *epilogue, out_dtype=dtype, fast_accum=fast_accum)
        if self.scales_b or fast_accum or dtype not in (None, a.dtype):
            raise ValueError("scales_b, fast_accum or another out_dtype was given; they need quantized rows")
        return Mm(a, bs[0], *epilogue)


OPERATOR = Operator(FusedMm)
OP = OPERATOR.overload
