"""`merged_mm`: the products of one `a` with several weights, side by side in one output.

In the schema, an empty list stands for absent scales or biases.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.epilogue import affine
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library, limits, shortcut
from cutlass_ops.ops.checks import (
    FP8,
    HALF,
    check_are_tensors,
    check_bias,
    check_option_types,
    check_scaling,
    check_tensor,
    checked_out_dtype,
    checked_width,
    refuse_shape,
    refuse_type,
)

_OPERAND_DTYPES = (*FP8, *HALF)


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
    check_are_tensors({"a": a}, {"scale_a": scale_a})
    check_option_types(None, out_dtype, fast_accum)
    bs = _as_list("bs", bs)
    scales_b = [] if scales_b is None else _as_list("scales_b", scales_b)
    biases = [] if biases is None else _as_list("biases", biases, may_hold_none=True)
    return OP(a, bs, scale_a, scales_b, biases, out_dtype, fast_accum)


def _as_list(name: str, value: object, may_hold_none: bool = False) -> list[Any]:
    if not isinstance(value, (list, tuple, torch.nn.ParameterList)):
        refuse_type(name, value, "a list of tensors")
    for i, entry in enumerate(value):
        if not isinstance(entry, Tensor) and not (may_hold_none and entry is None):
            refuse_type(f"{name}[{i}]", entry, "a tensor or None" if may_hold_none else "a tensor")
    return list(value)


def run_into(
    out: Tensor,
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None = None,
    scales_b: Sequence[Tensor] = (),
    biases: Sequence[Tensor | None] = (),
    fast_accum: bool = False,
) -> None:
    """Writes the result to `out`, which is `[M, sum of N]` with rows contiguous. The arguments are already checked."""
    kernel = dispatch.kernel_for("merged_mm", out.device)
    if kernel is None:
        out.copy_(reference(a, bs, scale_a, scales_b, biases, out.dtype))
        return
    by_column: list[Tensor | None] = [None] * len(bs)
    if scale_a is not None:
        scale_a = _as_vector(scale_a, a.shape[0], 0)
        by_column = [_as_vector(scale, b.shape[1], 1) for scale, b in zip(scales_b, bs, strict=True)]
    added = [x if x is None or x.ndim == 1 else x[0] for x in biases] or [None] * len(bs)
    if biases and len({x.dtype for x in added if x is not None}) > 1:
        added = [None if x is None else x.float() for x in added]
    kernel(out, a, bs, scale_a, by_column, added, fast_accum)


def _as_vector(scale: Tensor, length: int, dim: int) -> Tensor:
    return scale.as_strided((length,), (0 if scale.numel() == 1 else scale.stride(dim),))


def reference(
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None = None,
    scales_b: Sequence[Tensor] = (),
    biases: Sequence[Tensor | None] = (),
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The op in plain PyTorch, in fp32. It is what runs on a CPU."""
    left = a.float()
    by_row = None if scale_a is None else scale_a.reshape(scale_a.numel(), 1)
    members = []
    for i, b in enumerate(bs):
        with torch.autocast(a.device.type, enabled=False):
            product = left @ b.float()
        members.append(
            affine(product, by_row, scales_b[i].flatten() if scales_b else None, biases[i] if biases else None)
        )
    return torch.cat(members, 1).to(checked_out_dtype(a.dtype, out_dtype))


def _checked_output(
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None,
    scales_b: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Checks the arguments and returns the output, unwritten. This is also the op's fake."""
    device, dtype = a.device, a.dtype
    check_tensor("a", a, _OPERAND_DTYPES, device)
    if a.ndim != 2:
        refuse_shape("a", a, "[M, K]")
    limits.check_dimensions("a", a)
    m, k = a.shape
    if not bs:
        raise ValueError("bs has 0 entries; it must be a list of at least one weight")
    check_scaling(dtype, fast_accum, scale_a=scale_a is not None, scales_b=bool(scales_b))
    for name, entries in (("scales_b", scales_b), ("biases", biases)):
        if entries and len(entries) != len(bs):
            raise ValueError(f"{name} has {len(entries)} entries; it must be a list of {len(bs)}, as bs")
    if scale_a is not None:
        _check_scale("scale_a", scale_a, "[M, 1]", (m, 1), device)

    width, accepted = 0, FP8 if dtype in FP8 else (dtype,)
    for i, b in enumerate(bs):
        name = f"bs[{i}]"
        check_tensor(name, b, accepted, device)
        n = checked_width(name, b, k)
        if scales_b:
            _check_scale(f"scales_b[{i}]", scales_b[i], "[1, N]", (1, n), device)
        if biases and (bias := biases[i]) is not None:
            check_bias(f"biases[{i}]", bias, n, device)
        width, accepted = width + n, (b.dtype,)
    limits.check_count("bs", width, "columns in all")
    return torch.empty(m, width, dtype=checked_out_dtype(dtype, out_dtype), device=device)


def _check_scale(name: str, scale: Tensor, label: str, shape: tuple[int, int], device: torch.device) -> None:
    check_tensor(name, scale, (torch.float32,), device)
    count = scale.numel()
    if not (isinstance(count, int) and count == 1) and (scale.ndim != 2 or scale.shape != shape):
        refuse_shape(name, scale, f"one value or {label} = {list(shape)}")


def _run(
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None,
    scales_b: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
) -> Tensor:
    out = _checked_output(a, bs, scale_a, scales_b, biases, out_dtype, fast_accum)
    run_into(out, a, bs, scale_a, scales_b, biases, fast_accum)
    return out


OP = library.define(
    "merged_mm(Tensor a, Tensor[] bs, Tensor? scale_a, Tensor[] scales_b, Tensor?[] biases,"
    " ScalarType? out_dtype=None, bool fast_accum=False) -> Tensor",
    shortcut.replayed("merged_mm", _run),
    _checked_output,
)
