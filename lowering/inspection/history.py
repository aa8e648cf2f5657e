"""Remembers a graph as the pass found it, and which change added, removed and replaced each node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.lowerings import LOWERINGS


class History:
    """A change is one rewrite or fusion. They are numbered from 1, and nodes go by their names, which never recur."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.before: dict[Node, Node] = {}  # from each node that the graph had to a copy that the pass leaves alone
        self.outputs_before = tree_leaves(Graph().graph_copy(graph, self.before))  # as those copies
        self.inputs_before = {node: node.all_input_nodes for node in graph.nodes}
        self.added_by: dict[str, int] = {}
        self._removed_by: dict[str, int | None] = {}
        self._joined: dict[int, int] = {}  # from a change to the later one that took over its kernel
        self._replaced_by: dict[str, str] = {}
        self._erased: list[Node] = []  # since the last change
        self._count = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        module = self.graph.owning_module
        assert module is not None, "Inductor's graphs belong to a module"

        def note(old: Node, new: str, user: Node) -> None:
            self._replaced_by[old.name] = new

        module._register_replace_node_hook(note)
        module._register_erase_node_hook(self._erased.append)
        try:
            yield
        finally:
            module._unregister_replace_node_hook(note)
            module._unregister_erase_node_hook(self._erased.append)

    def changed(self, added: Sequence[Node]) -> None:
        """Records one change, with the nodes that it added and those that were erased since the last."""
        self._count += bool(added)
        change = self._count if added else None
        self.added_by |= {node.name: self._count for node in added}
        for node in self._erased:
            self._removed_by[node.name] = change
            if change and node.target in LOWERINGS and self.added_by.get(node.name, change) != change:
                self._joined[self.added_by[node.name]] = change
        self._erased.clear()

    def final_change(self, name: str) -> int | None:
        """Returns the change that removed or else added the node. A rewrite counts as the fusion that took it over."""
        change = self._removed_by.get(name, self.added_by.get(name))
        while change in self._joined:
            change = self._joined[change]
        return change

    def successors(self) -> dict[Node, Node]:
        """Maps each node in `before` whose value the graph still holds to the node that holds it now."""
        present = {node.name: node for node in self.graph.nodes}
        found = {}
        for node, copy in self.before.items():
            name = node.name
            while name not in present and name in self._replaced_by:
                name = self._replaced_by[name]
            if name in present:
                found[copy] = present[name]
        return found
