"""`dual_mm`: two matmuls of one `a`, one gating the other, with neither product written to memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import affine, finish
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import gradients, library, limits, shortcut
from cutlass_ops.ops.batches import Sizes, Strided, fold
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    HALF,
    check_activation,
    check_are_tensors,
    check_option_types,
    check_scaling,
    check_tensor,
    checked_out_dtype,
    refuse_shape,
)
from cutlass_ops.ops.scales import block_count, blockwise_product, is_blockwise, of_columns, of_rows

_OPERAND_DTYPES = (*FP8, *HALF)
_SCALE_DTYPES = (torch.float32,)
_TENSORS = ("out", "a", "b0", "b1", "scale_a", "scale_b0", "scale_b1", "bias0", "bias1")  # as a launcher takes them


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
    check_are_tensors(
        {"a": a, "b0": b0, "b1": b1},
        {"scale_a": scale_a, "scale_b0": scale_b0, "scale_b1": scale_b1, "bias0": bias0, "bias1": bias1},
    )
    check_option_types(activation, out_dtype, fast_accum)
    return OP(a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, out_dtype, fast_accum)


def run_into(
    out: Tensor,
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None = None,
    scale_b0: Tensor | None = None,
    scale_b1: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    activation: str | None = "silu",
    fast_accum: bool = False,
) -> None:
    """Writes the result to `out`, whose rows are contiguous. The arguments are already checked."""
    _check_limits(a, b0, b1, out.shape)
    kernel = dispatch.kernel_for("dual_mm", out.device)
    if kernel is None:
        out.copy_(reference(a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, out.dtype, fast_accum))
        return
    if bias0 is not None and bias1 is not None and bias0.dtype != bias1.dtype:
        bias0, bias1 = bias0.float(), bias1.float()
    tensors: list[Any] = [out, a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1]
    blockwise, launches = _plan(fast_accum, *[None if x is None else (x.shape, x.stride()) for x in tensors])
    for launch in launches:
        views = tensors.copy()
        for i, shape, strides, offset in launch:
            tensor = tensors[i]
            views[i] = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
        kernel(*views, activation, fast_accum, blockwise=blockwise)


@functools.lru_cache(maxsize=1024)
def _plan(fast_accum: bool, *layouts: Any) -> tuple[bool, list[list[tuple[int, Sizes, Sizes, int]]]]:
    """From the shapes and strides of `_TENSORS`: whether the scales are blockwise, and the views of each launch.

    A view is the tensor's index, and its shape, strides and offset. A tensor that goes as it is has none.
    """
    given = {name: Strided(*layout) for name, layout in zip(_TENSORS, layouts, strict=True) if layout is not None}
    blockwise = False
    if "scale_a" in given:
        a, b0, b1, scale_a, scale_b0, scale_b1 = (torch.empty(layout[0], device="meta") for layout in layouts[1:7])
        blockwise = _is_blockwise(a, b0, b1, scale_a, scale_b0, scale_b1, fast_accum)
    if 0 in given["out"].shape:
        return blockwise, []

    *batch, m, n = given["out"].shape
    k = given["a"].shape[-1]
    matrices = {"out": (m, n), "a": (m, k), "b": (k, n)}
    if blockwise:
        matrices |= {"scale_a": (m, block_count(k)), "scale_b": (block_count(k), block_count(n))}
    by_row: dict[str, Strided] = {}
    by_column: dict[str, Strided] = {}
    for name, layout in given.items():
        if (role := name.rstrip("01")) in matrices:
            full = layout.expand((*batch, *matrices[role]))
        else:
            full = (
                layout.expand((*batch, m, 1)).drop(-1) if role == "scale_a" else layout.expand((*batch, 1, n)).drop(-2)
            )
        (by_column if role != name else by_row)[name] = full

    views, starts = fold(len(batch), list(by_row.values()), list(by_column.values()))
    return blockwise, [
        [
            (_TENSORS.index(name), view.shape, view.strides, offset)
            for name, view, offset in zip([*by_row, *by_column], views, offsets, strict=True)
            if offset or view != given[name]
        ]
        for offsets in starts
    ]


def reference(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None = None,
    scale_b0: Tensor | None = None,
    scale_b1: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    activation: str | None = "silu",
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU."""
    blockwise = _is_blockwise(a, b0, b1, scale_a, scale_b0, scale_b1, fast_accum)
    sides = []
    for b, scale_b, bias in ((b0, scale_b0, bias0), (b1, scale_b1, bias1)):
        if blockwise and scale_a is not None and scale_b is not None:
            sides.append(affine(blockwise_product(a, b, scale_a, scale_b), bias=bias))
            continue
        with torch.autocast(a.device.type, enabled=False):
            product = a.float() @ b.float()
        by_row, by_column = (x if x is None or x.numel() != 1 else x.reshape(()) for x in (scale_a, scale_b))
        sides.append(affine(product, by_row, by_column, bias))
    return finish(torch, sides, activation).to(checked_out_dtype(a.dtype, out_dtype))


