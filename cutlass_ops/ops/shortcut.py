"""Repeats an eager call on tensors like those of an earlier one, without the dispatcher and the checks.

Those two take more host time than the launch. A guard compares all that either could depend on: each tensor's type,
dtype, device, sizes, strides and need of a gradient, and the dispatch keys with the thread's modes applied.
"""

import os
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

Repeat = Callable[..., Tensor | None]  # From the tensors to the result, or to None if one is not aligned.

_GUARDS = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_MAX_ENTRIES = 1024
_IDLE_KEYS = (  # None of them does anything for our ops, where no gradient is needed.
    DispatchKeySet(DispatchKey.CUDA)
    .add(DispatchKey.AutogradCUDA)
    .add(DispatchKey.AutocastCUDA)
    .add(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.BackendSelect)
)


def is_open(tensors: Sequence[Tensor]) -> bool:
    """Whether nothing is tracing, overriding or profiling the call."""
    return not (
        torch.compiler.is_compiling()
        or type(tensors[0]) is not Tensor
        or torch._C._has_torch_function(tensors)
        or torch.autograd.profiler._is_profiler_enabled
    )


class Shortcuts:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Callable[..., bool], Repeat]] = {}

    def take(self, options: Hashable, tensors: Sequence[Tensor]) -> Tensor | None:
        """The result, or None if no such call is known. `options` has all the other arguments."""
        entry = self._known.get(_key(options, tensors))
        return entry[1](*tensors) if entry and entry[0](*tensors) else None

    def learn(
        self, options: Hashable, tensors: Sequence[Tensor], out: Tensor, make: Callable[[], Repeat | None]
    ) -> None:
        """After a call that went the whole way, and gave `out`."""
        if _GUARDS is None or not out.is_cuda or out.requires_grad or not all(map(_is_plain, tensors)):
            return
        if repeat := make():
            sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
            if len(self._known) >= _MAX_ENTRIES:
                self._known.clear()
            guard = _GUARDS(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
            self._known[_key(options, tensors)] = guard.check, repeat


def _key(options: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """Tells most calls apart. The guard does the rest."""
    family = os.environ.get("CUTLASS_OPS_KERNELS")
    return options, tensors[0].shape, tensors[1].shape, len(tensors), torch.is_grad_enabled(), family


def _is_plain(tensor: Tensor) -> bool:
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    return type(tensor) in (Tensor, torch.nn.Parameter) and (keys | _IDLE_KEYS) == _IDLE_KEYS
