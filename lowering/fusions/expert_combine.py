"""The weighted sum over each of a few tokens' experts, and the residual, go into the experts' last matmul."""

import operator
from dataclasses import dataclass, replace
from functools import partial

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.common.rows import RUN
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    FOLDED,
    REPLACES,
    RESHAPE_LIKE,
    arguments,
    aten,
    can_run_as_one,
    first_input,
    is_call,
    is_contiguous,
    is_tensor,
    known,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, extend
from cutlass_ops.lowering.patterns.expert_ids import row_lookup
from cutlass_ops.lowering.patterns.routed_sort import RoutedSort
from cutlass_ops.lowering.patterns.steps import is_float_cast
from cutlass_ops.ops import fused_grouped_mm, grouped_mixed_mm, grouped_mm
from cutlass_ops.ops.checks import FLOATS


@dataclass(frozen=True)
class _Sum:
    """`total[t]` adds up `weights[t, j] * rows[places[t, j]]`. Both have their entries in that order."""

    total: Node
    places: Node
    weights: Node | None


def fuse(node: Node) -> Fusion | Skip | None:
    if (
        not is_call(node, grouped_mm.OP, grouped_mixed_mm.OP)
        or REPLACES not in node.meta
        or (found := _match_sum(node)) is None
    ):
        return None
    if reason := routing.why_disabled("expert_combine"):
        return Skip(reason)
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    given, n = arguments(node), value(node).shape[1]
    if given["gather"] or given["activation"] or given["gated"] or value(given["a"]).ndim != 2:
        return Skip("the matmul has a gather or an activation")
    if not isinstance(n, int) or n % RUN or value(given.get("b") or given["scales"]).ndim != 3:
        return Skip(f"the rows' length is dynamic, or no multiple of {RUN}")
    if given["row_weight"] and not found.weights:
        found = replace(found, weights=_before_sort(given["row_weight"], RoutedSort(first_input(found.places))))
    elif given["row_weight"]:
        return Skip("the rows are weighted twice")
    if found.weights is None:
        return Skip("the rows are not weighted by a value for each of a token's experts")
    ending = extend(Epilogue(found.total), lambda longer: not (longer.has_scales or longer.bias or longer.activation))
    if not can_run_as_one([node, ending.last]):
        return Skip("a tensor is written, or the stream changes, between its steps")
    folded = (*(name for name in node.meta[FOLDED] if name != "row weight"), "weighted sum", *ending.folded)
    return Fusion([ending.last], partial(_build, node, found, ending), folded)


def _match_sum(product: Node) -> _Sum | None:
    """Follows the rows as a router's places put them back in order, and then as they are weighted and summed."""
    last = only_user(product)
    if last is None or (lookup := row_lookup(last)) is None or lookup[0] is not product:
        return None
    places, weights = lookup[1], None
    if places.target is not operator.getitem or not RoutedSort(route := first_input(places)).is_places(places):
        return None
    (tokens, choices), (pairs, n) = route.meta["val"][0].shape, value(product).shape
    while node := only_user(last):
        if is_call(node, aten.sum.dim_IntList):
            given = arguments(node)
            fits = same_shape(value(last).shape, (tokens, choices, n)) and known(pairs == tokens * choices)
            is_plain = value(node).dtype in FLOATS and is_contiguous(value(node)) and not given["keepdim"]
            return _Sum(node, places, weights) if fits and is_plain and given["dim"] in ([1], [-2]) else None
        if is_call(node, aten.mul.Tensor) and weights is None:
            weights = next((x for x in node.all_input_nodes if x is not last), None)
            if not is_tensor(weights) or not _has_a_value_a_row(weights, last):
                return None
        elif not (is_float_cast(node) or is_call(node, aten.clone.default, *RESHAPE_LIKE)):
            return None
        last = node
    return None


def _has_a_value_a_row(weights: Node, rows: Node) -> bool:
    tensor = value(weights)
    is_like = tensor.dtype in FLOATS and tensor.device == value(rows).device
    return is_like and same_shape(tensor.shape, (*value(rows).shape[:-1], 1))


def _before_sort(row_weight: Node, sort: RoutedSort) -> Node | None:
    """Returns the vector that the router's order made the rows' weights of."""
    while is_call(row_weight, *RESHAPE_LIKE, aten.expand.default):
        row_weight = first_input(row_weight)
    weights, order = row_lookup(row_weight) or (None, None)
    is_sorted = (
        weights and order and sort.holds("order", order) and same_shape(value(weights).shape, value(order).shape)
    )
    return weights if is_sorted else None


def _build(product: Node, found: _Sum, ending: Epilogue, graph: Builder) -> list[Node]:
    assert found.weights is not None
    given, n = arguments(product), value(product).shape[1]
    choices = first_input(found.places).meta["val"][0].shape[1]
    places, weights = (graph.call(aten.reshape.default, x, [-1, choices]) for x in (found.places, found.weights))
    if product.target is grouped_mixed_mm.OP:
        given |= {"b": given["data"], "scale_a": None, "scale_b": given["scales"]}
    own = {
        name: given[name]
        for name in ("fast_accum", "bits", "signed", "encoding", "zeros", "column_scales")
        if name in given
    }
    total = graph.call(
        fused_grouped_mm.OP,
        *(given[name] for name in ("a", "b", "offs")),
        places,
        weights,
        *(given[name] for name in ("scale_a", "scale_b", "bias")),
        ending.build_residual(graph, graph.size(places, 0), n),
        rows_dtype=value(product).dtype,
        out_dtype=value(ending.last).dtype,
        **own,
    )
    return [ending.build_shape(graph, total)]
