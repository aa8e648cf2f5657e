"""Lets a lowering change how Inductor schedules the graph that is being lowered, and no other."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._inductor.virtualized import V


def while_scheduling(name: str, change: Callable[[], AbstractContextManager[Any]]) -> None:
    """A change is made once, however often it is asked for by its name."""
    graph = V.graph
    asked = vars(graph).setdefault("cutlass_ops_changes", set())
    if name in asked:
        return
    asked.add(name)
    schedule = graph._update_scheduler

    def schedule_with_change() -> None:
        with change():
            schedule()

    graph._update_scheduler = schedule_with_change  # type: ignore[method-assign]
