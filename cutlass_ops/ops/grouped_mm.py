"""`grouped_mm`: one matmul for each expert, in one launch. This file has the op for stacked groups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import Gate
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import grouped_mm_list, library, limits, scales, shortcut
from cutlass_ops.ops.checks import (
    FLOATS,
    INDICES,
    check_are_tensors,
    check_option_types,
    check_tensor,
    refuse_shape,
    refuse_type,
)
from cutlass_ops.ops.grouped import backward, reference
from cutlass_ops.ops.grouped.gate import check_gate_types, why_invalid
from cutlass_ops.ops.grouped.options import OPERAND_DTYPES, SCALE_DTYPES, check_options, partner_dtypes

Tensors = Tensor | Sequence[Tensor]


def grouped_mm(
    a: Tensors,
    b: Tensors,
    offs: Tensor | None = None,
    *,
    scale_a: Tensors | None = None,
    scale_b: Tensors | None = None,
    bias: Tensors | None = None,
    activation: str | None = None,
    gated: bool = False,
    gather: Tensor | None = None,
    row_weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    interleaved: bool = False,
    gate_limit: float | None = None,
    gate_alpha: float | None = None,
    up_offset: float | None = None,
) -> Any:
    """Returns `activation(a @ b * scale_a * scale_b + bias) * row_weight` for each group, rounded once.

    | a           | b           | offs cuts | scale_a   | scale_b   | result      |
    |-------------|-------------|-----------|-----------|-----------|-------------|
    | `[M, K]`    | `[G, K, N]` | M         | `[M]`     | `[G, N]`  | `[M, N]`    |
    | `[G, M, K]` | `[G, K, N]` | (None)    | `[G, M]`  | `[G, N]`  | `[G, M, N]` |
    | `[G, M, K]` | `[K, N]`    | N         | `[G, M]`  | `[N]`     | `[M, N]`    |
    | `[M, K]`    | `[K, N]`    | K         | `[G * M]` | `[G * N]` | `[G, M, N]` |

    Where `b` is 3D, the scales may be blockwise: `scale_a` is shaped like `a` and `scale_b` like `b`, with K and N
    counted in blocks of 128.

    `a`, `b`, the scales and the bias may also be lists, with an entry for each group and sizes of its own. A list
    then comes back. With bf16 or fp16 operands, `a`, `b`, `bias` and `row_weight` have gradients.

    Args:
        a: e4m3, e5m2, bf16 or fp16.
        b: FP8 if `a` is, else of its dtype. In FP8, the fast layout of both operands has K innermost.
        offs: int32 `[G]`, where each group ends; read as their running maximum, clamped to the size that they cut.
            Rows or columns past the last one come out zero.
        scale_a: float32; FP8 operands need it, and others take none. One value serves for all.
        scale_b: likewise.
        bias: `[G, N]`, where `b` is 3D; bf16, fp16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        gated: the result is `activation(first half of N) * second half`. Not where `b` is one 2D tensor.
        gather: integers `[M]`, in the first form: row `i` reads `a[gather[i]]` and `scale_a[gather[i]]`. A negative
            index counts from the end, and one that is still out of range reads zeros.
        row_weight: `[M]` by output row, in the first form; bf16, fp16 or fp32.
        out_dtype: bf16, fp16 or fp32. By default bf16 for FP8 operands, and else their dtype.
        fast_accum: for FP8, keep the running sum in the tensor cores, which lose small terms. Not with blockwise
            scales.
        interleaved: the gate takes the even columns and the odd ones, in place of the halves. Not with blockwise
            scales. This and the next three need `gated` and a 3D `b`; each new number compiles a kernel.
        gate_limit: first of all, the gate is clamped to at most this, and the other factor to within plus or minus it.
        gate_alpha: "silu" becomes `x * sigmoid(gate_alpha * x)`.
        up_offset: is added to the other factor, after its clamp.
    """
    check_option_types(activation, out_dtype, fast_accum)
    if not isinstance(gated, bool):
        refuse_type("gated", gated, "True or False")
    numbers = {"gate_limit": gate_limit, "gate_alpha": gate_alpha, "up_offset": up_offset}
    check_gate_types(interleaved, **numbers)
    per_group = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    stacked_only = {"offs": offs, "gather": gather, "row_weight": row_weight}
    if not isinstance(a, (list, tuple)):
        check_are_tensors({"a": a, "b": b}, {**per_group, **stacked_only})
        arguments = (a, b, offs, scale_a, scale_b, bias, activation, gated, gather, row_weight)
        return OP(*arguments, out_dtype, fast_accum, interleaved, gate_limit, gate_alpha, up_offset)

    if interleaved:
        raise ValueError("interleaved is True, but a is a list of groups; it must be False")
    for name, value in {**stacked_only, **numbers}.items():
        if value is not None:
            raise ValueError(f"{name} was given, but a is a list of groups; it must be None")
    operands = _as_list("a", a, len(a)), _as_list("b", b, len(a))
    vectors = [[] if value is None else _as_list(name, value, len(a)) for name, value in per_group.items()]
    return grouped_mm_list.OP(*operands, *vectors, activation, gated, out_dtype, fast_accum) if a else []


def _as_list(name: str, value: object, groups: int) -> list[Tensor]:
    if not isinstance(value, (list, tuple)):
        refuse_type(name, value, "a list of tensors, as a")
    grouped_mm_list.check_length(name, value, groups)
    for i, entry in enumerate(value):
        if not isinstance(entry, Tensor):
            refuse_type(f"{name}[{i}]", entry, "a tensor")
    return list(value)


def run_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    gather: Tensor | None = None,
    row_weight: Tensor | None = None,
    fast_accum: bool = False,
    interleaved: bool = False,
    gate_limit: float | None = None,
    gate_alpha: float | None = None,
    up_offset: float | None = None,
) -> None:
    """Writes the result to `out`, whose rows are contiguous. The arguments are already checked."""
    _check_limits(a=a, b=b, offs=offs, gather=gather)
    gate, blockwise = Gate(interleaved, gate_limit, gate_alpha, up_offset), is_blockwise(a, b, scale_a, scale_b)
    if scale_a is not None and scale_b is not None and not blockwise:
        shape_a, shape_b = _scale_shapes(a, b, offs)
        scale_a, scale_b = _view_scale(scale_a, shape_a), _view_scale(scale_b, shape_b)
    arguments = (a, b, offs, scale_a, scale_b, bias, activation, gated, gather, row_weight)
    kernel = dispatch.kernel_for("grouped_mm", out.device)
    if kernel is None:
        out.copy_(reference.stacked(*arguments, gate))
    elif blockwise:
        kernel(out, *arguments, fast_accum, blockwise=True, gate=gate)
    else:
        kernel(out, *arguments, fast_accum, gate=gate)


def is_blockwise(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> bool:
    return b.ndim == 3 and (_is_in_blocks(scale_a, a) or _is_in_blocks(scale_b, b))


def _is_in_blocks(scale: Tensor | None, operand: Tensor) -> bool:
    return scale is not None and scale.ndim == operand.ndim and scale.numel() != 1


def _scale_shapes(a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A scale is a single vector along the dimension that the offsets cut, and else one for each group."""
    groups, m, n = (a if offs is None else offs).shape[0], a.shape[-2], b.shape[-1]
    return (m,) if a.ndim < b.ndim else (groups, m), (n,) if b.ndim < a.ndim else (groups, n)


