"""`dual_mm`: two matmuls of one `a`, one gating the other, with neither product written to memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.request import Form, Request
from cutlass_ops.ops import gradients, library, limits, scales
from cutlass_ops.ops.batches import Sizes, Strided, fold
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    HALF,
    check_activation,
    check_scaling,
    check_tensor,
    checked_out_dtype,
    partner_dtypes,
    refuse_shape,
)
from cutlass_ops.ops.matmul import MatmulCall, bias_term, scaled
from cutlass_ops.ops.operator import Operator, Output
from cutlass_ops.ops.schema import ActivationName


def dual_mm(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    *,
    scale_a: Tensor | None = None,
    scale_b0: Tensor | None = None,
    scale_b1: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    activation: str | None = "silu",
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Returns `activation(a @ b0 * scale_a * scale_b0 + bias0) * (a @ b1 * scale_a * scale_b1 + bias1)`, rounded once.

    Batch dimensions broadcast as in `torch.matmul`. With bf16 or fp16 operands, they and the biases have gradients.

    Args:
        a: `[..., M, K]`; e4m3, e5m2, bf16 or fp16.
        b0: `[..., K, N]`, or `[..., K, 1]` for one column that serves all. FP8 if `a` is, else of its dtype.
        b1: likewise, of the dtype of `b0`, with a layout and batch dimensions of its own.
        scale_a: float32; FP8 operands need it, and others take none. One value, `[M, 1]`, or blocks `[M, K/128]`.
            Where `a` has batch dimensions, they may precede those shapes or `[1, 1]`.
        scale_b0: likewise for `b0`: one value, `[1, N]`, or blocks `[K/128, N/128]`.
        scale_b1: likewise for `b1`. All three scales are in blocks, or none is.
        bias0: `[N]` or `[..., 1, N]`; bf16, fp16 or fp32.
        bias1: likewise.
        activation: "relu", "gelu", "gelu_tanh", "silu", or None for the plain product of the two sides.
        out_dtype: bf16, fp16 or fp32. By default bf16 for FP8 operands, and else their dtype.
        fast_accum: for FP8 that is not in blocks, keep the running sum in the tensor cores, which lose small terms.
    """
    return OPERATOR(a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, out_dtype, fast_accum)


@dataclass
class DualMm(MatmulCall):
    a: Tensor
    b0: Tensor
    b1: Tensor
    scale_a: Tensor | None = None
    scale_b0: Tensor | None = None
    scale_b1: Tensor | None = None
    bias0: Tensor | None = None
    bias1: Tensor | None = None
    activation: ActivationName = "silu"
    out_dtype: torch.dtype | None = None
    fast_accum: bool = False

    name = "dual_mm"

    def check(self) -> list[Output]:
        a, b0, b1, device = self.a, self.b0, self.b1, self.a.device
        check_tensor("a", a, (*FP8, *HALF), device)
        check_tensor("b0", b0, partner_dtypes(a), device)
        check_tensor("b1", b1, (b0.dtype,), device)
        given = {name: getattr(self, name) for name in ("scale_a", "scale_b0", "scale_b1")}
        check_scaling(a.dtype, self.fast_accum, **{name: scale is not None for name, scale in given.items()})
        for name, scale in given.items():
            if scale is not None:
                check_tensor(name, scale, scales.DTYPES, device)
        check_activation(self.activation)
        shape = _checked_shape(a, b0, b1)
        for name, operand in (("a", a), ("b0", b0), ("b1", b1)):
            limits.check_dimensions(name, operand)
        limits.check_count("a", math.prod(shape[:-1]), "rows in the whole batch")
        for name, bias, b in (("bias0", self.bias0, b0), ("bias1", self.bias1, b1)):
            if bias is not None:
                check_tensor(name, bias, FLOATS, device)
                _check_bias_shape(name, bias, b, shape)
        scales.check(self._scales(), self.fast_accum)
        return [Output(shape, checked_out_dtype(a.dtype, self.out_dtype))]

    def requests(self, out: Tensor) -> Iterator[Request]:
        """A launch takes one batch dimension, so there is a request for each index of any others."""
        if out.numel() == 0:
            return
        (*batch, m, n), k, is_blockwise = out.shape, self.a.shape[-1], scales.is_blockwise(*self._scales())
        k_blocks, n_blocks = scales.block_count(k), scales.block_count(n)
        by_row = {"out": (m, n), "a": (m, k), "scale_a": (m, k_blocks if is_blockwise else 1)}
        by_side = {"b": (k, n), "scale_b": (k_blocks, n_blocks) if is_blockwise else (1, n), "bias": (1, n)}
        shapes = by_row | {f"{name}{side}": shape for name, shape in by_side.items() for side in (0, 1)}
        tensors = {name: x for name in shapes if (x := (vars(self) | {"out": out})[name]) is not None}
        whole = [Strided(x.shape, x.stride()).expand((*batch, *shapes[name])) for name, x in tensors.items()]
        count = len(by_row.keys() & tensors.keys())
        layouts, starts = fold(len(batch), whole[:count], whole[count:])
        for offsets in starts:
            views: Any = dict.fromkeys(shapes) | {
                name: x.as_strided(*layout, x.storage_offset() + offset)
                for (name, x), layout, offset in zip(tensors.items(), layouts, offsets, strict=True)
            }
            bs, scales_b, biases = ((views[f"{name}0"], views[f"{name}1"]) for name in by_side)
            terms = bias_term(*biases), Gate(activation=self.activation)
            yield scaled(
                views["out"], views["a"], bs, views["scale_a"], scales_b, terms, is_blockwise=is_blockwise,
                form=Form.BATCHED if views["out"].ndim == 3 else Form.DENSE, fast_accum=self.fast_accum,
            )  # fmt: skip

    def with_gradient(self, run: Callable[[], Tensor]) -> Tensor:
        if self.a.dtype in FP8:
            return library.without_gradient("dual_mm on FP8 operands", run, *vars(self).values())
        return gradients.with_gradient(run, self.a, [self.b0, self.b1], [self.bias0, self.bias1], self.activation)

    def _scales(self) -> list[scales.Scale]:
        if self.scale_a is None or self.scale_b0 is None or self.scale_b1 is None:
            return []
        return [
            scales.of_rows("scale_a", self.scale_a, self.a),
            scales.of_columns("scale_b0", self.scale_b0, self.b0),
            scales.of_columns("scale_b1", self.scale_b1, self.b1),
        ]


