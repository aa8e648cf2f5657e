"""`merged_mm`: the products of one `a` with several weights, side by side in one output.

In the schema, an empty list stands for absent scales or biases.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.request import Form, Request
from cutlass_ops.ops import limits, scales
from cutlass_ops.ops.checks import (
    FP8,
    HALF,
    as_list,
    check_bias,
    check_scaling,
    check_tensor,
    checked_out_dtype,
    checked_width,
    partner_dtypes,
    refuse_shape,
)
from cutlass_ops.ops.matmul import MatmulCall, bias_term, scaled
from cutlass_ops.ops.operator import Operator, Output


def merged_mm(
    a: Tensor,
    bs: Sequence[Tensor],
    *,
    scale_a: Tensor | None = None,
    scales_b: Sequence[Tensor] | None = None,
    biases: Sequence[Tensor | None] | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Returns `a @ bs[i] * scale_a * scales_b[i] + biases[i]` for every `i`, concatenated along N and rounded once.

    The weights are read where they lie, and never concatenated.

    Args:
        a: `[M, K]`; e4m3, e5m2, bf16 or fp16.
        bs: one or more weights `[K, N]`, each with its own N. All of one dtype: FP8 if `a` is, else that of `a`.
        scale_a: float32, one value or `[M, 1]`. FP8 operands need it, and others take none.
        scales_b: likewise, one value or `[1, N]` for each weight.
        biases: for each weight None, `[N]` or `[1, N]`; bf16, fp16 or fp32.
        out_dtype: bf16, fp16 or fp32. By default bf16 for FP8 operands, and else their dtype.
        fast_accum: for FP8, keep the running sum in the tensor cores, which lose small terms.
    """
    scales_b = [] if scales_b is None else as_list("scales_b", scales_b)
    biases = [] if biases is None else as_list("biases", biases, may_hold_none=True)
    return OPERATOR(a, as_list("bs", bs), scale_a, scales_b, biases, out_dtype, fast_accum)


@dataclass
class MergedMm(MatmulCall):
    a: Tensor
    bs: list[Tensor]
    scale_a: Tensor | None
    scales_b: list[Tensor]
    biases: list[Tensor | None]
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False

    name = "merged_mm"

    def check(self) -> list[Output]:
        a, bs, device = self.a, self.bs, self.a.device
        check_tensor("a", a, (*FP8, *HALF), device)
        if a.ndim != 2:
            refuse_shape("a", a, "[M, K]")
        limits.check_dimensions("a", a)
        m, k = a.shape
        if not bs:
            raise ValueError("bs has 0 entries; it must be a list of at least one weight")
        check_scaling(a.dtype, self.fast_accum, scale_a=self.scale_a is not None, scales_b=bool(self.scales_b))
        for name, entries in (("scales_b", self.scales_b), ("biases", self.biases)):
            if entries and len(entries) != len(bs):
                raise ValueError(f"{name} has {len(entries)} entries; it must be a list of {len(bs)}, as bs")
        if self.scale_a is not None:
            _check_scale("scale_a", self.scale_a, "[M, 1]", (m, 1), device)

        width = 0
        for i, b in enumerate(bs):
            check_tensor(f"bs[{i}]", b, (bs[0].dtype,) if i else partner_dtypes(a), device)
            n = checked_width(f"bs[{i}]", b, k)
            if self.scales_b:
                _check_scale(f"scales_b[{i}]", self.scales_b[i], "[1, N]", (1, n), device)
            if self.biases:
                check_bias(f"biases[{i}]", self.biases[i], n, device)
            width += n
        limits.check_count("bs", width, "columns in all")
        return [Output((m, width), checked_out_dtype(a.dtype, self.out_dtype))]

    def requests(self, out: Tensor) -> Iterator[Request]:
        operands = out, self.a, self.bs, self.scale_a, self.scales_b
        yield scaled(*operands, [bias_term(*self.biases)], form=Form.MERGED, fast_accum=self.fast_accum)


def _check_scale(name: str, scale: Tensor, label: str, shape: tuple[int, int], device: torch.device) -> None:
    check_tensor(name, scale, scales.DTYPES, device)
    if not scales.is_plainly(scale, shape):
        refuse_shape(name, scale, f"one value or {label} = {list(shape)}")


OPERATOR = Operator(MergedMm)
OP = OPERATOR.overload
