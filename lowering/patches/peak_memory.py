"""Moves kernels that make large buffers down to their first reader, where that lowers a graph's peak memory.

Inductor keeps the best of a few orders. Our folding changes what its kernels fuse with, and its best order may then
quantize several weights of a backward pass long before their matmuls, and peak higher than the stock graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from torch._inductor import memory
from torch._inductor.scheduler import FusedSchedulerNode, SchedulerNode

from cutlass_ops.lowering.patches import warning_if_broken
from cutlass_ops.lowering.patches.scheduling import while_scheduling

_MIN_BYTES = 1 << 20


def apply() -> None:
    reorder = partial(_reordered, memory.reorder_for_peak_memory)
    while_scheduling("peak_memory", lambda: mock.patch.object(memory, "reorder_for_peak_memory", reorder))


def _reordered(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    order = stock(*args, **kwargs)
    with warning_if_broken("peak_memory"):
        _, buffers, fused, inputs, outputs = args
        _, freeable = memory.prepare_planning_info(order, buffers, fused, inputs, outputs)
        order = min(order, _sunk(order), key=lambda each: memory.estimate_peak_memory(each, freeable, outputs)[0])
    return order


def _sunk(order: list[Any]) -> list[Any]:
    sunk = list(order)
    places = {node: place for place, node in enumerate(sunk)}
    for node in reversed(order):
        plan = node.mpi_node
        if type(node) not in (SchedulerNode, FusedSchedulerNode) or plan.size < _MIN_BYTES or not plan.succ_nodes:
            continue
        here, there = places[node], min(places[other] for other in plan.succ_nodes)
        read = (buffer.mpi_buffer for buffer in plan.pred_buffers)
        kept_longer = sum(each.size_free for each in read if all(places[other] < there for other in each.succ_nodes))
        if kept_longer < plan.size:
            sunk[here:there] = [*sunk[here + 1 : there], node]
            places.update(zip(sunk[here:there], range(here, there), strict=True))
    return sunk