def _is_blockwise(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None,
    scale_b0: Tensor | None,
    scale_b1: Tensor | None,
    fast_accum: bool,
) -> bool:
    """Also checks the shapes of the scales."""
    if scale_a is None or scale_b0 is None or scale_b1 is None:
        return False
    by_column = of_columns("scale_b0", scale_b0, b0), of_columns("scale_b1", scale_b1, b1)
    blockwise = is_blockwise(of_rows("scale_a", scale_a, a), *by_column)
    if blockwise and fast_accum:
        raise ValueError("fast_accum is True; it must be False with blockwise scales, which apply to sums in fp32")
    return blockwise


def _checked_output(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None,
    scale_b0: Tensor | None,
    scale_b1: Tensor | None,
    bias0: Tensor | None,
    bias1: Tensor | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> Tensor:
    """Checks all but the shapes of the scales, and returns the output, unwritten."""
    device, dtype = a.device, a.dtype
    check_tensor("a", a, _OPERAND_DTYPES, device)
    check_tensor("b0", b0, FP8 if dtype in FP8 else (dtype,), device)
    check_tensor("b1", b1, (b0.dtype,), device)
    check_scaling(
        dtype, fast_accum, scale_a=scale_a is not None, scale_b0=scale_b0 is not None, scale_b1=scale_b1 is not None
    )
    for name, scale in (("scale_a", scale_a), ("scale_b0", scale_b0), ("scale_b1", scale_b1)):
        if scale is not None:
            check_tensor(name, scale, _SCALE_DTYPES, device)
    check_activation(activation)
    shape = _checked_shape(a, b0, b1)
    _check_limits(a, b0, b1, shape)
    for name, bias, b in (("bias0", bias0, b0), ("bias1", bias1, b1)):
        if bias is not None:
            check_tensor(name, bias, FLOATS, device)
            _check_bias_shape(name, bias, b, shape)
    return torch.empty(*shape, dtype=checked_out_dtype(dtype, out_dtype), device=device)


def _check_limits(a: Tensor, b0: Tensor, b1: Tensor, out: Sequence[int]) -> None:
    for name, operand in (("a", a), ("b0", b0), ("b1", b1)):
        limits.check_dimensions(name, operand)
    limits.check_count("a", math.prod(out[:-1]), "rows in the whole batch")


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
    """`torch.broadcast_shapes` takes longer than a launch."""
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


def _fake(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None = None,
    scale_b0: Tensor | None = None,
    scale_b1: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    activation: str | None = "silu",
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    out = _checked_output(a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, out_dtype, fast_accum)
    _is_blockwise(a, b0, b1, scale_a, scale_b0, scale_b1, fast_accum)  # A real call does this once for each shape.
    return out


def _run(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None = None,
    scale_b0: Tensor | None = None,
    scale_b1: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    activation: str | None = "silu",
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    out = _checked_output(a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, out_dtype, fast_accum)
    run_into(out, a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1, activation, fast_accum)
    return out


def _with_gradient(
    run: Callable[[], Tensor],
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    scale_a: Tensor | None = None,
    scale_b0: Tensor | None = None,
    scale_b1: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    activation: str | None = "silu",
    *_: object,
) -> Tensor:
    if a.dtype in FP8:
        tensors = a, b0, b1, scale_a, scale_b0, scale_b1, bias0, bias1
        return library.without_gradient("dual_mm on FP8 operands", run, *tensors)
    return gradients.with_gradient(run, a, [b0, b1], [bias0, bias1], activation)


OP = library.define(
    "dual_mm(Tensor a, Tensor b0, Tensor b1, Tensor? scale_a=None, Tensor? scale_b0=None, Tensor? scale_b1=None,"
    ' Tensor? bias0=None, Tensor? bias1=None, str? activation="silu", ScalarType? out_dtype=None,'
    " bool fast_accum=False) -> Tensor",
    shortcut.replayed("dual_mm", _run),
    _fake,
    _with_gradient,
)
