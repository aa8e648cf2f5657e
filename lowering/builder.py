"""Adding nodes to an FX graph, each with the fake value and the source line that later passes expect."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, map_arg

from cutlass_ops.lowering.nodes import CAST, aten, same_shape, value

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Builder:
    """Inserts before `place`, on behalf of the call `origin`."""

    def __init__(self, place: Node, origin: Node) -> None:
        self._place = place
        self._meta = {key: origin.meta[key] for key in _INHERITED if key in origin.meta}
        self.added: list[Node] = []

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        result = _fake_result(op, args, kwargs)
        graph = self._place.graph
        with graph.inserting_before(self._place):
            node = graph.call_function(op, args, kwargs)
        node.meta.update(self._meta, val=result)
        self.added.append(node)
        return node

    def size(self, tensor: Node, dim: int) -> int | Node:
        """A size as an argument: a number, or a node where it is dynamic."""
        size = value(tensor).shape[dim]
        return size if isinstance(size, int) else self.call(aten.sym_size.int, tensor, dim)

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        return tensor if value(tensor).dtype == dtype else self.call(CAST, tensor, dtype)

    def reshape(self, tensor: Node, sizes: Sequence[int | Node]) -> Node:
        if same_shape(value(tensor).shape, map_arg(list(sizes), value)):  # type: ignore[arg-type]
            return tensor
        return self.call(aten.reshape.default, tensor, list(sizes))


def fill_missing_values(graph: Graph) -> None:
    """Gives a fake value to each node that another pass added without one."""
    for node in graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload) or node.target is operator.getitem
        if is_op and node.users and "val" not in node.meta and all("val" in x.meta for x in node.all_input_nodes):
            node.meta["val"] = _fake_result(node.target, node.args, node.kwargs)


def _fake_result(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_arg((args, kwargs), value)
    with V.fake_mode, enable_python_dispatcher():
        return op(*args, **kwargs)
