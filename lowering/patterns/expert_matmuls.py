"""Finds the expert matmuls that a piece of routing serves. It is rewritten only for those that go to our op."""

import math
from dataclasses import dataclass

from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    RESHAPES,
    arguments,
    aten,
    first_input,
    has_size_from_data,
    hint,
    hints,
    is_call,
    is_output,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.axes import Axis, Indexed
from cutlass_ops.lowering.patterns.batched_matmul import bmm_operands
from cutlass_ops.lowering.patterns.counting_sort import MAX_COUNTED
from cutlass_ops.lowering.patterns.dense_experts import DenseExperts
from cutlass_ops.lowering.patterns.expert_ids import CLAMPS, KEEPS_VALUES, SORTS, ExpertSort
from cutlass_ops.lowering.patterns.grouped_call import GroupedCall
from cutlass_ops.lowering.patterns.memory import is_computed_in_reader
from cutlass_ops.ops import fusable
from cutlass_ops.ops.checks import HALF, INDICES

_MOVES = (*RESHAPE_LIKE, aten.permute.default, aten.expand.default, aten.clone.default)
_ON_THE_WAY = (*KEEPS_VALUES, *CLAMPS, CAST, aten.index.Tensor, aten.permute.default, aten.expand.default)
_SPELLED_BMM = (aten.mul.Tensor, aten.sum.dim_IntList)


@dataclass(frozen=True)
class GatheredBmm:
    """A `bmm` with `weights[ids]` on either side, transposed or not. Inductor makes an `mm` of a batch of one."""

    node: Node
    rows: Node
    lookup: Node
    weights: Node
    ids: Node
    weights_first: bool
    k_is_last: bool  # the weights are [G, N, K]
    choices: int  # the matrices side by side in one entry, as `einsum` puts those of a token's experts
    is_only_reader: bool

    @staticmethod
    def of(node: Node) -> "GatheredBmm | None":
        is_mm = is_call(node, aten.mm.default) and any(known(size == 1) for size in value(node).shape)
        if (operands := node.all_input_nodes if is_mm else bmm_operands(node)) is None or len(operands) != 2:
            return None
        left, right = operands
        # Rows may be gathered too. They are the side with one vector an entry.
        sides = [(right, left, False), (left, right, True)]
        for operand, rows, is_first in sides[:: -1 if known(value(right).shape[-1] == 1) else 1]:
            lookup, is_only_reader = operand, len(operand.users) == 1
            while is_call(lookup, *_MOVES):
                lookup = first_input(lookup)
                is_only_reader &= len(lookup.users) == 1
            if (found := _weight_lookup(lookup)) and (layout := _layout(operand, lookup, is_first)):
                return GatheredBmm(node, rows, lookup, *found, is_first, *layout, is_only_reader)
        return None

    def why_stay(self) -> str | None:
        ids = value(self.ids)
        if ids.ndim > 1 and (reason := routing.why_disabled("expert_einsum")):
            return reason
        weights, result = value(self.weights), value(self.node)
        if weights.dtype not in HALF:
            return f"the operands are {weights.dtype}, not bf16 or fp16"
        if not known(result.shape[-1 if self.weights_first else -2] == 1):
            return "each gathered weight meets more than one row"
        if not self.is_only_reader:
            return "a gradient is needed, or something else reads the gathered weights"
        if value(self.ids).device != result.device:
            return "the operands are on different devices"
        if not isinstance(weights.shape[0], int):
            return "the number of experts is dynamic"
        pairs = hint(ids.numel())
        if pairs == 0 or pairs + weights.shape[0] > MAX_COUNTED:
            return f"there are no rows, or more than {MAX_COUNTED} rows and experts to sort"
        groups, k, n = hints(weights.shape)
        gathers_less = pairs < groups or is_call(self.node, CAST)
        if gathers_less and settings.route() != "always" and is_computed_in_reader(self.weights):
            return "Inductor computes only the chosen experts' weights, and for our kernel all would have to be stored"
        k, n = (n, k) if self.k_is_last else (k, n)
        return routing.why_stock_is_better(
            "grouped_mm", result.device, m=pairs, n=n, k=k, groups=groups, dtype=weights.dtype, fast_accum=False
        )


