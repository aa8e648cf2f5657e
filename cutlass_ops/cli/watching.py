"""Notes the calls of our ops that a script makes, eager or compiled, with the sizes that they really have."""

import importlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

from torch._inductor.select_algorithm import extern_kernels

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.lowering import lowerings  # noqa: F401  It adds our ops to extern_kernels.
from cutlass_ops.ops import shortcut
from cutlass_ops.tuning import OPS, trials
from cutlass_ops.tuning.calls import Call


@contextmanager
def watching() -> Iterator[Counter[Call]]:
    """Counts each kind of call. It touches no data, so a capture of a CUDA graph goes on undisturbed."""
    calls: Counter[Call] = Counter()
    with ExitStack() as stack:
        # A replay would not come by.
        stack.enter_context(mock.patch.object(dispatch, "runs_on_cute_alone", lambda op, device: False))
        shortcut.forget()
        for op in OPS:
            module = importlib.import_module(f"cutlass_ops.ops.{op}")
            noting = _noting(op, module.run_into, calls)
            stack.enter_context(mock.patch.object(module, "run_into", noting))
            stack.enter_context(mock.patch.object(extern_kernels, f"cutlass_ops_{op}", noting))
        yield calls


def _noting(op: str, function: Callable[..., None], calls: Counter[Call]) -> Callable[..., None]:
    signature = inspect.signature(function)

    @wraps(function)
    def run_into(*args: Any, **kwargs: Any) -> None:
        if not trials.is_running():
            given = signature.bind(*args, **kwargs).arguments
            calls[Call.of(op, given["out"].device, given)] += 1
        function(*args, **kwargs)

    return run_into
