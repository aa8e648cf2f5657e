"""The sort of (token, expert) pairs that a call of `route_tokens` has already made."""

import math
import operator
from dataclasses import dataclass

from torch.fx import Node

from cutlass_ops.kernels.common.router import Routes
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import RESHAPE_LIKE, aten, first_input, is_call, is_output, value
from cutlass_ops.lowering.patterns.counting_sort import LOOK_UP, CountingSort, build_rows_at
from cutlass_ops.lowering.patterns.expert_ids import (
    BELOW,
    BOUNDS,
    CLAMPS,
    IS_TOPK,
    bounds,
    build_checked,
    clamp_range,
    is_count,
)
from cutlass_ops.ops import route_tokens


@dataclass(frozen=True)
class RoutedSort:
    """It has the methods of a `CountingSort`, and most of them add no work."""

    call: Node

    @staticmethod
    def of(ids: Node, experts: int | None = None) -> "RoutedSort | None":
        """Returns the call that chose these ids, among so many experts."""
        while is_call(ids, *RESHAPE_LIKE) or (is_call(ids, *CLAMPS) and _changes_nothing(ids)):
            ids = first_input(ids)
        if not is_output(ids, Routes._fields.index("ids"), route_tokens.OP):
            return None
        sort = RoutedSort(first_input(ids))
        return sort if experts in (None, len(sort._results.offsets)) else None

    def build(self, graph: Builder, name: str) -> Node:
        """Returns one of the `Routes`, with what is known of its range."""
        node, results = graph.call(operator.getitem, self.call, Routes._fields.index(name)), self._results
        experts, tokens, pairs = results.offsets.shape[0], results.ids.shape[0], results.order.shape[0]
        ends = {"ids": experts, "sorted_ids": experts, "sorted_tokens": tokens, "order": pairs, "places": pairs}
        if (end := ends.get(name)) is not None:
            node.meta |= {BELOW: end, BOUNDS: (0, end - 1 if isinstance(end, int) else math.inf)}
        if name == "ids":
            node.meta[IS_TOPK] = True
        return node

    def holds(self, name: str, node: Node) -> bool:
        return is_output(node, Routes._fields.index(name), route_tokens.OP) and first_input(node) is self.call

    def is_places(self, node: Node) -> bool:
        return self.holds("places", node)

    def build_offsets(self, graph: Builder) -> Node:
        return self.build(graph, "offsets")

    def build_unsorted(self, graph: Builder, rows: Node) -> Node:
        places = self.build(graph, "places")
        return (
            places
            if is_count(rows) and value(rows).dtype == value(places).dtype
            else build_rows_at(graph, rows, places)
        )

    def build_sorted(self, graph: Builder, vector: Node) -> Node:
        if RoutedSort.of(vector) == self:
            return self.build(graph, "sorted_ids")
        result = graph.call(LOOK_UP, vector, [self.build(graph, "order")])
        result.meta[BOUNDS] = bounds(vector)
        return result

    def build_order(self, graph: Builder, ids: Node, repeats: int = 1) -> Node:
        if repeats == self._results.ids.shape[1]:
            return self.build(graph, "sorted_tokens")
        order = self.build(graph, "order")
        return order if repeats == 1 else graph.call(aten.div.Tensor_mode, order, repeats, rounding_mode="floor")

    @property
    def _results(self) -> Routes:
        return Routes(*self.call.meta["val"])


PairSort = CountingSort | RoutedSort


def build_pair_sort(graph: Builder, ids: Node, weights: Node) -> PairSort:
    """Returns the sort of a vector of ids that pick from a static number of `weights`."""
    experts = value(weights).shape[0]
    return RoutedSort.of(ids, experts) or CountingSort.build(graph, build_checked(graph, ids, weights), experts)


def _changes_nothing(clamp: Node) -> bool:
    (floor, ceiling), (low, high) = clamp_range(clamp), bounds(first_input(clamp))
    return floor <= low and high <= ceiling and value(clamp).dtype == value(first_input(clamp)).dtype