def _view_scale(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    if scale.shape == shape:
        return scale
    return scale.view(()).expand(shape) if scale.numel() == 1 else scale.view(shape)


def _checked_output(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    gather: Tensor | None = None,
    row_weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    interleaved: bool = False,
    gate_limit: float | None = None,
    gate_alpha: float | None = None,
    up_offset: float | None = None,
) -> Tensor:
    """Checks the arguments and returns the output, unwritten. This is also the op's fake."""
    device = a.device
    check_tensor("a", a, OPERAND_DTYPES, device)
    check_tensor("b", b, partner_dtypes(a), device)
    dtype = check_options(a.dtype, scale_a is not None, scale_b is not None, activation, out_dtype, fast_accum)
    groups = _checked_groups(a, b, offs)
    m, n = a.shape[-2], b.shape[-1]
    if scale_a is not None and scale_b is not None:
        check_tensor("scale_a", scale_a, SCALE_DTYPES, device)
        check_tensor("scale_b", scale_b, SCALE_DTYPES, device)
        shape_a, shape_b = _scale_shapes(a, b, offs)
        if not (scales.is_plainly(scale_a, shape_a) and scales.is_plainly(scale_b, shape_b)):
            given = _described("scale_a", scale_a, shape_a, a, b), _described("scale_b", scale_b, shape_b, a, b)
            scales.check(given, fast_accum)
    if bias is not None:
        if b.ndim == 2:
            raise ValueError("bias was given, but b is 2D; it must be None unless b is [G, K, N] or a list")
        check_tensor("bias", bias, FLOATS, device)
        if bias.ndim != 2 or bias.shape != (groups, n):
            refuse_shape("bias", bias, f"[G, N] = [{groups}, {n}]")
    if gated:
        if b.ndim == 2:
            raise ValueError("gated is True, but b is 2D; it must be False unless b is [G, K, N] or a list")
        if n % 2 != 0:
            refuse_shape("b", b, "[G, K, N] with N even, as gated is True")
        n = n // 2
    gate = Gate(interleaved, gate_limit, gate_alpha, up_offset)
    if reason := why_invalid(gate, gated, activation, interleaved and is_blockwise(a, b, scale_a, scale_b)):
        raise ValueError(reason)
    for name, by_row in (("gather", gather), ("row_weight", row_weight)):
        if by_row is not None and a.ndim >= b.ndim:
            raise ValueError(f"{name} was given with a {a.ndim}D a and a {b.ndim}D b; it must be None except in 2D×3D")
    if gather is not None:
        check_tensor("gather", gather, INDICES, device)
        if gather.ndim != 1:
            refuse_shape("gather", gather, "[M]")
        m = gather.shape[0]
    if row_weight is not None:
        check_tensor("row_weight", row_weight, FLOATS, device)
        if row_weight.ndim != 1 or row_weight.shape[0] != m:
            refuse_shape("row_weight", row_weight, f"[M] = [{m}], by row of the output")
    _check_limits(a=a, b=b, offs=offs, gather=gather)
    shape = (groups, m, n) if a.ndim == b.ndim else (m, n)
    return torch.empty(shape, dtype=dtype, device=device)


def _check_limits(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            limits.check_dimensions(name, tensor)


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
    """Every shape that the scale may have in this form. `shape` is its plain one."""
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


def _run(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    gather: Tensor | None = None,
    row_weight: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    interleaved: bool = False,
    gate_limit: float | None = None,
    gate_alpha: float | None = None,
    up_offset: float | None = None,
) -> Tensor:
    arguments = (a, b, offs, scale_a, scale_b, bias, activation, gated, gather, row_weight)
    gate = (interleaved, gate_limit, gate_alpha, up_offset)
    out = _checked_output(*arguments, out_dtype, fast_accum, *gate)
    run_into(out, *arguments, fast_accum, *gate)
    return out


OP = library.define(
    "grouped_mm(Tensor a, Tensor b, Tensor? offs=None, Tensor? scale_a=None, Tensor? scale_b=None,"
    " Tensor? bias=None, str? activation=None, bool gated=False, Tensor? gather=None, Tensor? row_weight=None,"
    " ScalarType? out_dtype=None, bool fast_accum=False, bool interleaved=False, float? gate_limit=None,"
    " float? gate_alpha=None, float? up_offset=None) -> Tensor",
    shortcut.replayed("grouped_mm", _run),
    _checked_output,
    backward.stacked,
)
