"""Lets a lowering change how Inductor schedules or writes the graph that is being lowered, and no other."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._inductor.virtualized import V

Change = Callable[[], AbstractContextManager[Any]]


def while_scheduling(name: str, change: Change) -> None:
    _during("_update_scheduler", name, change)


def while_writing_kernels(name: str, change: Change) -> None:
    for method in ("codegen", "codegen_subgraph"):
        _during(method, name, change)


def _during(method: str, name: str, change: Change) -> None:
    """A change is made once, however often it is asked for by its name."""
    asked = vars(V.graph).setdefault("cutlass_ops_changes", set())
    if (method, name) in asked:
        return
    asked.add((method, name))
    theirs = getattr(V.graph, method)

    def with_change(*args: Any, **kwargs: Any) -> Any:
        with change():
            return theirs(*args, **kwargs)

    setattr(V.graph, method, with_change)
