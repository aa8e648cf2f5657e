"""`bmm` of one row with `weights[expert]`, for each (token, expert) pair, becomes a sort and `grouped_mm`.

`einsum` and `matmul` on `weights[ids]` come as such a `bmm`, between permutes and reshapes.
"""

from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    RESHAPE_LIKE,
    Size,
    aten,
    first_input,
    is_call,
    is_mutated_between,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.expert_ids import build_checked, row_lookup
from cutlass_ops.lowering.patterns.expert_matmuls import GatheredBmm, changes_nothing
from cutlass_ops.lowering.patterns.grouped_epilogue import GroupedEpilogue, Slots, match_grouped_epilogue
from cutlass_ops.lowering.patterns.routed_sort import PairSort, build_pair_sort
from cutlass_ops.ops import grouped_mm

# A key of the ids' meta: their sort for each number of experts, so that a layer's matmuls share one.
_COUNTING_SORTS = "cutlass_ops_counting_sorts"


@dataclass(frozen=True)
class _Rows:
    """Pair `i` reads row `index[i]` of `source`, or without an index row `i // repeats`."""

    source: Node
    index: Node | None = None
    repeats: int = 1


def is_candidate(node: Node) -> bool:
    return GatheredBmm.of(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    call = GatheredBmm.of(node)
    assert call is not None
    if reason := call.why_stay():
        return Skip(reason)
    if is_mutated_between(call.lookup, node):
        return Skip("something is written between the gather of the weights and the matmul")
    experts, k, n = value(call.weights).shape
    k, n = (n, k) if call.k_is_last else (k, n)
    rows = _match_rows(call, k)
    # The routing weights stay: they are free in the kernel that puts the rows back in order.
    slots = Slots(bias_and_gate=True, experts=experts, is_expert_of_row=lambda index: index is call.ids)
    flat = _flattened(node, n) if call.choices == 1 and value(node).ndim == 3 else None
    epilogue = match_grouped_epilogue(flat, slots) if flat else GroupedEpilogue(node)
    gathers = () if _is_sorted(call, rows) else ("gather",)
    return Rewrite(epilogue.last, partial(_build, call, rows, epilogue), ("weight gather", *gathers, *epilogue.folded))


def _flattened(product: Node, n: Size) -> Node | None:
    """Returns the product as `[pairs, N]`, if it is read in no other way."""
    user = only_user(product)
    if user is None or not is_call(user, *RESHAPE_LIKE) or is_mutated_between(product, user):
        return None
    return user if same_shape(value(user).shape, (value(product).shape[0], n)) else None


def _match_rows(call: GatheredBmm, k: Size) -> _Rows:
    node = call.rows
    if call.choices > 1 or value(node).ndim == 2:
        return _Rows(node, repeats=call.choices)
    while is_call(node, aten.clone.default, *RESHAPE_LIKE) or changes_nothing(node):
        node = first_input(node)
    shape = value(node).shape
    if node.op != "call_function" or is_mutated_between(node, call.node) or not same_shape(shape[-1:], [k]):
        return _Rows(call.rows)
    if (lookup := row_lookup(node)) and len(shape) == 2 and value(lookup[1]).device == value(node).device:
        return _Rows(*lookup)
    is_repeat = is_call(node, aten.expand.default) and len(shape) == 3 and isinstance(shape[1], int)
    if is_repeat and same_shape(value(first_input(node)).shape, (shape[0], 1, k)):  # repeat_interleave
        return _Rows(first_input(node), repeats=shape[1])
    return _Rows(call.rows)


def _is_sorted(call: GatheredBmm, rows: _Rows) -> bool:
    """Returns whether the rows come from an earlier matmul with the same ids, and so are already sorted."""
    counting = call.ids.meta.get(_COUNTING_SORTS, {}).get(value(call.weights).shape[0])
    return counting is not None and rows.index is not None and counting.is_places(rows.index)


def _build(call: GatheredBmm, rows: _Rows, epilogue: GroupedEpilogue, graph: Builder) -> Node:
    counting = _counting_sort(call, graph.at(call.node))  # Ahead of every later matmul, wherever its chain ends.
    b = graph.call(aten.permute.default, call.weights, [0, 2, 1]) if call.k_is_last else call.weights
    ids = _flat_ids(call, graph)
    pairs = graph.size(ids, 0)
    if _is_sorted(call, rows):
        gather = None
    elif rows.index is not None:
        gather = counting.build_sorted(graph, build_checked(graph, rows.index, rows.source))
    else:
        gather = counting.build_order(graph, ids, rows.repeats)
    is_vector = value(call.node).ndim == 2
    a = graph.reshape(rows.source, [1 if is_vector else graph.size(rows.source, 0), graph.size(b, 1)])
    options = epilogue.build_options(graph, b, pairs)
    product = graph.call(grouped_mm.OP, a, b, counting.build_offsets(graph), gather=gather, **options)
    result = counting.build_unsorted(graph, product)
    if epilogue.last is call.node:
        if value(call.node).ndim == 2:
            return graph.call(aten.reshape.default, result, [-1, 1] if call.weights_first else [1, -1])
        result = graph.reshape(result, [graph.size(call.rows, 0), -1]) if call.choices > 1 else result
        return graph.call(aten.unsqueeze.default, result, 2 if call.weights_first else 1)
    return result


def _flat_ids(call: GatheredBmm, graph: Builder) -> Node:
    return call.ids if value(call.ids).ndim == 1 else graph.call(aten.reshape.default, call.ids, [-1])


def _counting_sort(call: GatheredBmm, graph: Builder) -> PairSort:
    experts, sorts = value(call.weights).shape[0], call.ids.meta.setdefault(_COUNTING_SORTS, {})
    if experts not in sorts:
        sorts[experts] = build_pair_sort(graph, _flat_ids(call, graph), call.weights)
    return sorts[experts]
