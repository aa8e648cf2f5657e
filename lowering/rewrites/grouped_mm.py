"""PyTorch's grouped matmuls become `grouped_mm`, with the gather before them and the chain after them."""

from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.lowerings.grouped_padding import PADS_ROWS, WITH_PADDED_ROWS
from cutlass_ops.lowering.nodes import is_contiguous, is_mutated_between, known, same_shape, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.expert_ids import ExpertSort, build_checked, row_lookup
from cutlass_ops.lowering.patterns.grouped_call import GroupedCall
from cutlass_ops.lowering.patterns.grouped_epilogue import GroupedEpilogue, Slots, build_product, match_grouped_epilogue
from cutlass_ops.ops import grouped_mm


@dataclass(frozen=True)
class _Rows:
    """Where the rows of `a` and their scales come from."""

    a: Node
    scale: Node | None
    gather: Node | None = None
    folded: tuple[str, ...] = ()


def is_candidate(node: Node) -> bool:
    return GroupedCall.of(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    call = GroupedCall.of(node)
    assert call is not None
    if reason := call.why_stay():
        return Skip(reason)
    sort = ExpertSort.of(call.offs) if call.is_ragged_in_m else None
    rows = _match_rows(call, sort)
    # Where the offsets cut K, our op gives an empty group zeros, and a product with a scale that is not finite is NaN.
    takes_scales = call.scale_a is not None and 3 in (value(call.a).ndim, value(call.b).ndim)
    slots = Slots(
        row_scale=takes_scales and rows.gather is None,  # Under a gather it goes by token, not by the result's row.
        column_scale=takes_scales,
        bias_and_gate=value(call.b).ndim == 3,
        row_weight=call.is_ragged_in_m,
        sort=sort,
        experts=value(call.b).shape[0],
        is_expert_of_row=sort.is_expert_of_row if sort else None,
    )
    epilogue = match_grouped_epilogue(node, slots)
    folded = tuple(dict.fromkeys(rows.folded + epilogue.folded))
    return Rewrite(epilogue.last, partial(_build, call, rows, epilogue), folded)


def _match_rows(call: GroupedCall, sort: ExpertSort | None) -> _Rows:
    """Returns the source of the rows. Those that something else reads are in memory anyway, and stay."""
    rows = _Rows(call.a, call.scale_a)
    if sort and _feeds_only(rows.a, call.node) and (unmasked := sort.unmasked(rows.a)):
        rows = _Rows(unmasked, rows.scale, folded=("sentinel mask",))
    lookup = row_lookup(rows.a)
    if not call.is_ragged_in_m or lookup is None or not _feeds_only(rows.a, call.node):
        return rows
    tokens, gather = lookup
    if not known(value(tokens).stride(1) == 1) or value(gather).device != value(tokens).device:
        return rows
    scale = None
    if rows.scale is not None:
        scale, scale_gather = row_lookup(rows.scale) or (None, None)
        if scale is None or scale_gather is not gather or not same_shape(value(scale).shape, value(tokens).shape[:1]):
            return rows
        if not _feeds_only(rows.scale, call.node):
            return rows
    return _Rows(tokens, scale, gather, ("gather", *rows.folded))


def _feeds_only(operand: Node, call: Node) -> bool:
    """Returns whether the operand has one reader, and what it was made from is still unchanged at the call."""
    return len(operand.users) == 1 and not is_mutated_between(operand, call)


def _build(call: GroupedCall, rows: _Rows, epilogue: GroupedEpilogue, graph: Builder) -> Node:
    m = graph.size(rows.a, value(rows.a).ndim - 2) if rows.gather is None else graph.size(rows.gather, 0)
    product = graph.call(
        grouped_mm.OP,
        rows.a,
        call.b,
        call.offs,
        _build_scale(graph, rows.scale, epilogue.row_scales, -2),
        _build_scale(graph, call.scale_b, epilogue.column_scales, -1),
        gather=rows.gather and build_checked(graph, rows.gather, rows.a),
        fast_accum=call.fast_accum,
        **epilogue.build_options(graph, call.b, m),
    )
    if is_contiguous(value(epilogue.last)):
        return product
    product.meta[PADS_ROWS] = True
    return graph.call(WITH_PADDED_ROWS, product)


def _build_scale(graph: Builder, scale: Node | None, factors: tuple[Node, ...], dim: int) -> Node | None:
    """Returns the call's own scale along `dim` of the result, times the folded ones."""
    if scale is None or not factors:
        return scale
    return build_product(graph, factors, dim, graph.sizes(scale), scale)
