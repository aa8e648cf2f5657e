"""Sorts a few (token, expert) pairs by counting, in a form that Inductor fuses into one kernel.

A pair's place is the number of pairs that come before it, and an expert's offset is the number of pairs that do not
come after it. So one sum over the pairs gives both: it has a row for each expert, and then one for each pair.
"""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import aten, is_call, is_contiguous, prims, value
from cutlass_ops.lowering.patterns.expert_ids import BOUNDS, bounds

MAX_COUNTED = 8192  # Sorting by counting takes the square of this many comparisons.

# Every index here is in range. A check of each would make the loads of a token's rows wait for one another.
LOOK_UP = aten._unsafe_index.Tensor


@dataclass(frozen=True)
class CountingSort:
    """Offsets and places as a stable sort gives them. The offsets count only the ids from 0 to `experts - 1`."""

    counts: Node  # int32 [experts + pairs]
    experts: int

    @staticmethod
    def build(graph: Builder, ids: Node, experts: int) -> "CountingSort":
        pair = _build_iota(graph, graph.size(ids, 0), ids)
        row = _build_iota(graph, _build_sum(graph, experts, graph.size(ids, 0)), ids)
        is_expert, own_pair = _build_roles(graph, row, experts)
        key = graph.call(aten.where.self, is_expert, row, graph.call(LOOK_UP, ids, [own_pair]))
        key, is_expert, own_pair = (graph.call(aten.unsqueeze.default, x, 1) for x in (key, is_expert, own_pair))

        wins_tie = graph.call(aten.bitwise_or.Tensor, is_expert, graph.call(aten.lt.Tensor, pair, own_pair))
        counted = graph.call(
            aten.where.self, wins_tie, graph.call(aten.le.Tensor, ids, key), graph.call(aten.lt.Tensor, ids, key)
        )
        if bounds(ids)[0] < 0:
            ignored = graph.call(aten.bitwise_and.Tensor, is_expert, graph.call(aten.lt.Scalar, ids, 0))
            counted = graph.call(aten.bitwise_and.Tensor, counted, graph.call(aten.bitwise_not.default, ignored))
        return CountingSort(graph.call(aten.sum.dim_IntList, counted, [1], dtype=torch.int32), experts)

    def build_offsets(self, graph: Builder) -> Node:
        return graph.call(aten.slice.Tensor, self.counts, 0, 0, self.experts)

    def build_unsorted(self, graph: Builder, rows: Node) -> Node:
        """Returns `rows`, which are in the order of the sort, in that of the pairs."""
        places = graph.call(aten.slice.Tensor, self.counts, 0, self.experts, graph.size(self.counts, 0))
        return build_rows_at(graph, rows, places)

    def is_places(self, node: Node) -> bool:
        """Returns whether this is the index of a `build_unsorted`."""
        return is_call(node, aten.slice.Tensor) and node.args[:3] == (self.counts, 0, self.experts)

    def build_sorted(self, graph: Builder, vector: Node) -> Node:
        """Returns `vector`, which has a value for each pair, in the order of the sort."""
        rows, pairs = graph.size(self.counts, 0), graph.size(vector, 0)
        row = _build_iota(graph, rows, vector)
        is_expert, own_pair = _build_roles(graph, row, self.experts)
        # Only a scatter with as many rows as the sum joins its kernel, so the experts' rows write to spare slots.
        slot = graph.call(aten.where.self, is_expert, graph.call(aten.add.Tensor, row, pairs), self.counts)
        slots = graph.call(aten.empty.memory_format, [rows], dtype=value(vector).dtype, device=value(vector).device)
        slots = graph.call(aten.index_put.default, slots, [slot], graph.call(LOOK_UP, vector, [own_pair]))
        result = graph.call(aten.slice.Tensor, slots, 0, 0, pairs)
        result.meta[BOUNDS] = bounds(vector)
        return result

    def build_order(self, graph: Builder, ids: Node, repeats: int = 1) -> Node:
        """Returns the sort's permutation, floor-divided by `repeats`: the token of each sorted pair."""
        pair = _build_iota(graph, graph.size(ids, 0), ids)
        if repeats != 1:
            pair = graph.call(aten.div.Tensor_mode, pair, repeats, rounding_mode="floor")
        return self.build_sorted(graph, pair)


def build_rows_at(graph: Builder, rows: Node, places: Node) -> Node:
    picked = graph.call(LOOK_UP, rows, [places])
    if is_contiguous(value(picked)):
        return picked
    return graph.call(aten.clone.default, picked, memory_format=torch.contiguous_format)


def _build_iota(graph: Builder, size: int | Node, beside: Node) -> Node:
    device = value(beside).device
    return graph.call(prims.iota.default, size, start=0, step=1, dtype=torch.int64, device=device, requires_grad=False)


def _build_roles(graph: Builder, row: Node, experts: int) -> tuple[Node, Node]:
    """Returns whether each row of the sum is an expert's, and the pair that each other row stands for."""
    pair = graph.call(aten.clamp_min.default, graph.call(aten.sub.Tensor, row, experts), 0)
    return graph.call(aten.lt.Scalar, row, experts), pair


def _build_sum(graph: Builder, number: int, size: int | Node) -> int | Node:
    return number + size if isinstance(size, int) else graph.call(operator.add, size, number)
