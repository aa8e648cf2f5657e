"""The op behind `grouped_mm` where `b` is a stack of packed weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.request import Request
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops.checks import check_tensor, refuse_shape
from cutlass_ops.ops.grouped.stacked import GroupedMm
from cutlass_ops.ops.matmul import MatmulCall
from cutlass_ops.ops.mixed_mm import check_rows
from cutlass_ops.ops.operator import Launch, Operator, Output
from cutlass_ops.ops.packed_operand import PackedOperand, readable, scale_term
from cutlass_ops.ops.schema import ActivationName


@dataclass
class GroupedMixedMm(MatmulCall):
    """The weight's fields are those of `mixed_mm`, with the groups first. The others are those of `grouped_mm`."""

    a: Tensor
    data: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    signed: bool
    encoding: str
    column_scales: Tensor | None
    offs: Tensor
    bias: Tensor | None = None
    activation: ActivationName = None
    gated: bool = False
    gather: Tensor | None = None
    row_weight: Tensor | None = None
    out_dtype: torch.dtype | None = None
    interleaved: bool = False
    gate_limit: float | None = None
    gate_alpha: float | None = None
    up_offset: float | None = None

    name = "grouped_mixed_mm"

    @property
    def operand(self) -> PackedOperand:
        return PackedOperand(*(getattr(self, name) for name in PackedOperand._fields))

    def check(self) -> list[Output]:
        check_rows(self.a)
        check_tensor("offs", self.offs, (torch.int32,), self.a.device)
        if self.offs.ndim != 1 or self.data.shape[:1] != self.offs.shape:
            refuse_shape("offs", self.offs, f"[G] = {list(self.data.shape[:1])}, as in b")
        n = self.operand.check(self.a.shape[1], self.a.device, self.offs.shape)
        step = 2 * self.operand.format(self.a.shape[1]).block_n
        if self.gated and not self.interleaved and self.bits == 4 and n % step:
            raise ValueError(f"b has {n} columns of 4 bits; it must be a multiple of {step} to be halved")
        return self._plain().check()

    def launch(self, kernel: Launch, plan: Plan, *outs: Tensor) -> None:
        MatmulCall.launch(replace(self, data=readable(plan, self.data)), kernel, plan, *outs)

    def requests(self, out: Tensor) -> Iterator[Request]:
        operand, k = self.operand, self.a.shape[1]
        for request in self._plain().requests(out):
            terms = tuple(filter(None, (scale_term(k, operand), *request.terms)))
            yield replace(request, weights=(operand.weight,), terms=terms, format=operand.format(k))

    def _plain(self) -> GroupedMm:
        """Returns the same call on a stand-in for the widened weight."""
        b = self.a.new_empty(()).expand(self.scales.shape[0], self.a.shape[1], self.scales.shape[2])
        own = {name: x for name, x in vars(self).items() if name not in PackedOperand._fields}
        return GroupedMm(b=b, **own)


OPERATOR = Operator(GroupedMixedMm)
OP = OPERATOR.overload
