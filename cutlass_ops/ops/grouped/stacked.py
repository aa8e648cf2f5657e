"""A call of `grouped_mm` on stacked groups: its checks, and the matmul that it asks for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.epilogue.term import Term
from cutlass_ops.kernels.gemm.prologue.gather import Gather
from cutlass_ops.kernels.gemm.request import Form, Request
from cutlass_ops.ops import library, limits, scales
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    HALF,
    INDICES,
    check_activation,
    check_scaling,
    check_tensor,
    checked_out_dtype,
    partner_dtypes,
    refuse_shape,
)
from cutlass_ops.ops.grouped import backward
from cutlass_ops.ops.grouped.gate import why_invalid
from cutlass_ops.ops.matmul import MatmulCall, activation_term, bias_term, scaled
from cutlass_ops.ops.operator import Output
from cutlass_ops.ops.schema import ActivationName


@dataclass
class GroupedMm(MatmulCall):
    a: Tensor
    b: Tensor
    offs: Tensor | None = None
    scale_a: Tensor | None = None
    scale_b: Tensor | None = None
    bias: Tensor | None = None
    activation: ActivationName = None
    gated: bool = False
    gather: Tensor | None = None
    row_weight: Tensor | None = None
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False
    interleaved: bool = False
    gate_limit: float | None = None
    gate_alpha: float | None = None
    up_offset: float | None = None

    name = "grouped_mm"

    @property
    def gate(self) -> Gate:
        """The gate's options, without the activation."""
        return Gate(self.interleaved, self.gate_limit, self.gate_alpha, self.up_offset)

    @property
    def nonlinearity(self) -> Term | None:
        return replace(self.gate, activation=self.activation) if self.gated else activation_term(self.activation)

    def check(self) -> list[Output]:
        a, b, device = self.a, self.b, self.a.device
        check_tensor("a", a, (*FP8, *HALF), device)
        check_tensor("b", b, partner_dtypes(a), device)
        check_scaling(a.dtype, self.fast_accum, scale_a=self.scale_a is not None, scale_b=self.scale_b is not None)
        check_activation(self.activation)
        dtype = checked_out_dtype(a.dtype, self.out_dtype)
        groups = _checked_groups(a, b, self.offs)
        self._check_scales()
        n, m = self._checked_width(groups), self._checked_rows()
        for name in ("a", "b", "offs", "gather"):
            if (tensor := getattr(self, name)) is not None:
                limits.check_dimensions(name, tensor)
        return [Output((groups, m, n) if a.ndim == b.ndim else (m, n), dtype)]

    def requests(self, out: Tensor) -> Iterator[Request]:
        a, b, scale_a, scale_b = self.a, self.b, self.scale_a, self.scale_b
        in_blocks, is_ragged_n = is_blockwise(a, b, scale_a, scale_b), a.ndim > b.ndim
        if scale_a is not None and scale_b is not None and not in_blocks:
            columns = list(map(_as_column, (scale_a, scale_b), _scale_shapes(a, b, self.offs)))
            scale_a, scale_b = columns[is_ragged_n], columns[not is_ragged_n].mT
        if is_ragged_n:  # Groups of columns are groups of rows of the transpose.
            out, a, b = out.mT, b.mT, a.mT
        terms = (
            bias_term(None if self.bias is None else self.bias.unsqueeze(1)),
            self.nonlinearity,
            None if self.row_weight is None else RowWeight(self.row_weight.unsqueeze(1)),
        )
        yield scaled(
            out, a, [b], scale_a, [scale_b], terms, is_blockwise=in_blocks, fast_accum=self.fast_accum,
            form=Form.BATCHED if a.ndim == 3 else Form.RAGGED_M if b.ndim == 3 else Form.RAGGED_K,
            offsets=self.offs, gather=None if self.gather is None else Gather(self.gather),
        )  # fmt: skip

    def with_gradient(self, run: Callable[[], Tensor]) -> Tensor:
        if self.a.dtype in FP8:
            return library.without_gradient(backward.REFUSED, run, *vars(self).values())
        tensors = self.a, self.b, self.bias, self.row_weight, self.offs, self.gather
        return backward.Stacked.apply(*tensors, self.nonlinearity, run)

    def _check_scales(self) -> None:
        a, b, scale_a, scale_b = self.a, self.b, self.scale_a, self.scale_b
        if scale_a is not None and scale_b is not None:
            check_tensor("scale_a", scale_a, scales.DTYPES, a.device)
            check_tensor("scale_b", scale_b, scales.DTYPES, a.device)
            shape_a, shape_b = _scale_shapes(a, b, self.offs)
            given = _described("scale_a", scale_a, shape_a, a, b), _described("scale_b", scale_b, shape_b, a, b)
            scales.check(given, self.fast_accum)

    def _checked_width(self, groups: int) -> int:
        """Checks the bias and the gate, and returns the output's N."""
        b, bias, n = self.b, self.bias, self.b.shape[-1]
        if bias is not None:
            if b.ndim == 2:
                raise ValueError("bias was given, but b is 2D; it must be None unless b is [G, K, N] or a list")
            check_tensor("bias", bias, FLOATS, b.device)
            if bias.ndim != 2 or bias.shape != (groups, n):
                refuse_shape("bias", bias, f"[G, N] = [{groups}, {n}]")
        if self.gated and b.ndim == 2:
            raise ValueError("gated is True, but b is 2D; it must be False unless b is [G, K, N] or a list")
        if self.gated and n % 2 != 0:
            refuse_shape("b", b, "[G, K, N] with N even, as gated is True")
        in_blocks = self.interleaved and is_blockwise(self.a, b, self.scale_a, self.scale_b)
        if reason := why_invalid(self.gate, self.gated, self.activation, in_blocks):
            raise ValueError(reason)
        return n // 2 if self.gated else n

    def _checked_rows(self) -> int:
        """Checks the gather and the rows' weights, and returns the output's M."""
        a, b, gather, row_weight, m = self.a, self.b, self.gather, self.row_weight, self.a.shape[-2]
        for name, by_row in (("gather", gather), ("row_weight", row_weight)):
            if by_row is not None and a.ndim >= b.ndim:
                raise ValueError(
                    f"{name} was given with a {a.ndim}D a and a {b.ndim}D b; it must be None except in 2D×3D"
                )
        if gather is not None:
            check_tensor("gather", gather, INDICES, a.device)
            if gather.ndim != 1:
                refuse_shape("gather", gather, "[M]")
            m = gather.shape[0]
        if row_weight is not None:
            check_tensor("row_weight", row_weight, FLOATS, a.device)
            if row_weight.ndim != 1 or row_weight.shape[0] != m:
                refuse_shape("row_weight", row_weight, f"[M] = [{m}], by row of the output")
        return m


