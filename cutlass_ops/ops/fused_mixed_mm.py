"""`fused_mixed_mm`: packed weights that share their input, or one with a residual. Only the pass calls it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.residual import Residual
from cutlass_ops.kernels.gemm.request import Form, Request
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import limits
from cutlass_ops.ops.checks import check_activation, check_bias, check_residual
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term
from cutlass_ops.ops.mixed_mm import check_rows
from cutlass_ops.ops.operator import Launch, Operator, Output
from cutlass_ops.ops.packed_operand import PackedOperand, readable, scale_term
from cutlass_ops.ops.schema import ActivationName


@dataclass
class FusedMixedMm(MatmulCall):
    """One `mixed_mm` plus a residual; several, side by side; or if `gated`, `activation(first) * second`.

    The lists have an entry for each weight, or none. The weights agree in their format.
    """

    a: Tensor
    data: list[Tensor]
    scales: list[Tensor]
    zeros: list[Tensor]
    column_scales: list[Tensor]
    biases: list[Tensor | None]
    bits: int
    signed: bool
    encoding: str = "int"
    activation: ActivationName = None
    gated: bool = False
    residual: Tensor | None = None

    name = "fused_mixed_mm"

    @property
    def operands(self) -> list[PackedOperand]:
        none = [None] * len(self.data)
        tensors = zip(self.data, self.scales, self.zeros or none, self.column_scales or none, strict=True)
        format = self.bits, self.signed, self.encoding
        return [PackedOperand(data, scales, zeros, *format, by_column) for data, scales, zeros, by_column in tensors]

    def check(self) -> list[Output]:
        a, count = self.a, len(self.data)
        check_rows(a)
        if not count or (self.gated and count != 2):
            raise ValueError(f"data has {count} entries; it must have {'2, as gated is True' if count else 'some'}")
        for name in ("scales", "zeros", "column_scales", "biases"):
            if (length := len(getattr(self, name))) != count and (length or name == "scales"):
                raise ValueError(f"{name} has {length} entries; it must be a list of {count}, as data")
        (m, k), operands = a.shape, self.operands
        widths = [operand.check(k, a.device) for operand in operands]
        if any(operand.format(k) != operands[0].format(k) for operand in operands[1:]):
            raise ValueError("scales or zeros differ between the weights; they must agree in dtype and group size")
        for i, bias in enumerate(self.biases):
            check_bias(f"biases[{i}]", bias, widths[i], a.device)
        check_activation(self.activation)
        if self.gated and widths[0] != widths[1]:
            raise ValueError(f"the weights have {widths} columns; they must have as many, as gated is True")
        if count > 1 and (self.residual is not None or (self.activation and not self.gated)):
            raise ValueError("residual or activation was given with several weights; only a gate takes an activation")
        n = widths[0] if self.gated else sum(widths)
        limits.check_count("data", n, "columns in all")
        check_residual(self.residual, m, n, a.device)
        return [Output((m, n), a.dtype)]

    def launch(self, kernel: Launch, plan: Plan, *outs: Tensor) -> None:
        MatmulCall.launch(replace(self, data=[readable(plan, each) for each in self.data]), kernel, plan, *outs)

    def requests(self, out: Tensor) -> Iterator[Request]:
        operands, k = self.operands, self.a.shape[1]
        terms = (
            scale_term(k, *operands),
            bias_term(*self.biases),
            Gate(activation=self.activation) if self.gated else activation_term(self.activation),
            None if self.residual is None else Residual(self.residual),
        )
        yield Request(
            out, self.a, tuple(operand.weight for operand in operands), tuple(filter(None, terms)),
            Form.DENSE if self.gated or len(operands) == 1 else Form.MERGED, format=operands[0].format(k),
        )  # fmt: skip


OPERATOR = Operator(FusedMixedMm)
OP = OPERATOR.overload
