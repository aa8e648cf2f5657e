"""Reads a formula backwards from its result, and remembers the nodes that it is made of."""

from typing import Any

from torch.fx import Node

from cutlass_ops.lowering.nodes import CAST, RESHAPE_LIKE, arguments, first_input, is_call, is_tensor, value
from cutlass_ops.ops.checks import FLOATS


class MatchedNodes:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def take(self, node: object, *ops: object) -> dict[str, Any] | None:
        """Returns the arguments of the call of one of `ops` that gives `node`, with any roundings after it dropped."""
        casts = []
        while isinstance(node, Node) and is_float_cast(node):
            casts.append(node)
            node = first_input(node)
        if not is_call(node, *ops) or not is_tensor(node) or value(node).dtype not in FLOATS:
            return None
        self.nodes += [*casts, node]
        return arguments(node)

    def operand(self, node: object) -> Node | None:
        """Returns the tensor, before any cast that keeps each of its values."""
        while (
            isinstance(node, Node) and is_float_cast(node) and value(node).itemsize > value(first_input(node)).itemsize
        ):
            self.nodes.append(node)
            node = first_input(node)
        return node if is_tensor(node) and value(node).dtype in FLOATS else None

    def are_private(self, *results: Node) -> bool:
        """Returns whether nothing outside the formula reads a step of it, apart from the `results`."""
        inside = set(self.nodes)
        return all(inside.issuperset(node.users) for node in inside.difference(results))


def origin_of(node: Node) -> Node:
    """Returns the same elements in the same order, before any reshape and any cast to a float."""
    while is_call(node, *RESHAPE_LIKE) or (is_call(node, CAST) and value(node).dtype in FLOATS):
        node = first_input(node)
    return node


def is_float_cast(node: Node) -> bool:
    return is_call(node, CAST) and value(node).dtype in FLOATS and value(first_input(node)).dtype in FLOATS
