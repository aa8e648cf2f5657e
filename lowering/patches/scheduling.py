"""Limits a patch to the time in which Inductor schedules or writes the graph that is being lowered."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch._inductor.virtualized import V

from cutlass_ops.lowering.patches import warning_if_broken

Patch = Callable[[], AbstractContextManager[Any]]


def while_scheduling(name: str, patch: Patch) -> None:
    _during("_update_scheduler", name, patch)


def while_writing_kernels(name: str, patch: Patch) -> None:
    for method in ("codegen", "codegen_subgraph"):
        _during(method, name, patch)


def _during(method: str, name: str, patch: Patch) -> None:
    """Wraps a method of this one graph. A patch that is asked for again is still applied once."""
    wrapped = vars(V.graph).setdefault("cutlass_ops_patches", set())
    if (method, name) in wrapped:
        return
    wrapped.add((method, name))
    stock = getattr(V.graph, method)

    def patched(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            with warning_if_broken(name):
                stack.enter_context(patch())
            return stock(*args, **kwargs)

    setattr(V.graph, method, patched)
