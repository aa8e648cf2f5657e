"""The op behind `grouped_mm` on lists: each group has its own sizes and its own tensors.

In the schema, an empty list stands for absent scales or biases.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.term import Term
from cutlass_ops.kernels.gemm.request import Form, Request
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import library, limits, scales
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    HALF,
    check_activation,
    check_bias,
    check_scaling,
    check_tensor,
    checked_out_dtype,
    partner_dtypes,
    refuse_shape,
)
from cutlass_ops.ops.grouped import backward
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term, scaled
from cutlass_ops.ops.operator import Launch, Operator, Output
from cutlass_ops.ops.schema import ActivationName


@dataclass
class GroupedMmList(MatmulCall):
    a: list[Tensor]
    b: list[Tensor]
    scale_a: list[Tensor]
    scale_b: list[Tensor]
    bias: list[Tensor]
    activation: ActivationName = None
    gated: bool = False
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False

    name = "grouped_mm_list"
    returns = "Tensor[]"

    @property
    def nonlinearity(self) -> Term | None:
        return Gate(activation=self.activation) if self.gated else activation_term(self.activation)

    def check(self) -> list[Output]:
        a, b, bias = self.a, self.b, self.bias
        if not a:
            raise ValueError("a has 0 entries; it must be a list of at least one group")
        device = a[0].device
        check_length("b", b, len(a))
        _check_list("a", a, len(a), (*FP8, *HALF), device)
        _check_list("b", b, len(a), partner_dtypes(a[0]), device)
        check_scaling(a[0].dtype, self.fast_accum, scale_a=bool(self.scale_a), scale_b=bool(self.scale_b))
        check_activation(self.activation)
        dtype = checked_out_dtype(a[0].dtype, self.out_dtype)
        _check_list("scale_a", self.scale_a, len(a), scales.DTYPES, device)
        _check_list("scale_b", self.scale_b, len(a), scales.DTYPES, device)
        _check_list("bias", bias, len(a), FLOATS, device)

        outputs = []
        for i, (left, right) in enumerate(zip(a, b, strict=True)):
            m, n = limits.checked_sizes(left, right, f"a[{i}]", f"b[{i}]")
            if self.gated and n % 2 != 0:
                refuse_shape(f"b[{i}]", right, "[K, N] with N even, as gated is True")
            if bias:
                check_bias(f"bias[{i}]", bias[i], n, device)
            outputs.append(Output((m, n // 2 if self.gated else n), dtype))
        scales.check(list(self._scales()), self.fast_accum)
        return outputs

    def requests(self, *outs: Tensor) -> Iterator[Request]:
        in_blocks = scales.is_blockwise(*self._scales())
        for out, a, b, scale_a, scale_b, bias in zip_longest(
            outs, self.a, self.b, self.scale_a, self.scale_b, self.bias
        ):
            scale_a = scale_a.unsqueeze(1) if scale_a is not None and scale_a.ndim == 1 else scale_a
            yield scaled(
                out, a, [b], scale_a, [scale_b], (bias_term(bias), self.nonlinearity), is_blockwise=in_blocks,
                form=Form.LIST, fast_accum=self.fast_accum,
            )  # fmt: skip

    def launch(self, kernel: Launch, plan: Plan, *outs: Tensor) -> None:
        kernel(plan, list(self.requests(*outs)))

    def with_gradient(self, run: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Autograd sees neither into a list of inputs nor into a list of outputs."""
        if self.a and self.a[0].dtype in FP8:
            return list(library.without_gradient(backward.REFUSED, lambda: tuple(run()), *vars(self).values()))
        return list(backward.Listed.apply(self.nonlinearity, lambda: tuple(run()), *self.a, *self.b, *self.bias))

    def _scales(self) -> Iterator[scales.Scale]:
        """The scales are shaped as in `scaled_mm`, or 1D."""
        for i, (a, b, scale_a, scale_b) in enumerate(zip(self.a, self.b, self.scale_a, self.scale_b, strict=False)):
            rows, columns = scales.of_rows(f"scale_a[{i}]", scale_a, a), scales.of_columns(f"scale_b[{i}]", scale_b, b)
            yield rows._replace(rowwise={"[M]": (a.shape[0],), **rows.rowwise})
            yield columns._replace(rowwise={"[N]": (b.shape[1],), **columns.rowwise})


def check_length(name: str, tensors: Sequence[object], groups: int) -> None:
    if len(tensors) != groups:
        raise ValueError(f"{name} has {len(tensors)} entries; it must be a list of {groups}, as a")


def _check_list(
    name: str, tensors: Sequence[Tensor], groups: int, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """The first entry has one of the dtypes, and the others have the first's."""
    if tensors:
        check_length(name, tensors, groups)
        check_tensor(f"{name}[0]", tensors[0], dtypes, device)
        for i, tensor in enumerate(tensors):
            check_tensor(f"{name}[{i}]", tensor, (tensors[0].dtype,), device)


OPERATOR = Operator(GroupedMmList)
OP = OPERATOR.overload
