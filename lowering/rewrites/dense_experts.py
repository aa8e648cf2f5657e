"""Experts that all take every token, most of them scaled to zero, become `grouped_mm` on the chosen pairs alone."""

from functools import partial

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import aten, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.dense_experts import DenseExperts
from cutlass_ops.lowering.patterns.routed_sort import build_pair_sort
from cutlass_ops.ops import grouped_mm
from cutlass_ops.ops.grouped.gate import gate_arguments


def is_candidate(node: Node) -> bool:
    return DenseExperts.of(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    call = DenseExperts.of(node)
    assert call is not None
    if reason := call.why_stay():
        return Skip(reason)
    return Rewrite(call.total, partial(_build, call), ("unchosen experts", f"{call.activation} gate"))


def _build(call: DenseExperts, graph: Builder) -> Node:
    (tokens, choices), width = graph.sizes(call.ids), graph.size(call.gate_up, 1)
    scores = call.chosen
    for step in call.scoring:
        scores = graph.call(step.target, scores, *step.args[1:])  # type: ignore[arg-type]
    # The scaled rows are rounded before the matmul, as stock's are.
    rows = graph.call(
        aten.mul.Tensor, graph.reshape(call.tokens, [tokens, 1, width]), graph.reshape(scores, [tokens, choices, 1])
    )
    rows = graph.call(aten.reshape.default, graph.cast(rows, value(call.rows).dtype), [-1, width])

    ids = graph.call(aten.reshape.default, call.ids, [-1])
    sort = build_pair_sort(graph, ids, call.gate_up)
    offs, gate = sort.build_offsets(graph), {"activation": call.activation, "gated": True, **gate_arguments(call.gate)}
    hidden = graph.call(grouped_mm.OP, rows, call.gate_up, offs, gather=sort.build_order(graph, ids), **gate)
    results = sort.build_unsorted(graph, graph.call(grouped_mm.OP, hidden, call.down, offs))
    if choices == 1:
        return results
    return graph.call(aten.sum.dim_IntList, graph.reshape(results, [tokens, choices, graph.size(call.down, 2)]), [1])
