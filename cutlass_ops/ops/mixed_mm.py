"""`mixed_mm`: bf16 or fp16 activations by a weight of 4-bit or 8-bit integers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.scale import ColumnScale
from cutlass_ops.kernels.gemm.formats.packed import Packed
from cutlass_ops.kernels.gemm.request import Request, Weight
from cutlass_ops.ops import limits, packed_layout
from cutlass_ops.ops.checks import (
    HALF,
    check_activation,
    check_bias,
    check_tensor,
    refuse_shape,
    refuse_type,
)
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term
from cutlass_ops.ops.operator import Operator, Output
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
    if not isinstance(a, Tensor):
        refuse_type("a", a, "a tensor")
    if not isinstance(weight, PackedWeight):
        refuse_type("weight", weight, "a PackedWeight, such as pack_weight returns")
    held: dict[str, Any] = weight._buffers  # As a module's attribute, each would take a microsecond.
    shape, data, permutation = a.shape, held["data"], held["permutation"]
    if not shape or shape[-1] != weight.k:
        refuse_shape("a", a, f"[..., K] with K = {weight.k}, as in weight")
    if data.device != a.device:
        raise ValueError(f"weight is on {data.device}; it must be on {a.device}, with the first argument")
    rows = a if len(shape) == 2 else a.flatten(0, -2) if len(shape) > 2 else a.unsqueeze(0)
    if permutation is not None:
        rows = rows.index_select(1, permutation)
    out = OPERATOR(rows, data, held["scales"], held["zeros"], weight.bits, weight.signed, bias, activation)
    return out if len(shape) == 2 else out.view(*shape[:-1], out.shape[1])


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

    name = "mixed_mm"

    def check(self) -> list[Output]:
        a = self.a
        check_tensor("a", a, HALF, a.device)
        if a.ndim != 2:
            refuse_shape("a", a, "[M, K]")
        packed_layout.check_tensors(self.data, self.scales, self.zeros, a.shape[1], self.bits, self.signed, a.device)
        n = self.scales.shape[1]
        limits.check_dimensions("a", a)
        limits.check_count("weight", n, "columns")
        check_bias("bias", self.bias, n, a.device)
        check_activation(self.activation)
        return [Output((a.shape[0], n), a.dtype)]

    def requests(self, out: Tensor) -> Iterator[Request]:
        scales, zeros = self.scales, self.zeros
        group = 0 if len(scales) == 1 else self.a.shape[1] // len(scales)
        packed = Packed(self.bits, self.signed, group, scales.dtype, None if zeros is None else zeros.dtype)
        weight = Weight(self.data.mT, scales if group else None, zeros)
        terms = None if group else ColumnScale((scales,)), bias_term(self.bias), activation_term(self.activation)
        yield Request(out, self.a, (weight,), tuple(filter(None, terms)), format=packed)


OPERATOR = Operator(MixedMm)
OP = OPERATOR.overload
