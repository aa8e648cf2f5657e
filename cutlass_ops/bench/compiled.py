"""Rivals that stock torch.compile makes."""

import types
from collections.abc import Callable
from typing import Any

import torch


def compiled(function: Callable[..., Any], mode: str | None = None) -> Callable[..., Any]:
    """For one case's shapes. Whatever keeps it from compiling raises, so an eager run is never timed in its place."""
    # Dynamo limits the recompiles of a code object, so each case gets a copy of its own.
    copy = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    copy.__defaults__ = function.__defaults__
    return torch.compile(copy, fullgraph=True, dynamic=False, mode=mode)
