"""`compile_prefill`: fuses the small steps of a prompt's pass, which `generate()` leaves eager.

Compiling that pass whole would trace every layer. A norm, an MLP and the rotary embedding are the same in each layer,
so each is compiled once, whatever the depth.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

MIN_TOKENS = 256  # With fewer, calling a compiled function costs about as much as it saves.

_ROTARY = "apply_rotary_pos_emb"
_fuses_rotary = ContextVar("fuses_rotary", default=False)


def compile_prefill(model: nn.Module) -> list[str]:
    """Has the RMS norms, dense MLPs and rotary embeddings of `model` run compiled on long inputs, and names the layers.

    It works in place. Short inputs, calls with gradients on, and whatever is compiled already run as before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    changed = []
    for name, layer in model.named_modules():
        own = vars(layer).get("forward")  # such as accelerate's wrapper
        if "expert" in name or (own is not None and getattr(own, "func", None) not in (_block, _attention)):
            continue
        if _is_dense_block(layer):
            function = _block
        elif _divert_rotary(type(layer).forward):
            function = _attention
        else:
            continue
        # A bound method would not survive pickling, but compressed-tensors takes every forward for one.
        layer.forward = functools.partial(function, layer)
        vars(layer.forward)["__func__"] = function
        changed.append(name)
    return changed


def _is_dense_block(layer: nn.Module) -> bool:
    """Names only choose what is worth compiling. What runs is the layer's own code."""
    return type(layer).__name__.endswith(("RMSNorm", "MLP")) and not any(
        "expert" in name or hasattr(part, "_hf_hook") for name, part in layer.named_modules()
    )


def _divert_rotary(forward: Callable[..., Any]) -> bool:
    """The function is shared by every model of an architecture, so its stand-in acts only within `_attention`."""
    forward = inspect.unwrap(forward)
    if not inspect.isfunction(forward) or _ROTARY not in forward.__code__.co_names:
        return False
    rotary = forward.__globals__.get(_ROTARY)
    if not callable(rotary):
        return False
    if not hasattr(rotary, "cutlass_ops"):

        @functools.wraps(rotary, updated=())  # Where the hub's `kernels` is installed, it is a module.
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            is_fused = not torch.compiler.is_compiling() and _fuses_rotary.get()
            return (_compiled(rotary) if is_fused else rotary)(*args, **kwargs)

        vars(stand_in)["cutlass_ops"] = True
        forward.__globals__[_ROTARY] = stand_in
    return True


def _block(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    if not torch.compiler.is_compiling() and _is_prompt(args, kwargs):
        forward = _compiled(forward)
    return forward(layer, *args, **kwargs)


def _attention(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return type(layer).forward(layer, *args, **kwargs)
    token = _fuses_rotary.set(_is_prompt(args, kwargs))
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        _fuses_rotary.reset(token)


def _is_prompt(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    x = args[0] if args else kwargs.get("hidden_states")
    # A norm of each head has a fourth dimension, whose size says nothing of the prompt.
    return isinstance(x, Tensor) and not torch.is_grad_enabled() and x.shape[:-1][:2].numel() >= MIN_TOKENS


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend="cutlass_ops")
