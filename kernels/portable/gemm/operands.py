"""Reads tiles `[rows, K]` of the operands, as the tensor cores take them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from cutlass_ops.kernels.gemm.arguments import Grouping, View
from cutlass_ops.kernels.portable.gemm.memory import (
    align_up,
    aligned_pointer,
    element,
    load,
    pointer,
    stored,
    to_mma_type,
    vector_size,
)


class Indices(NamedTuple):
    """Indices along one dimension, and which of them are read."""

    at: Any
    mask: Any


@triton.jit
def indices(first: tl.tensor, count: tl.constexpr, end: tl.tensor, grain: tl.constexpr) -> Indices:
    """Returns `count` indices from `first`, masked in whole runs of `grain`. Memory must reach to the last's end."""
    at = first + tl.arange(0, count)
    return Indices(at, at < align_up(end, grain))


@triton.jit
def gathered(grouping: Grouping, rows: Indices, dtype: tl.constexpr) -> Indices:
    at = load(grouping.gather, dtype, 0, 0, rows.at, rows.mask).to(tl.int64)
    at = tl.where(at < 0, at + grouping.a_rows, at)
    mask = rows.mask & (at >= 0) & (at < grouping.a_rows)
    return Indices(tl.where(mask, at, 0), mask)


@triton.jit
def operand(
    view: View, group: tl.tensor, rows: Indices, ks: Indices, index: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    """Loads a tile of an operand. `index` is 0 for `a`, and 1 or 2 for a side of `b`."""
    dtype: tl.constexpr = element(spec.a if index == 0 else spec.b)
    kind: tl.constexpr = stored(dtype, spec.has_fp8)
    layout: tl.constexpr = spec.layouts[index].name
    i, k = rows.at.to(tl.int64)[:, None], ks.at.to(tl.int64)[None, :]
    if layout == "K_MAJOR":
        addresses = aligned_pointer(view, group, kind) + i * align_up(view.row_stride, vector_size(dtype)) + k
    elif layout == "ROW_MAJOR":
        addresses = aligned_pointer(view, group, kind) + i + k * align_up(view.column_stride, vector_size(dtype))
    else:
        addresses = pointer(view.address, kind) + view.group_stride * group + i * view.row_stride
        addresses += k * view.column_stride
    values = tl.load(addresses, rows.mask[:, None] & ks.mask[None, :], 0.0 if kind.is_floating() else 0)
    return to_mma_type(values, dtype)