def _checked_shape(a: Tensor, b0: Tensor, b1: Tensor) -> Sizes:
    if a.ndim < 2:
        refuse_shape("a", a, "[..., M, K]")
    *batch, m, k = a.shape
    if b0.ndim == b1.ndim == 2 and (usual := b0.shape) == b1.shape and usual[0] == k:
        return *batch, m, usual[1]
    n = 1
    for name, b in (("b0", b0), ("b1", b1)):
        if b.ndim < 2 or b.shape[-2] != k:
            refuse_shape(name, b, f"[..., K, N] with K = {k}, as in a")
        *own, width = b.shape
        merged = _broadcast([*batch, 1, n], [*own[:-1], 1, width])
        if merged is None:
            columns = "" if name == "b0" else f", with N = {n} as in b0, or 1"
            refuse_shape(name, b, f"[..., K, N] after dimensions that broadcast with {batch}{columns}")
        *batch, _, n = merged
    return *batch, m, n


def _broadcast(first: list[int], second: list[int]) -> list[int] | None:
    """Returns the broadcast of two shapes or None, with no needless guard on a symbolic size."""
    if len(first) < len(second):
        first, second = second, first
    spare = len(first) - len(second)
    merged = first[:spare]
    for x, y in zip(first[spare:], second, strict=True):
        if not _is_one(x) and (_is_one(y) or x == y or y == 1):
            merged.append(x)
        elif x == 1:
            merged.append(y)
        else:
            return None
    return merged


def _is_one(size: int) -> bool:
    """A symbolic size is asked last, if at all: that would be a guard, or an error if it has no hint."""
    return isinstance(size, int) and size == 1


def _check_bias_shape(name: str, bias: Tensor, b: Tensor, out: Sequence[int]) -> None:
    shape, n = bias.shape, out[-1]
    if 0 < len(shape) <= len(out) and (shape[-1] == b.shape[-1] or shape[-1] == n):
        outer = zip(reversed(shape[:-1]), (1, *reversed(out[:-2])), strict=False)
        if len(shape) == 1 or all(_is_one(size) or size == full for size, full in outer):
            return
    batch = f", after dimensions that broadcast to {list(out[:-2])}" if len(out) > 2 else ""
    refuse_shape(name, bias, f"[N] or [1, N] with N = {n}{batch}")


OPERATOR = Operator(DualMm)
OP = OPERATOR.overload