def changes_nothing(node: Node) -> bool:
    """Returns whether it is a view or a copy that moves no element, as `matmul` and `einsum` add."""
    if is_call(node, aten.permute.default):
        return _dims(node) == sorted(_dims(node))
    is_view = is_call(node, aten.expand.default, aten.clone.default, *RESHAPES)
    return is_view and same_shape(value(node).shape, value(first_input(node)).shape)


def routed_offsets(sort: Node) -> Node | None:
    """Returns the offsets that are counted from this sort's values, if a call that is routed reads them."""
    pending = [user for user in sort.users if is_output(user, 0, sort.target)]
    while pending:
        node = pending.pop()
        calls = (GroupedCall.of(user) for user in node.users)
        if ExpertSort.of(node) and any(call and call.offs is node and is_routed(call) for call in calls):
            return node
        if ExpertSort.of(node) and any(_is_our_call_on(node, user) for user in node.users):
            return node
        pending += [user for user in node.users if is_call(user, CAST, aten.histc.default, aten.cumsum.default)]
    return None


def _is_our_call_on(offs: Node, node: Node) -> bool:
    is_ours = is_call(node, fusable.GROUPED_MM, fusable.GROUPED_MIXED_MM) and arguments(node)["offs"] is offs
    return is_ours and not (routing.why_nothing_is_routed() or has_size_from_data(node))


def is_routed(call: GroupedCall | GatheredBmm | DenseExperts) -> bool:
    return not (routing.why_nothing_is_routed() or has_size_from_data(call.node) or call.why_stay())


def chosen_experts(topk: Node) -> Node | None:
    """Returns the indices, if they are the expert ids of a matmul that is routed."""
    return next((user for user in topk.users if is_output(user, 1, topk.target) and _names_experts(user)), None)


def _names_experts(node: Node) -> bool:
    for user in node.users:
        if is_call(user, *SORTS) and routed_offsets(user):
            return True
        if (bmm := GatheredBmm.of(user)) and node is not bmm.rows and is_routed(bmm):
            return True
        if is_call(user, aten.scatter.src) and _scales_dense_experts(node, user):
            return True
        if is_call(user, *_ON_THE_WAY, *_SPELLED_BMM) and _names_experts(user):
            return True
    return False


def _scales_dense_experts(ids: Node, node: Node) -> bool:
    if dense := DenseExperts.of(node):
        return dense.ids is ids and is_routed(dense)
    steps = (*_MOVES, *_SPELLED_BMM, CAST, aten.sigmoid.default, aten.bmm.default)
    return any(is_call(user, *steps) and _scales_dense_experts(ids, user) for user in node.users)


def _weight_lookup(node: Node) -> tuple[Node, Node] | None:
    """Returns the stack of matrices and the integers of `weights[ids]`."""
    if not is_call(node, aten.index.Tensor, aten._unsafe_index.Tensor):
        return None
    weights, (ids, *others) = arguments(node)["self"], arguments(node)["indices"]
    is_ids = is_tensor(ids) and value(ids).ndim > 0 and value(ids).dtype in INDICES
    return (weights, ids) if is_ids and value(weights).ndim == 3 and not any(others) else None


def _layout(operand: Node, lookup: Node, is_first: bool) -> tuple[bool, int] | None:
    """Returns `k_is_last` and `choices`, if the batch and then N run through the ids and their matrices in order."""
    *ids, height, width = value(lookup).shape
    batch, rows, columns = (1, *value(operand).shape)[-3:]
    n, k = (rows, columns) if is_first else (columns, rows)
    for split in range(len(ids), -1, -1):
        choices = math.prod(ids[split:])
        if not isinstance(choices, int) or not known(math.prod(ids[:split]) == batch):
            continue
        pair, inner = [Axis.of("entry", batch), Axis.of("choice", choices)], Axis.of("k", k)
        for k_is_last in (is_first, not is_first):
            outer = Axis.of("n", height if k_is_last else width)
            order = (*pair, outer, inner) if is_first else (pair[0], inner, pair[1], outer)
            start = Indexed.of(operand, *order) if known(choices * (height if k_is_last else width) == n) else None
            end = Indexed.of(lookup, *pair, *((outer, inner) if k_is_last else (inner, outer)))
            if start and end and any(each.node is lookup and each.axes == end.axes for each in start.sources()):
                return k_is_last, choices
    return None


def _dims(permute: Node) -> list[int]:
    return [dim % value(permute).ndim for dim in arguments(permute)["dims"]]
