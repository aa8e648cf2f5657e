"""A softmax taken piece by piece.

A piece of a row is its largest logit, `peak`, and sums relative to that: `total` of the weights, and `sums` of the
weighted values. Peaks stay in natural units, since a mask of `finfo.min` would overflow in powers of two.
"""

import triton
import triton.language as tl

from cutlass_ops.kernels.portable.arithmetic import narrow
from cutlass_ops.kernels.portable.attend.problem import Outputs
from cutlass_ops.kernels.portable.attend.tensors import at, entry_or, is_given, spread

NO_LOGIT = tl.constexpr(float("-inf"))


@triton.jit
def start(rows: tl.constexpr, dims: tl.constexpr) -> tl.tuple:
    return tl.full([rows], NO_LOGIT, tl.float32), tl.zeros([rows], tl.float32), tl.zeros([rows, dims], tl.float32)


@triton.jit
def weight(logit: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """`exp(logit - peak)`; 0, and not NaN, in a row that has no key yet."""
    return tl.exp2((logit - tl.where(peak == NO_LOGIT, 0.0, peak)) * 1.4426950408889634)


@triton.jit
def advance(peak: tl.tensor, total: tl.tensor, sums: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Takes in a tile of logits and also returns their weights. The caller adds the weighted values to `sums`."""
    top = tl.maximum(peak, tl.max(logits, 1))
    kept, weights = weight(peak, top), weight(logits, top[:, None])
    return top, total * kept + tl.sum(weights, 1), sums * kept[:, None], weights


@triton.jit
def capped(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(logits / cap)`. Near 0 the exponential form cancels, so a series takes over."""
    x = logits * (1 / cap)
    square = x * x
    near = logits * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.09, near, cap - 2 * cap / (tl.exp(2 * x) + 1))


@triton.jit
def finish(
    outputs: Outputs,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    factor: tl.tensor,
    head_size: tl.tensor,
) -> None:
    """Writes whole rows: their output, times `factor`, and their log-sum-exp."""
    sink = entry_or(outputs.sinks, head, NO_LOGIT)
    top = tl.maximum(peak, sink)
    kept = weight(peak, top)
    total = total * kept + weight(sink, top)
    tl.store(at(outputs.lse, batch, head, query), top + tl.log(total), mask=wanted & is_given(outputs.lse))
    out = sums * tl.where(total == 0, outputs.masked_row, factor * kept / total)[:, None]
    pointers, exists = spread(at(outputs.out, batch, head, query), wanted, head_size, sums.shape[1], 16)
    tl.store(pointers, narrow(out, pointers.dtype.element_ty), mask=exists)
