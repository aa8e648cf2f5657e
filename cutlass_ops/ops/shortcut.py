"""Repeats a call on tensors like those of an earlier one by replaying its launches, with none of the Python between.

A guard compares all that the call could depend on: each tensor's type, dtype, device, sizes, strides and need of a
gradient, and the dispatch keys with the thread's modes applied.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.replay import MISS, record

_GUARDS = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_MAX_KEYS = 1024
_MAX_RECORDINGS = 8  # for one key
_IDLE_KEYS = (  # None of them does anything for our ops, where no gradient is needed.
    DispatchKeySet(DispatchKey.CUDA)
    .add(DispatchKey.AutogradCUDA)
    .add(DispatchKey.AutocastCUDA)
    .add(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.BackendSelect)
)


def may_skip_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing that the guard cannot see is tracing, overriding or profiling the call."""
    return not (
        torch.compiler.is_compiling()
        or type(tensors[0]) is not Tensor
        or torch._C._has_torch_function(tensors)
        or torch.autograd.profiler._is_profiler_enabled
    )


@dataclass
class _Known:
    replays: list[tuple[Callable[..., bool], Callable[..., Any]]] = field(default_factory=list)
    tries_left: int = _MAX_RECORDINGS


_TABLES: list[dict[Hashable, _Known]] = []


def forget() -> None:
    """For whoever changes which kernel a call takes."""
    for table in _TABLES:
        table.clear()


dispatch.on_forget.append(forget)


class Shortcuts:
    """Of one op. A kind of call is recorded at its second coming, so one that never recurs costs little."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._known: dict[Hashable, _Known] = {}
        _TABLES.append(self._known)

    def call(
        self,
        options: Hashable,
        tensors: Sequence[Tensor],
        direct: Callable[[], Any],
        long_way: Callable[[], Any] | None = None,
    ) -> Any:
        """The result of `direct()`, which depends on `options` and `tensors` alone.

        `long_way` is the same call through the dispatcher, for when that may have something to do.
        """
        family, needs_gradients = os.environ.get("CUTLASS_OPS_KERNELS"), torch.is_grad_enabled()
        key = options, len(tensors), tensors[0].shape, tensors[-1].shape, needs_gradients, family
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= _MAX_KEYS:
                self._known.clear()
            self._known[key] = _Known()
            return (long_way or direct)()
        for fits, replay in known.replays:
            if fits(*tensors) and (result := replay(*tensors)) is not MISS:
                return result
        if not (known.tries_left > 0 and self._can_record(tensors, needs_gradients)):
            return (long_way or direct)()
        known.tries_left -= 1
        sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
        guard = _GUARDS(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)  # type: ignore[misc]
        result, recorded = record(direct, tensors)
        if recorded:
            known.replays.append((guard.check, recorded))
        return result

    def _can_record(self, tensors: Sequence[Tensor], needs_gradients: bool) -> bool:
        return (
            _GUARDS is not None
            and all(map(_is_plain, tensors))
            and not (needs_gradients and any(x.requires_grad for x in tensors))
            and dispatch.runs_on_cute_alone(self._op, tensors[0].device)
        )


def _is_plain(tensor: Tensor) -> bool:
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    return type(tensor) in (Tensor, torch.nn.Parameter) and (keys | _IDLE_KEYS) == _IDLE_KEYS


def replayed(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function below the dispatcher, whose arguments are tensors, lists of them, and hashable options."""
    shortcuts = Shortcuts(op)

    def call(*args: Any, **kwargs: Any) -> Any:
        options, tensors = _taken_apart((*args, *kwargs.values()))
        return shortcuts.call((*kwargs, *options), tensors, lambda: function(*args, **kwargs))

    return call


def past_the_dispatcher(op: torch._ops.OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `op`, or where nothing could tell the difference, replays `function`, which is its kernel."""
    shortcuts = Shortcuts(op._opname)

    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling():
            options, tensors = _taken_apart(args)
            if may_skip_dispatcher(tensors):
                return shortcuts.call(tuple(options), tensors, lambda: function(*args), lambda: op(*args))
        return op(*args)

    return call


def _taken_apart(arguments: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    options: list[Any] = []
    tensors: list[Tensor] = []
    for argument in arguments:
        if argument is None:
            options.append(None)
            continue
        is_list = type(argument) is list
        if is_list:
            options.append(len(argument))
        for entry in argument if is_list else (argument,):
            is_tensor = isinstance(entry, Tensor)
            options.append(Tensor if is_tensor else entry)
            if is_tensor:
                tensors.append(entry)
    return options, tensors
