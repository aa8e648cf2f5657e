"""The pass: offers each node of a post-grad graph to its rewrite, and applies the answer."""

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder, fill_missing_values
from cutlass_ops.lowering.inspection.recording import GraphNotes
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.lowerings.extern import PLANNED
from cutlass_ops.lowering.nodes import has_size_from_data
from cutlass_ops.lowering.outcome import Skip
from cutlass_ops.lowering.rewrites import rewrite_for

_VISITED = "cutlass_ops_visited"


def route_graph(graph: Graph) -> None:
    # The named backend and `enable()` may both be on, and the latter calls once for each kind of device.
    marks = graph.output_node().meta
    if marks.get(_VISITED):
        return
    marks[_VISITED] = True

    # The passes before ours may leave both jobs to Inductor, which does them after the hook.
    stable_topological_sort(graph)
    fill_missing_values(graph)

    notes = GraphNotes(graph)
    for node in list(graph.nodes):
        rewrite = None if node._erased else rewrite_for(node)
        if rewrite is None:
            continue
        outcome = _why_leave(node) or rewrite(node)
        if isinstance(outcome, Skip):
            notes.skipped(node, outcome.reason)
        else:
            builder = Builder(outcome.replaces, node)
            outcome.replaces.replace_all_uses_with(outcome.build(builder))
            notes.rewritten(node, builder.added, outcome.folded)
            _erase_replaced(node, outcome.replaces)

    calls = [node for node in graph.nodes if node.op == "call_function" and node.target in LOWERINGS]
    for node in calls:
        node.meta[PLANNED] = routing.has_python_wrapper()
    graph.lint()
    notes.finish(calls)


def _why_leave(node: Node) -> Skip | None:
    """The reasons that hold for every rewrite."""
    if reason := routing.why_stand_aside():
        return Skip(reason)
    if has_size_from_data(node):
        return Skip("a size depends on the data, so there is no telling which kernel is faster")
    return None


def _erase_replaced(call: Node, last: Node) -> None:
    """Removes what only fed `last`. The graph's own dead-code pass would also remove what others left on purpose."""
    pending = [last, *call.users]
    while pending:
        node = pending.pop()
        # SDPA counts as impure because it could draw random numbers; this call does not.
        is_pure = node is call or not node.is_impure()
        if node.op == "call_function" and is_pure and not node._erased and not node.users:
            pending += node.all_input_nodes
            node.graph.erase_node(node)
    assert call._erased, f"{call} was rewritten, but is still in use"