def is_blockwise(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> bool:
    return b.ndim == 3 and (_is_in_blocks(scale_a, a) or _is_in_blocks(scale_b, b))


def _is_in_blocks(scale: Tensor | None, operand: Tensor) -> bool:
    return scale is not None and scale.ndim == operand.ndim and scale.numel() != 1


def _scale_shapes(a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A scale is a single vector along the dimension that the offsets cut, and else one for each group."""
    groups, m, n = (a if offs is None else offs).shape[0], a.shape[-2], b.shape[-1]
    return (m,) if a.ndim < b.ndim else (groups, m), (n,) if b.ndim < a.ndim else (groups, n)


def _as_column(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    return scale.view(1, 1) if scale.numel() == 1 else scale.view(*shape, 1)


def _checked_groups(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    """Checks that the three make one of the four forms, and returns G."""
    if a.ndim not in (2, 3):
        refuse_shape("a", a, "[M, K] or [G, M, K]")
    if b.ndim not in (2, 3) or b.shape[-2] != a.shape[-1]:
        refuse_shape("b", b, f"[G, K, N] or [K, N] with K = {a.shape[-1]}, as in a")
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise ValueError("offs was given, but a and b are both 3D; it must be None")
        if b.shape[0] != a.shape[0]:
            refuse_shape("b", b, f"[G, K, N] with G = {a.shape[0]}, as in a")
        return a.shape[0]
    if offs is None:
        raise ValueError("offs is None; it must be given where a or b is 2D")
    check_tensor("offs", offs, (torch.int32,), a.device)
    if offs.ndim != 1:
        refuse_shape("offs", offs, "[G]")
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim == 3 and operand.shape[0] != offs.shape[0]:
            refuse_shape("offs", offs, f"[G] with G = {operand.shape[0]}, as in {name}")
    return offs.shape[0]


def _described(name: str, scale: Tensor, shape: tuple[int, ...], a: Tensor, b: Tensor) -> scales.Scale:
    """Returns every shape that the scale may have in this form. `shape` is its plain one."""
    along, stacked = "M" if name == "scale_a" else "N", "G, " if len(shape) == 2 else ""
    rowwise = {f"[{stacked}{along}]": shape}
    if a.ndim == b.ndim == 2:
        rowwise[f"[G * {along}]"] = (shape[0] * shape[1],)
    if b.ndim == 2:
        return scales.Scale(name, scale, rowwise, {}).without_blocks("blockwise scales need a 3D b or lists")
    k_blocks, n_blocks = map(scales.block_count, b.shape[1:])
    if name == "scale_a":
        return scales.Scale(name, scale, rowwise, {f"[{stacked}M, K/128]": (*shape, k_blocks)})
    return scales.Scale(name, scale, rowwise, {"[G, K/128, N/128]": (shape[0], k_blocks, n_blocks)})
