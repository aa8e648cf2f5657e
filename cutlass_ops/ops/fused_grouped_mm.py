"""`fused_grouped_mm`: the experts' last matmul, with each token's weighted sum and residual. Only the pass calls it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.common.router import MAX_CHOICES
from cutlass_ops.kernels.common.rows import RUN
from cutlass_ops.kernels.gemm.combine import Combine
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.checks import FLOATS, check_residual, check_tensor, checked_out_dtype, refuse_shape
from cutlass_ops.ops.grouped.stacked import GroupedMm
from cutlass_ops.ops.grouped_mixed_mm import GroupedMixedMm
from cutlass_ops.ops.matmul import MatmulCall
from cutlass_ops.ops.operator import Call, Launch, Operator, Output
from cutlass_ops.ops.packed_operand import readable


@dataclass
class FusedGroupedMm(Call):
    """The rows of a `grouped_mm` are rounded to `rows_dtype`, and then added up in fp32 as `Combine` says.

    With `bits`, the weights are packed: `b` is their data and `scale_b` their scales, as in `grouped_mixed_mm`.
    """

    a: Tensor
    b: Tensor
    offs: Tensor
    places: Tensor
    weights: Tensor
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    rows_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    bits: int = 0
    signed: bool = False
    encoding: str = "int"
    zeros: Tensor | None = None
    column_scales: Tensor | None = None

    name = "fused_grouped_mm"

    def check(self) -> list[Output]:
        a, b, places, device = self.a, self.b, self.places, self.a.device
        (*_, n), _ = self._matmul().check()[0]
        if a.ndim != 2 or b.ndim < 3 or n % RUN:
            refuse_shape("b", b, f"[G, K, N] with N a multiple of {RUN}, beside a 2D a")
        check_tensor("places", places, (torch.int64,), device)
        check_tensor("weights", self.weights, FLOATS, device)
        if places.ndim != 2 or not 0 < places.shape[1] <= MAX_CHOICES or places.numel() != a.shape[0]:
            refuse_shape(
                "places", places, f"[tokens, choices], with up to {MAX_CHOICES} choices and a row of a for each"
            )
        if self.weights.shape != places.shape:
            refuse_shape("weights", self.weights, f"{list(places.shape)}, as places")
        check_residual(self.residual, places.shape[0], n, device)
        return [Output((places.shape[0], n), checked_out_dtype(a.dtype, self.out_dtype))]

    def reference(self, out: Tensor) -> None:
        ((shape, dtype),) = self._matmul().check()
        self._matmul().reference(rows := out.new_empty(shape, dtype=dtype))
        exists = (self.places >= 0) & (self.places < len(rows))
        terms = rows[self.places.where(exists, 0)].float() * self.weights[..., None]
        total = terms.where(exists[..., None], 0).sum(1)
        out.copy_(total if self.residual is None else total + self.residual)

    def launch(self, kernel: Launch, plan: Plan, out: Tensor) -> None:
        if out.numel() == 0:
            return
        rows = plan.empty(*self._matmul().check()[0])
        places, weights = (x if x.is_contiguous() else plan.copy(x) for x in (self.places, self.weights))
        residual = None if self.residual is None else plan.with_aligned_rows(self.residual)
        for request in replace(self, b=readable(plan, self.b))._matmul().requests(rows):
            kernel(plan, replace(request, combine=Combine(out, rows, places, weights, residual)))

    def _matmul(self) -> MatmulCall:
        if self.bits:
            if self.scale_b is None or self.scale_a is not None or self.fast_accum:
                raise ValueError("packed weights need scale_b, and take neither scale_a nor fast_accum")
            weight = self.b, self.scale_b, self.zeros, self.bits, self.signed, self.encoding, self.column_scales
            return GroupedMixedMm(self.a, *weight, self.offs, self.bias, out_dtype=self.rows_dtype)
        if self.zeros is not None or self.column_scales is not None:
            raise ValueError("zeros or column_scales was given; they must be None unless bits is")
        operands = self.a, self.b, self.offs, self.scale_a, self.scale_b, self.bias
        return GroupedMm(*operands, out_dtype=self.rows_dtype, fast_accum=self.fast_accum)


OPERATOR = Operator(FusedGroupedMm)
OP = OPERATOR.overload
