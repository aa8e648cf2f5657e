"""Replacing one more node, for a rewrite of a call whose results are read in several places."""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import aten, is_call, prims


def replace_now(node: Node, build: Callable[[Builder], Node]) -> Node:
    """Puts the result of `build` in the node's place, and returns it."""
    replacement, sources = build(Builder(node, node)), node.all_input_nodes
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and is_call(
            source, aten.empty.memory_format, aten.empty_permuted.default, prims.iota.default
        ):
            node.graph.erase_node(source)
    return replacement
