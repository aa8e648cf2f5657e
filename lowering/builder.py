"""Adding nodes to an FX graph, each with the fake value and the source line that later passes expect."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from cutlass_ops.lowering.nodes import CAST, RESHAPES, aten, same_shape, value

_INHERITED = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom")


class Builder:
    """Inserts before `place`, on behalf of the call `origin`."""

    def __init__(self, place: Node, origin: Node) -> None:
        self._place = place
        self._meta = {key: origin.meta[key] for key in _INHERITED if key in origin.meta}
        self.added: list[Node] = []

    def at(self, place: Node) -> "Builder":
        """Returns the same builder, inserting before another node."""
        other = copy.copy(self)
        other._place = place
        return other

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        result = fake_result(op, args, kwargs)
        graph = self._place.graph
        with graph.inserting_before(self._place):
            node = graph.call_function(op, args, kwargs)
        node.meta.update(self._meta, val=result)
        self.added.append(node)
        return node

    def size(self, tensor: Node, dim: int) -> int | Node:
        """Returns a size as an argument: a number, or a node where it is dynamic."""
        size = value(tensor).shape[dim]
        return size if isinstance(size, int) else self.call(aten.sym_size.int, tensor, dim)

    def sizes(self, tensor: Node) -> list[int | Node]:
        return [self.size(tensor, dim) for dim in range(value(tensor).ndim)]

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        return tensor if value(tensor).dtype == dtype else self.call(CAST, tensor, dtype)

    def reshape(self, tensor: Node, sizes: Sequence[int | Node]) -> Node:
        if same_shape(value(tensor).shape, map_arg(list(sizes), value)):  # type: ignore[arg-type]
            return tensor
        return self.call(aten.reshape.default, tensor, list(sizes))

    def replay_reshapes(self, tensor: Node, reshapes: Sequence[Node], width: int | None = None) -> Node:
        """Repeats these reshapes on `tensor`, whose last size is `width` if that differs from theirs."""
        for node in reshapes:
            assert callable(node.target)
            args: Any = node.args[1:]
            if width is not None and node.target in RESHAPES:
                args = ([*args[0][:-1], width],)
            tensor = self.call(node.target, tensor, *args, **node.kwargs)
        return tensor

    def columns(self, tensor: Node, start: int, end: int) -> Node:
        return self.call(aten.slice.Tensor, tensor, value(tensor).ndim - 1, start, end)


def fill_missing_values(graph: Graph) -> None:
    """Gives a fake value to each node that another pass added without one."""
    for node in graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
        if is_op and node.users and "val" not in node.meta and all("val" in x.meta for x in node.all_input_nodes):
            node.meta["val"] = fake_result(node.target, node.args, node.kwargs)


def fake_result(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns what a node that calls `op` with these nodes would hold."""
    args, kwargs = map_arg((args, kwargs), value)
    with V.fake_mode, enable_python_dispatcher():
        return op(*args, **kwargs)


def erase_unused(nodes: Sequence[Node], pure: Node | None = None) -> None:
    """Removes those of the nodes that nothing reads, and what only fed them. `pure` is known to have no effect.

    The graph's own dead-code pass would also remove what others left on purpose.
    """
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if (
            node.op == "call_function"
            and not node._erased
            and not node.users
            and (node is pure or not node.is_impure())
        ):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
