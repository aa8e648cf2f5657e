"""Online softmax.

A row's state is its largest logit so far, `row_max`, and relative to that the sum of its weights, `row_sum`, and the
accumulator `acc`. `row_max` stays in natural units, since a mask of `finfo.min` would overflow in powers of two.
"""

import triton
import triton.language as tl

from cutlass_ops.kernels.portable.arithmetic import narrow
from cutlass_ops.kernels.portable.attend.problem import Outputs
from cutlass_ops.kernels.portable.attend.tensors import at, entry_or, is_given, row_pointers

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def init(rows: tl.constexpr, dims: tl.constexpr) -> tl.tuple:
    return tl.full([rows], NEG_INF, tl.float32), tl.zeros([rows], tl.float32), tl.zeros([rows, dims], tl.float32)


@triton.jit
def weight(logit: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Returns `exp(logit - row_max)`, which is 0 and not NaN in a row that has no key yet."""
    return tl.exp2((logit - tl.where(row_max == NEG_INF, 0.0, row_max)) * 1.4426950408889634)


@triton.jit
def update(row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Returns the state after a tile of logits, and their weights. The caller adds `weights @ V` to `acc`."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    row_scale, weights = weight(row_max, new_max), weight(logits, new_max[:, None])
    return new_max, row_sum * row_scale + tl.sum(weights, 1), acc * row_scale[:, None], weights


@triton.jit
def softcap(logits: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Returns `cap * tanh(logits / cap)`. Near 0 the exponential form cancels, so a series takes over."""
    x = logits * (1 / cap)
    square = x * x
    near = logits * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.09, near, cap - 2 * cap / (tl.exp(2 * x) + 1))


@triton.jit
def finalize(
    outputs: Outputs,
    batch: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    wanted: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    factor: tl.tensor,
    head_size: tl.tensor,
) -> None:
    """Writes whole rows: their output, times `factor`, and their log-sum-exp."""
    sink = entry_or(outputs.sinks, head, NEG_INF)
    new_max = tl.maximum(row_max, sink)
    row_scale = weight(row_max, new_max)
    row_sum = row_sum * row_scale + weight(sink, new_max)
    tl.store(at(outputs.lse, batch, head, query), new_max + tl.log(row_sum), mask=wanted & is_given(outputs.lse))
    out = acc * tl.where(row_sum == 0, outputs.masked_row, factor * row_scale / row_sum)[:, None]
    pointers, exists = row_pointers(at(outputs.out, batch, head, query), wanted, head_size, acc.shape[1], 16)
    tl.store(pointers, narrow(out, pointers.dtype.element_ty), mask=exists)
