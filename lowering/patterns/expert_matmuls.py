"""Finds the expert matmuls that a piece of routing serves. It is rewritten only for those that go to our op."""

from dataclasses import dataclass

from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPES,
    arguments,
    aten,
    first_input,
    has_size_from_data,
    hint,
    hints,
    is_call,
    is_output,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.batched_matmul import bmm_operands
from cutlass_ops.lowering.patterns.expert_ids import ExpertSort, row_lookup
from cutlass_ops.lowering.patterns.grouped_call import GroupedCall
from cutlass_ops.lowering.patterns.memory import is_computed_in_reader
from cutlass_ops.ops.checks import HALF

_MAX_COUNTED = 8192  # Sorting by counting takes the square of this many comparisons.


@dataclass(frozen=True)
class GatheredBmm:
    """A `bmm` with `weights[ids]` on either side, transposed or not."""

    node: Node
    rows: Node
    lookup: Node
    weights: Node
    ids: Node
    weights_first: bool
    k_is_last: bool  # the weights are [G, N, K]
    is_only_reader: bool

    @staticmethod
    def of(node: Node) -> "GatheredBmm | None":
        if (operands := bmm_operands(node)) is None:
            return None
        left, right = operands
        # Rows may be gathered too. They are the side with one vector an entry.
        sides = [(right, left, False), (left, right, True)]
        for operand, rows, is_first in sides[:: -1 if known(value(right).shape[2] == 1) else 1]:
            k_is_last, is_only_reader = is_first, len(operand.users) == 1
            while _is_transpose(operand) or changes_nothing(operand):
                k_is_last ^= _is_transpose(operand)
                operand = first_input(operand)
                is_only_reader &= len(operand.users) == 1
            if lookup := row_lookup(operand):
                return GatheredBmm(node, rows, operand, *lookup, is_first, k_is_last, is_only_reader)
        return None

    def why_stay(self) -> str | None:
        weights, result = value(self.weights), value(self.node)
        if weights.dtype not in HALF:
            return f"the operands are {weights.dtype}, not bf16 or fp16"
        if not known(result.shape[2 if self.weights_first else 1] == 1):
            return "each gathered weight meets more than one row"
        if not self.is_only_reader:
            return "a gradient is needed, or something else reads the gathered weights"
        if value(self.ids).device != result.device:
            return "the operands are on different devices"
        if not isinstance(weights.shape[0], int):
            return "the number of experts is dynamic"
        pairs = hint(result.shape[0])
        if pairs == 0 or pairs + weights.shape[0] > _MAX_COUNTED:
            return f"there are no rows, or more than {_MAX_COUNTED} rows and experts to sort"
        groups, k, n = hints(weights.shape)
        gathers_less = pairs < groups or not is_call(self.node, aten.bmm.default)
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
        pending += [user for user in node.users if is_call(user, CAST, aten.histc.default, aten.cumsum.default)]
    return None


def is_routed(call: GroupedCall | GatheredBmm) -> bool:
    return not (routing.why_nothing_is_routed() or has_size_from_data(call.node) or call.why_stay())


def _is_transpose(node: Node) -> bool:
    return is_call(node, aten.permute.default) and _dims(node) == [0, 2, 1]


def _dims(permute: Node) -> list[int]:
    return [dim % value(permute).ndim for dim in arguments(permute)["dims"]]
