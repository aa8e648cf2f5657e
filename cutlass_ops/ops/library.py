"""Registers an op with torch.library, and decides what autograd does with it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("cutlass_ops", "DEF")


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], with_gradient: Callable[..., Any] | None = None
) -> torch._ops.OpOverload:
    """Defines an op. By default it has no backward: its forward always runs, and asking for a gradient raises.

    `with_gradient(forward, *args)` is called where an input requires a gradient, and returns `forward()` with one.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.cutlass_ops, name).default
    # PyTorch's own test takes a list that starts with None for one without tensors.
    any_requires_grad = _any_requires_grad if "Tensor?[]" in schema else torch._C._any_requires_grad

    def below_autograd(keyset: torch._C.DispatchKeySet, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset, *args)

    def autograd(keyset: torch._C.DispatchKeySet, *args: Any) -> Any:
        if is_forward_mode_on() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors_in(*args)):
            raise NotImplementedError(
                f"cutlass_ops.{name.removeprefix('_fusable_')} has no forward-mode gradient, which jvp, jacfwd and "
                "hessian need; use PyTorch's own ops for that part"
            )
        keyset, is_next = _keys_below_autograd(keyset.raw_repr())
        if torch.is_grad_enabled() and any_requires_grad(*args):
            if with_gradient is not None:
                return with_gradient(lambda: below_autograd(keyset, *args), *args)
            return without_gradient(name, lambda: below_autograd(keyset, *args), *args)
        if is_next:
            return run(*args)  # Nothing stands between. A plan made here serves calls that skip the dispatcher.
        return below_autograd(keyset, *args)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op


def is_forward_mode_on() -> bool:
    return forward_ad._current_level >= 0


@functools.cache
def _keys_below_autograd(raw: int) -> tuple[torch._C.DispatchKeySet, bool]:
    """Returns the keys, and whether the op's own kernel comes next."""
    keyset = torch._C.DispatchKeySet.from_raw_repr(raw) & torch._C._after_autograd_keyset
    return keyset, keyset.highestPriorityTypeId() in (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def without_gradient(what: str, forward: Callable[[], Any], *args: Any) -> Any:
    """Returns `forward()`, a tensor or a tuple. Asking it for the gradient of any tensor in `args` raises."""
    return _NoBackward.apply(what, forward, *tensors_in(*args))  # Autograd does not see into a list.


def _any_requires_grad(*args: Any) -> bool:
    return torch._C._any_requires_grad(tensors_in(*args))


def tensors_in(*args: Any) -> list[torch.Tensor]:
    """Returns the arguments that are tensors, and the tensors of those that are lists."""
    entries = [entry for arg in args for entry in (arg if isinstance(arg, (list, tuple)) else (arg,))]
    return [entry for entry in entries if isinstance(entry, torch.Tensor)]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, forward: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        ctx.what, ctx.inputs = what, [(x.shape, x.dtype) for x in tensors]
        return forward()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        # The last output is a float in every op, so it has a gradient.
        needed = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(refuse_gradient(grads[-1], ctx.what, *like) if need else None for like, need in needed)


# An op of its own, so that torch.compile can trace a backward that nobody may ever run.
@torch.library.custom_op("cutlass_ops::_refuse_gradient", mutates_args=())
def refuse_gradient(grad: torch.Tensor, op: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(
        f"cutlass_ops.{op} has no backward; call it under torch.no_grad(), or detach its inputs. "
        "Compiled training needs none: the rewrites run after autograd."
    )


@refuse_gradient.register_fake
def _(grad: torch.Tensor, op: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return grad.new_empty(shape, dtype=dtype)
