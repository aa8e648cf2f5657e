"""`mixed_mm`: bf16 or fp16 activations by a packed weight of 4 or 8 bits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from cutlass_ops.kernels.gemm.request import Request
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import limits
from cutlass_ops.ops.checks import HALF, check_activation, check_bias, check_tensor, refuse_shape, refuse_type
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term
from cutlass_ops.ops.operator import Launch, Operator, Output
from cutlass_ops.ops.packed_operand import PackedOperand, readable, scale_term
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.ops.schema import ActivationName


def mixed_mm(a: Tensor, weight: PackedWeight, *, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Returns `activation(a @ weight + bias)`, summed in fp32, as `[..., N]` in the dtype of `a`.

    Args:
        a: `[..., K]`, bf16 or fp16.
        weight: `[K, N]`, from `pack_weight`, `from_gptq` or `from_awq`.
        bias: `[N]` or `[1, N]`; bf16, fp16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
    """
    return call_with(OPERATOR, a, weight, bias, activation)


def call_with(op: Callable[..., Tensor], a: Tensor, weight: PackedWeight, bias: Any, activation: Any) -> Tensor:
    """Gives the rows of `a` and the tensors of the weight to an op with the schema of `MixedMm`."""
    if not isinstance(a, Tensor):
        refuse_type("a", a, "a tensor")
    if not isinstance(weight, PackedWeight):
        refuse_type("weight", weight, "a PackedWeight, such as pack_weight returns")
    held: dict[str, Any] = weight._buffers  # As a module's attribute, each would take a microsecond.
    shape, data, permutation = a.shape, held["data"], held["permutation"]
    if weight.experts:
        raise ValueError(f"weight is a stack of {weight.experts}; it must be [K, N]. grouped_mm takes a stack")
    if not shape or shape[-1] != weight.k:
        refuse_shape("a", a, f"[..., K] with K = {weight.k}, as in weight")
    if data.device != a.device:
        raise ValueError(f"weight is on {data.device}; it must be on {a.device}, with the first argument")
    rows = a if len(shape) == 2 else a.flatten(0, -2) if len(shape) > 2 else a.unsqueeze(0)
    if permutation is not None:
        rows = rows.index_select(1, permutation)
    out = op(
        rows, data, held["scales"], held["zeros"], weight.bits, weight.signed, bias, activation, weight.encoding,
        held["column_scales"],
    )  # fmt: skip
    return out if len(shape) == 2 else out.view(*shape[:-1], out.shape[1])


def check_rows(a: Tensor) -> None:
    check_tensor("a", a, HALF, a.device)
    if a.ndim != 2:
        refuse_shape("a", a, "[M, K]")
    limits.check_dimensions("a", a)


@dataclass
class MixedMm(MatmulCall):
    a: Tensor
    data: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    signed: bool
    bias: Tensor | None = None
    activation: ActivationName = None
    encoding: str = "int"
    column_scales: Tensor | None = None

    name = "mixed_mm"

    @property
    def operand(self) -> PackedOperand:
        return PackedOperand(*(getattr(self, name) for name in PackedOperand._fields))

    def check(self) -> list[Output]:
        a = self.a
        check_rows(a)
        n = self.operand.check(a.shape[1], a.device)
        limits.check_count("weight", n, "columns")
        check_bias("bias", self.bias, n, a.device)
        check_activation(self.activation)
        return [Output((a.shape[0], n), a.dtype)]

    def launch(self, kernel: Launch, plan: Plan, *outs: Tensor) -> None:
        MatmulCall.launch(replace(self, data=readable(plan, self.data)), kernel, plan, *outs)

    def requests(self, out: Tensor) -> Iterator[Request]:
        operand, k = self.operand, self.a.shape[1]
        terms = scale_term(k, operand), bias_term(self.bias), activation_term(self.activation)
        yield Request(out, self.a, (operand.weight,), tuple(filter(None, terms)), format=operand.format(k))


OPERATOR = Operator(MixedMm)
OP = OPERATOR.overload
