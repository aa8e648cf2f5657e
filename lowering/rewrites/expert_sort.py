"""The sort, histogram and running sum that lay a few tokens out for a grouped matmul become one small kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, is_call, is_contiguous, is_output, is_tensor, same_shape, value
from cutlass_ops.lowering.outcome import Rewrite
from cutlass_ops.lowering.patterns.counting_sort import CountingSort
from cutlass_ops.lowering.patterns.expert_ids import COUNTED_SORT, SORTS, ExpertSort, row_lookup
from cutlass_ops.lowering.patterns.expert_matmuls import routed_offsets
from cutlass_ops.lowering.patterns.expert_replacing import replace_now
from cutlass_ops.lowering.patterns.routed_sort import PairSort, RoutedSort
from cutlass_ops.ops.checks import FLOATS, INDICES

# The work grows with the square of this, so a dynamic number of pairs keeps its sort.
MAX_PAIRS = 1024


def is_candidate(node: Node) -> bool:
    """Picks only a sort that will be rewritten: one that stays is of no interest to the report."""
    if not is_call(node, *SORTS):
        return False
    pairs = value(arguments(node)["self"]).numel()
    is_few = isinstance(pairs, int) and 0 < pairs <= MAX_PAIRS
    return (is_few or RoutedSort.of(arguments(node)["self"]) is not None) and routed_offsets(node) is not None


def rewrite(node: Node) -> Rewrite:
    offs = routed_offsets(node)
    sort = ExpertSort.of(offs)
    assert offs is not None and sort is not None
    return Rewrite(offs, partial(_build, node, sort))


def _build(call: Node, sort: ExpertSort, graph: Builder) -> Node:
    counting = RoutedSort.of(sort.ids, sort.experts) or CountingSort.build(graph.at(call), sort.ids, sort.experts)
    counted = sort  # Later rewrites read only the ids' size and range, and the unsorted ones may be gone by then.
    for output in list(call.users):
        if is_output(output, 0, *SORTS):
            sorted_ids = replace_now(graph, output, partial(counting.build_sorted, vector=sort.ids))
            counted = replace(sort, ids=sorted_ids, sorted_ids=sorted_ids) if output is sort.sorted_ids else counted
            continue
        for reader in list(output.users):
            if build := _without_order(reader, output, counting, sort.ids):
                replace_now(graph, reader, build)
        if output.users:
            replace_now(graph, output, partial(counting.build_order, ids=sort.ids))
    offs = counting.build_offsets(graph)
    offs.meta[COUNTED_SORT] = counted
    return offs


def _without_order(reader: Node, order: Node, counting: PairSort, ids: Node) -> Callable[[Builder], Node] | None:
    """Returns a way to the reader's result without the permutation, which would take a kernel of its own."""
    if is_call(reader, aten.div.Tensor_mode) and reader.kwargs["rounding_mode"] in ("floor", "trunc"):
        repeats = reader.args[1]
        if isinstance(repeats, int) and repeats > 0:
            return partial(counting.build_order, ids=ids, repeats=repeats)
    if lookup := row_lookup(reader):
        table, index = lookup
        is_vector = same_shape(value(table).shape, value(ids).shape) and value(table).dtype in (*FLOATS, *INDICES)
        if index is order and is_vector:
            return partial(counting.build_sorted, vector=table)
    if is_call(reader, aten.index_put.default) and is_contiguous(value(reader)):
        given = arguments(reader)
        rows, result = given["values"], value(reader)
        fills_all = (
            is_tensor(rows)
            and same_shape(value(rows).shape, result.shape)
            and same_shape(result.shape[:1], value(ids).shape)
        )
        is_like = fills_all and (value(rows).dtype, value(rows).device) == (result.dtype, result.device)
        if is_like and list(given["indices"]) == [order] and not given["accumulate"]:
            # A gather fuses into the sum that reads it, where this scatter cannot.
            return partial(counting.build_unsorted, rows=rows)
    return None
