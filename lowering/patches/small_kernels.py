"""Lets Inductor launch the small, independent kernels of a decode step together.

Between the projections and the attention it writes three: the rotary of q, that of k with its cache write, and the
cache write of v. At the end it writes one for each layer's length counter. Each takes longer to launch than to run.
Inductor can join such kernels, but its own grouping pulls work from all over a graph, whatever the memory.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
from torch._inductor import config
from torch._inductor.dependencies import WeakDep
from torch._inductor.scheduler import ForeachKernelSchedulerNode, FusedSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.patches import warning_if_broken
from cutlass_ops.lowering.patches.scheduling import while_scheduling

_MAX_ELEMENTS = 1 << 19
_MAX_REDUCED = 256  # a norm over a head
_CONTEXTS = ("node_to_stream", "node_to_mempool")  # torch 2.11 has neither


def apply() -> None:
    if not (config.combo_kernels or routing.why_disabled("small_kernels")):
        while_scheduling("small_kernels", _with_our_groups)


@contextmanager
def _with_our_groups() -> Iterator[None]:
    grouping = mock.patch.object(ForeachKernelSchedulerNode, "group_algorithm_for_combo_kernels", _groups_or_none)
    with grouping, config.patch(combo_kernels=True):
        yield


def _groups_or_none(*args: Any, **kwargs: Any) -> list[list[Any]]:
    groups = []
    with warning_if_broken("small_kernels"):
        groups = _groups(*args, **kwargs)
    return groups


def _groups(scheduler: Any) -> list[list[Any]]:
    """Groups the kernels of one kind that lie between the same two extern calls, at the same depth."""
    needed = {dep.name for node in scheduler.nodes for dep in node.unmet_dependencies}
    groups = defaultdict(list)
    stretch = 0
    depths: dict[str, int] = {}  # of the buffers that this stretch has written
    for node in scheduler.nodes:
        if node.is_extern():
            stretch, depths = stretch + 1, {}
            continue
        depth = 1 + max((depths.get(dep.name, 0) for dep in node.unmet_dependencies), default=0)
        depths |= dict.fromkeys(node.get_buffer_names(), depth)
        if not _is_small(node):
            continue
        device, (elements, reduced) = node.group
        # Nothing waits for a counter, and it holds no buffer, so it may run as late as the last of them.
        is_counter = elements == 1 and needed.isdisjoint(node.get_buffer_names()) and _reads_only_inputs(node)
        contexts = (getattr(scheduler, table, {}).get(node) for table in _CONTEXTS)
        groups[(device, *contexts), reduced, None if is_counter else (stretch, depth)].append(node)
    return list(groups.values())


def _is_small(node: Any) -> bool:
    if type(node) not in (SchedulerNode, FusedSchedulerNode) or node.is_template() or node.get_device().type != "cuda":
        return False
    elements, reduced = map(sympy.sympify, node.group[1])
    is_static = elements.is_Integer and reduced.is_Integer
    return bool(is_static and reduced <= _MAX_REDUCED and elements * reduced <= _MAX_ELEMENTS)


def _reads_only_inputs(node: Any) -> bool:
    reads = {dep.name for dep in node.read_writes.reads if not isinstance(dep, WeakDep)}
    return reads <= {*V.graph.graph_inputs, *node.get_buffer_names()}
