"""Masking by sequence length, causality, sliding window and an explicit mask."""

import triton
import triton.language as tl

from cutlass_ops.kernels.common.attention.arguments import Sizes
from cutlass_ops.kernels.portable.arithmetic import to_fp32
from cutlass_ops.kernels.portable.attend.problem import Problem
from cutlass_ops.kernels.portable.attend.softmax import NEG_INF
from cutlass_ops.kernels.portable.attend.tensors import at, is_given


@triton.jit
def length_of(problem: Problem, batch: tl.tensor) -> tl.tensor:
    capacity = problem.sizes.capacity
    stated = tl.load(at(problem.seqlens, batch), mask=is_given(problem.seqlens), other=capacity)
    return tl.maximum(tl.minimum(stated, capacity), 0).to(tl.int32)


@triton.jit
def span(sizes: Sizes, length: tl.tensor, first_query: tl.tensor, last_query: tl.tensor) -> tl.tuple:
    """Returns the first and the end key that the length, causality and the window leave to any of these queries."""
    after = length - sizes.queries + 1
    first = tl.maximum(after + first_query - sizes.window, 0)
    return first, tl.maximum(tl.minimum(after + last_query + sizes.lookahead, length), first)


@triton.jit
def within(keys: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (keys >= first) & (keys < end)


@triton.jit
def read_mask(problem: Problem, rows: tl.tensor, keys: tl.tensor, wanted: tl.tensor, run: tl.constexpr) -> tl.tensor:
    """Loads the mask's entries `[rows, keys]`, with 0 past its end and in rows that are not wanted."""
    if run > 1:
        pointers = tl.multiple_of(rows[:, None], [16, 16]) + keys[None, :]
    else:
        pointers = rows[:, None] + (keys.to(tl.int64) * problem.mask.stride3)[None, :]
    return tl.load(pointers, mask=wanted[:, None] & (keys < problem.sizes.capacity // run * run)[None, :], other=0)


@triton.jit
def keeps(entries: tl.tensor) -> tl.tensor:
    return entries != 0 if entries.dtype == tl.uint8 else to_fp32(entries) != NEG_INF


@triton.jit
def apply_mask(logits: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Applies a mask with a select: a dropped key's logit may be NaN, so adding -inf would not do."""
    if entries.dtype != tl.uint8:
        logits += to_fp32(entries)
    return tl.where(keeps(entries), logits, NEG_INF)
