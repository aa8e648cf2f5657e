"""The pass: offers each node of a post-grad graph to its rewrites and then to the fusions, and applies the answers."""

from collections.abc import Iterator, Sequence

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from cutlass_ops.lowering import autotune, routing
from cutlass_ops.lowering.builder import Builder, erase_unused, fill_missing_values
from cutlass_ops.lowering.fusions import EARLY_FUSIONS, FUSIONS, Fuse
from cutlass_ops.lowering.fusions.output_order import order_outputs
from cutlass_ops.lowering.fusions.shared_inputs import share_inputs
from cutlass_ops.lowering.inspection.recording import GraphNotes
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.lowerings.extern import PLANNED
from cutlass_ops.lowering.nodes import FOLDED, REPLACES, has_size_from_data, mutations_in, op_name
from cutlass_ops.lowering.outcome import Fusion, Rewrite, Skip
from cutlass_ops.lowering.rewrites import rewrites_for
from cutlass_ops.lowering.rounding import round_shared_values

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
    with notes.watching():
        if not routing.why_nothing_is_routed():
            _fuse(graph, EARLY_FUSIONS, notes)
        for node in _live_calls(graph):
            with autotune.offering(node):
                _rewrite(node, notes)
        if not routing.why_nothing_is_routed():
            share_inputs(graph)
            order_outputs(graph)
            notes.changed()
            _fuse(graph, FUSIONS, notes)
    mutations_in.cache_clear()

    calls = [node for node in _live_calls(graph) if node.target in LOWERINGS]
    if any(REPLACES in node.meta or FOLDED in node.meta for node in graph.nodes):
        round_shared_values(graph)
    for node in calls:
        node.meta[PLANNED] = routing.has_python_wrapper()
    graph.lint()
    if not routing.is_target_assumed():
        autotune.tune_calls(calls)
    notes.finish()


def _live_calls(graph: Graph) -> Iterator[Node]:
    """Yields the calls that are in the graph now, less those that are removed before their turn."""
    return (node for node in list(graph.nodes) if node.op == "call_function" and not node._erased)


def _rewrite(node: Node, notes: GraphNotes) -> None:
    reasons = []
    for rewrite in rewrites_for(node):
        outcome = _why_no_rewrite(node) or rewrite(node)
        if isinstance(outcome, Rewrite):
            builder = Builder(outcome.replaces, node)
            outcome.replaces.replace_all_uses_with(outcome.build(builder))
            _finish(node, [outcome.replaces], builder.added, outcome.folded)
            notes.changed(builder.added)
            return
        reasons.append(outcome.reason)
    if reasons:
        notes.skipped(node, reasons[0])


def _fuse(graph: Graph, fusions: dict[str, Fuse], notes: GraphNotes) -> None:
    for name, fuse in fusions.items():
        for node in _live_calls(graph):
            outcome = None if has_size_from_data(node) else fuse(node)
            if isinstance(outcome, Skip):
                notes.unfused(name, node, outcome.reason)
            elif isinstance(outcome, Fusion):
                builder = Builder(min(outcome.replaces), node)
                for old, new in zip(outcome.replaces, outcome.build(builder), strict=True):
                    old.replace_all_uses_with(new)
                _finish(node, outcome.replaces, builder.added, outcome.folded)
                notes.changed(builder.added)


def _why_no_rewrite(node: Node) -> Skip | None:
    """Returns a reason that keeps every rewrite from the node, or None."""
    if reason := routing.why_nothing_is_routed():
        return Skip(reason)
    if has_size_from_data(node):
        return Skip("a size depends on the data, so there is no telling which kernel is faster")
    return None


def _finish(call: Node, replaced: Sequence[Node], added: list[Node], folded: tuple[str, ...]) -> None:
    for node in added:
        node.meta = {REPLACES: call.meta.get(REPLACES, op_name(call)), FOLDED: folded} | node.meta
    # SDPA counts as impure because it could draw random numbers; if this call does, so does its replacement.
    erase_unused([*added, *replaced, *call.users], pure=call)
    assert call._erased, f"{call} was rewritten, but is still in use"
