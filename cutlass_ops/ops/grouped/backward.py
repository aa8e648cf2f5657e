"""The gradients of the grouped matmuls, which are grouped matmuls themselves and never read the offsets on the host.

In every form, with `d` the gradient of the sums, `a` gets `d @ b.mT` and `b` gets `a.mT @ d` under the same offsets.
Only the inputs are saved: an activation's argument is computed again. Every step can be differentiated in its turn.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.term import Term
from cutlass_ops.kernels.gemm.prologue.gather import Gather
from cutlass_ops.ops.gradients import is_column_major, pull_back
from cutlass_ops.ops.matmul import group_bounds

REFUSED = "grouped_mm on FP8 operands"


class Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.term, run = args
        ctx.save_for_backward(*tensors)
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad,) = grads
        a, b, bias, row_weight, offs, gather = ctx.saved_tensors
        needs_a, needs_b, needs_bias, needs_row_weight = ctx.needs_input_grad[:4]
        grad_a = grad_b = grad_bias = grad_row_weight = None
        matmul = torch.ops.cutlass_ops.grouped_mm.default

        is_linear = ctx.term is None
        if needs_row_weight or not is_linear:
            sums = matmul(a, b, offs, bias=bias, gather=gather, out_dtype=torch.float32)
        if needs_row_weight:
            rows = grad.shape[0]
            is_live = torch.arange(rows, device=grad.device) < group_bounds(offs, rows)[-1]
            grad_row_weight = (grad * _activate(sums, ctx.term)).sum(1).where(is_live, 0)
        if row_weight is not None:
            grad = grad * row_weight.float().unsqueeze(1)
        if not is_linear:
            grad = _activation_backward(grad, sums, ctx.term)
        rounded = grad.to(a.dtype).contiguous()

        if needs_a and gather is None:
            grad_a = matmul(rounded, b.mT, offs)
        elif needs_a:
            grad_a = _scatter_add(matmul(rounded, b.mT, offs, out_dtype=torch.float32), gather, a.shape[0])
        if needs_b:
            read = a if gather is None else Gather(gather).apply(a)
            grad_b = matmul(rounded.mT, read, offs).mT if is_column_major(b) else matmul(read.mT, rounded, offs)
        if needs_bias and offs is None:
            grad_bias = grad.sum(1, dtype=torch.float32)
        elif needs_bias:
            ones = rounded.new_ones(1, rounded.shape[0])
            grad_bias = matmul(ones, rounded, offs, out_dtype=torch.float32).squeeze(1)
        return grad_a, grad_b, grad_bias, grad_row_weight, *[None] * 4


class Listed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        ctx.term, run, *tensors = args
        ctx.save_for_backward(*tensors)
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        groups = len(grads)
        a, b, bias = _three_lists(ctx.saved_tensors, groups)
        needs_a, needs_b, needs_bias = map(any, _three_lists(ctx.needs_input_grad[2:], groups))
        op = torch.ops.cutlass_ops.grouped_mm_list.default

        def matmul(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
            return op(left, right, [], [], [])

        if ctx.term is not None:
            sums = op(a, b, [], [], bias, out_dtype=torch.float32)
            pairs = zip(grads, sums, strict=True)
            grads = tuple(_activation_backward(*pair, ctx.term) for pair in pairs)
        rounded = [grad.to(a[0].dtype).contiguous() for grad in grads]

        grad_a = matmul(rounded, _transposed(b)) if needs_a else [None] * groups
        grad_b: Sequence[Tensor | None] = [None] * groups
        if needs_b and all(map(is_column_major, b)):
            grad_b = _transposed(matmul(_transposed(rounded), a))
        elif needs_b:
            grad_b = matmul(_transposed(a), rounded)
        grad_bias = [
            grad.sum(0, dtype=torch.float32).view(vector.shape) if needs_bias else None
            for grad, vector in zip(grads, bias, strict=False)
        ]
        return None, None, *grad_a, *grad_b, *grad_bias


def _activate(sums: Tensor, term: Term | None) -> Tensor:
    """Applies the call's activation or gate, if it has one."""
    if isinstance(term, Gate):
        return term.apply(torch, *(sums[..., share] for share in term.columns(sums.shape[-1])))
    return sums if term is None else term.apply(torch, sums)


def _activation_backward(grad: Tensor, sums: Tensor, term: Term) -> Tensor:
    return pull_back(grad, lambda whole: _activate(whole, term), sums)[0]


def _scatter_add(grad: Tensor, gather: Tensor, rows: int) -> Tensor:
    """Undoes a gather. `index_add` would use atomics on a GPU, and give other bits on every run."""
    total = grad.new_zeros(rows + 1, grad.shape[1])
    return total.index_put_((Gather(gather).source_rows(rows),), grad, accumulate=True)[:rows]


def _transposed(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.T for tensor in tensors]


def _three_lists(items: Sequence[Any], length: int) -> tuple[list[Any], list[Any], list[Any]]:
    return list(items[:length]), list(items[length : 2 * length]), list(items[2 * length :])
