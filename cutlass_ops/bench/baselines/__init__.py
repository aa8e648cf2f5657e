"""Baselines from torch.compile and from other libraries. A library is imported only when its baseline is built."""

import importlib.util
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_AUTOTUNE, FLASHINFER, DEEPGEMM, HUMMING, QUACK = "max_autotune", "flashinfer", "deepgemm", "humming", "quack"
LIBRARIES = {  # the module and the distribution of each
    FLASHINFER: ("flashinfer", "flashinfer-python"),
    DEEPGEMM: ("deep_gemm", "deep_gemm"),
    HUMMING: ("humming", "humming-kernels"),
    QUACK: ("quack", "quack-kernels"),
}

Calls = Sequence[partial[Any]]  # one for each rotated copy of the large operand


class Baseline(NamedTuple):
    calls: Calls
    comparable: Callable[[Any], Tensor] = lambda result: result  # gives a result the expected form, untimed


# Turns our calls into a baseline's. What it does itself, such as a change of layout, is not timed.
Adapter = Callable[[Calls], Baseline]


def is_installed(name: str) -> bool:
    return name not in LIBRARIES or importlib.util.find_spec(LIBRARIES[name][0]) is not None


def like(ours: Calls, function: Callable[..., Any]) -> Calls:
    """Returns calls of `function` on the arguments of our calls."""
    return [partial(function, *call.args, **call.keywords) for call in ours]


def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    """Compiles with stock Inductor, for one case's shapes. A graph break raises, so an eager run is never timed."""
    # Dynamo limits the recompiles of a code object, so each case gets a copy of its own.
    copy = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    copy.__defaults__ = function.__defaults__
    return torch.compile(copy, fullgraph=True, dynamic=False, mode=mode)


def max_autotune(stock: Callable[..., Tensor]) -> dict[str, Adapter]:
    """Returns the optional baseline that tunes `stock`, a function of our call's arguments."""
    return {MAX_AUTOTUNE: lambda ours: Baseline(like(ours, compiled(stock, "max-autotune-no-cudagraphs")))}
