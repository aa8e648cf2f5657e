"""Attention that is written as matmul, softmax, matmul, read backwards from the second matmul."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    CAST,
    arguments,
    aten,
    first_input,
    is_call,
    is_tensor,
    is_view,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.batched_matmul import batched_operands, unflattened
from cutlass_ops.lowering.patterns.logits import Logits, constant_factor, match_logits
from cutlass_ops.lowering.patterns.masks import Fill
from cutlass_ops.lowering.patterns.softmax import same_values, softmax_input
from cutlass_ops.lowering.patterns.steps import is_float_cast

SAME_ORDER = (0, 1, 2, 3)


class _Operand(NamedTuple):
    """The operand is `tensor.permute(order) * factor`, with its tokens before its head size."""

    tensor: Node
    factor: float
    order: tuple[int, ...]


def reads_softmax(node: Node) -> bool:
    """Returns whether it is a batched matmul of a softmax, in whatever layout."""
    operands = batched_operands(node)
    if operands is None:
        return False
    source = operands[0]
    while is_view(source) or is_call(source, CAST, aten.clone.default):
        source = first_input(source)
    return is_tensor(source) and softmax_input(source) is not None


@dataclass(frozen=True)
class DecomposedAttention:
    """`query`, `key` and `value` are `[B, H, tokens, D]`; the last two may have one head."""

    query: Node
    key: Node
    value: Node
    scale: float
    key_order: tuple[int, ...]  # the permutation that gives `key` this layout
    logits: Logits
    is_safe: bool  # whether its softmax gives 0 for a row of -inf, as that inside SDPA does, and not NaN

    @staticmethod
    def of(node: Node) -> "DecomposedAttention | None":
        operands = batched_operands(node)
        weights = operands and unflattened(same_values(operands[0]))
        softmax = weights and _softmax_of(weights)
        logits = weights and softmax and _logits_of(softmax, weights)
        first = logits and batched_operands(logits.product)
        if not operands or not softmax or not logits or not first:
            return None
        query, keys = _operand(first[0], logits), _operand(first[1], logits, is_transposed=True)
        values = _operand(operands[1], logits, takes_factor=False)
        if not query or not keys or not values or not same_shape(value(query.tensor).shape[:3], logits.shape[:3]):
            return None
        scale = logits.scale * query.factor * keys.factor
        return DecomposedAttention(
            query.tensor, keys.tensor, values.tensor, scale, keys.order, logits, is_call(softmax, aten.where.self)
        )

    @property
    def operands(self) -> list[Node]:
        masks = [mask.condition if isinstance(mask, Fill) else mask for mask in self.logits.masks]
        return [self.query, self.key, self.value, *masks, *filter(None, [self.logits.sinks])]

    def steps(self, last: Node) -> set[Node] | None:
        """Returns the nodes from the first matmul to `last`, or None if anything else depends on one of them."""
        inside, pending = {last}, [self.logits.product]
        while pending:
            if (node := pending.pop()) in inside:
                continue
            if node > last or node.is_impure() or not node.users:
                return None
            inside.add(node)
            pending += node.users
        return inside if inside.isdisjoint(self.operands) else None


def _softmax_of(weights: Node) -> Node | None:
    """Returns the weights before the column of the sinks was cut off."""
    source = same_values(weights)
    if is_call(source, aten.slice.Tensor):
        cut = arguments(source)
        if cut["dim"] not in (-1, 3) or cut["start"] not in (0, None) or cut["step"] != 1:
            return None
        source = same_values(cut["self"])
    return source


def _logits_of(softmax: Node, weights: Node) -> Logits | None:
    exponents = softmax_input(softmax)
    logits = exponents and match_logits(exponents)
    return logits if logits and same_shape(value(weights).shape, logits.shape) else None


def _operand(flat: Node, logits: Logits, is_transposed: bool = False, takes_factor: bool = True) -> _Operand | None:
    """Follows an operand of a matmul back through its copies, casts, constant factors and transpose."""
    while _is_widening(flat):
        flat = first_input(flat)
    node, factor = unflattened(flat), 1.0
    if node is None or not same_shape(value(node).shape[:2], logits.shape[:2]):
        return None
    order = (0, 1, 3, 2) if is_transposed else SAME_ORDER
    while True:
        if takes_factor and (step := constant_factor(node)):
            node, factor = step[0], factor * step[1]
        elif is_transposed and is_call(node, aten.permute.default):
            order = tuple(arguments(node)["dims"][dim] % 4 for dim in order)
            node, is_transposed = first_input(node), False
        elif (
            _is_widening(node) or is_call(node, aten.clone.default) or (order[1] == 1 and _spreads_heads_at_most(node))
        ):
            node = first_input(node)
        else:
            return None if is_transposed else _Operand(node, factor, order)


def _is_widening(node: Node) -> bool:
    return is_float_cast(node) and value(node).itemsize > value(first_input(node)).itemsize


def _spreads_heads_at_most(node: Node) -> bool:
    if not is_call(node, aten.expand.default):
        return False
    before, after = value(first_input(node)).shape, value(node).shape
    return len(before) == 4 and all(known(before[dim] == after[dim]) for dim in (0, 2, 3))
