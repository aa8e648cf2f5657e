"""The gradients of `mm` and `dual_mm`, and the steps that the grouped matmuls share with them.

Only the inputs are saved: an activation's argument is computed again. Every step can be differentiated in its turn.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.epilogue.activation import Activation
from cutlass_ops.kernels.gemm.epilogue.gate import Gate


def pull_back(grad: Tensor, function: Callable[..., Tensor], *sums: Tensor) -> tuple[Tensor, ...]:
    """Returns the gradients of `sums`, from that of `function(*sums)`, in fp32."""
    is_differentiated_again = torch.is_grad_enabled()
    with torch.enable_grad():
        sums = tuple(each if each.requires_grad else each.detach().requires_grad_() for each in sums)
        result = function(*sums)
    return torch.autograd.grad(result, sums, grad.float(), create_graph=is_differentiated_again)


def is_column_major(b: Tensor) -> bool:
    """Returns whether `b` is column-major. Its gradient is made in the same layout, or autograd would copy it."""
    return b.stride(-2) == 1


def with_gradient(
    run: Callable[[], Tensor],
    a: Tensor,
    bs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: str | None,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns the result of `run`, a matmul of one or two sides, with its gradient attached."""
    return _MatmulFunction.apply(run, activation, residual, a, *bs, *biases)


class _MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        run, ctx.activation, _, *tensors = args
        ctx.save_for_backward(*tensors)
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (grad,) = grads
        a, *rest = ctx.saved_tensors
        needs_residual, needs_a, *needs = ctx.needs_input_grad[2:]
        count = len(rest) // 2
        bs, biases = rest[:count], rest[count:]

        with torch.autocast(a.device.type, enabled=False):
            if (count == 2 or ctx.activation is not None) and (needs_a or any(needs)):
                products = [_product(a, b) for b in bs]
                sums = [x if bias is None else x + bias for x, bias in zip(products, biases, strict=True)]
                term = Gate(activation=ctx.activation) if count == 2 else Activation(ctx.activation)
                grads = pull_back(grad, partial(term.apply, torch), *sums)
                shapes = [product.shape for product in products]
            else:
                grads, shapes = (grad,) * count, [grad.shape] * count

            grad_a, grad_bs, grad_biases = None, [], []
            for side, (b, bias) in enumerate(zip(bs, biases, strict=True)):
                rounded = grads[side].sum_to_size(shapes[side]).to(a.dtype)
                if needs_a:
                    part = (rounded @ b.mT).sum_to_size(a.shape)
                    grad_a = part if grad_a is None else grad_a + part
                grad_bs.append(_weight_gradient(a, b, rounded) if needs[side] else None)
                grad_biases.append(grads[side].float().sum_to_size(bias.shape) if needs[count + side] else None)
        return None, None, grad if needs_residual else None, grad_a, *grad_bs, *grad_biases


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b` before it is rounded, as the forward had it: a rounding could move a sum across relu's corner."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim == 2:
        operands = [a.flatten(0, -2).unsqueeze(0), b.unsqueeze(0)]
    else:
        operands = [x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b)]
    product = torch.ops.cutlass_ops.grouped_mm.default(*operands, out_dtype=torch.float32)
    return product.view(*batch, a.shape[-2], b.shape[-1])


def _weight_gradient(a: Tensor, b: Tensor, grad: Tensor) -> Tensor:
    if b.ndim == 2:
        a, grad = a.flatten(0, -2), grad.flatten(0, -2)
    if is_column_major(b):
        return (grad.mT @ a).sum_to_size(b.mT.shape).mT
    return (a.mT @ grad).sum_to_size(b.shape)
