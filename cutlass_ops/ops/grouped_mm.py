"""`grouped_mm`: one matmul for each expert, in one launch. It picks the op for the kind of weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.ops import grouped_mixed_mm, grouped_mm_list
from cutlass_ops.ops.checks import as_list, check_are_tensors, refuse_shape
from cutlass_ops.ops.grouped.act_order import in_stored_order
from cutlass_ops.ops.grouped.stacked import GroupedMm
from cutlass_ops.ops.operator import Operator
from cutlass_ops.ops.packed_weight import PackedWeight

Tensors = Tensor | Sequence[Tensor]


def grouped_mm(
    a: Tensors,
    b: Tensors | PackedWeight,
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
        b: FP8 if `a` is, else of its dtype. In FP8, the fast layout of both operands has K innermost. In the first
            form it may be a stacked `PackedWeight`, beside a bf16 or fp16 `a`. That has no gradients.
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
    if isinstance(b, PackedWeight):
        for name, unused in {"scale_a": scale_a, "scale_b": scale_b, "fast_accum": fast_accum or None}.items():
            if unused is not None:
                raise ValueError(f"{name} was given, but b is packed and has its own scales; it must be left out")
        if not b.experts:
            raise ValueError(f"b has shape {list(b.shape)}; it must be a stack, [G, K, N]")
        if isinstance(a, Tensor) and a.shape[-1:] != (b.k,):
            refuse_shape("a", a, f"[M, K] with K = {b.k}, as in b")
        if b.permutation is not None:
            check_are_tensors({"a": a, "offs": offs}, {"gather": gather})
            call = grouped_mixed_mm.GroupedMixedMm(a, *b.operand, offs, gather=gather)  # type: ignore[arg-type]
            if not torch.compiler.is_compiling():
                call.check()
            a, gather = in_stored_order(call.a, b.permutation, call.offs, gather), None
        return grouped_mixed_mm.OPERATOR(
            a, *b.operand, offs, bias, activation, gated, gather, row_weight, out_dtype, interleaved, gate_limit,
            gate_alpha, up_offset,
        )  # fmt: skip
    if not isinstance(a, (list, tuple)):
        return OPERATOR(
            a, b, offs, scale_a, scale_b, bias, activation, gated, gather, row_weight, out_dtype, fast_accum,
            interleaved, gate_limit, gate_alpha, up_offset,
        )  # fmt: skip

    if interleaved is not False:
        raise ValueError(f"interleaved is {interleaved}, but a is a list of groups; it must be False")
    numbers = {"gate_limit": gate_limit, "gate_alpha": gate_alpha, "up_offset": up_offset}
    for name, value in {"offs": offs, "gather": gather, "row_weight": row_weight, **numbers}.items():
        if value is not None:
            raise ValueError(f"{name} was given, but a is a list of groups; it must be None")
    lists = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    groups = [[] if x is None and name != "b" else _as_groups(name, x, len(a)) for name, x in lists.items()]
    return grouped_mm_list.OPERATOR(*groups, activation, gated, out_dtype, fast_accum) if a else []


def _as_groups(name: str, value: object, groups: int) -> list[Tensor]:
    tensors = as_list(name, value, accepted="a list of tensors, as a")
    grouped_mm_list.check_length(name, tensors, groups)
    return tensors


OPERATOR = Operator(GroupedMm)
OP = OPERATOR.overload
