"""Replacing one more node, for a rewrite of a call whose results are read in several places."""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder, erase_unused


def replace_now(graph: Builder, node: Node, build: Callable[[Builder], Node]) -> Node:
    """Puts the result of `build` in the node's place, and returns it."""
    replacement = build(graph.at(node))
    node.replace_all_uses_with(replacement)
    erase_unused([node])
    return replacement
