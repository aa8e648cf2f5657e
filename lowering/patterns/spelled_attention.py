"""Attention that is written as matmul, softmax, matmul, read backwards from the second matmul."""

from dataclasses import dataclass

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


def reads_softmax(node: Node) -> bool:
    """Whether it is a batched matmul of a softmax, in whatever layout."""
    operands = batched_operands(node)
    if operands is None:
        return False
    source = operands[0]
    while is_view(source) or is_call(source, CAST, aten.clone.default):
        source = first_input(source)
    return is_tensor(source) and softmax_input(source) is not None


@dataclass(frozen=True)
class SpelledAttention:
    """`query`, `key` and `value` are `[B, H, tokens, D]`; the last two may have one head."""

    query: Node
    key: Node
    value: Node
    scale: float
    logits: Logits

    @staticmethod
    def of(node: Node) -> "SpelledAttention | None":
        operands = batched_operands(node)
        weights = operands and unflattened(same_values(operands[0]))
        logits = weights and _logits_of(weights)
        first = logits and batched_operands(logits.product)
        if not operands or not logits or not first:
            return None
        query, keys = _operand(first[0], logits), _operand(first[1], logits, is_transposed=True)
        values = _operand(operands[1], logits, takes_factor=False)
        if not query or not keys or not values or not same_shape(value(query[0]).shape[:3], logits.shape[:3]):
            return None
        return SpelledAttention(query[0], keys[0], values[0], logits.scale * query[1] * keys[1], logits)

    @property
    def operands(self) -> list[Node]:
        masks = [mask.condition if isinstance(mask, Fill) else mask for mask in self.logits.masks]
        return [self.query, self.key, self.value, *masks, *filter(None, [self.logits.sinks])]

    def steps(self, last: Node) -> set[Node] | None:
        """The nodes from the first matmul to `last`. None if anything else depends on one of them."""
        inside, pending = {last}, [self.logits.product]
        while pending:
            if (node := pending.pop()) in inside:
                continue
            if node > last or node.is_impure() or not node.users:
                return None
            inside.add(node)
            pending += node.users
        return inside if inside.isdisjoint(self.operands) else None


def _logits_of(weights: Node) -> Logits | None:
    """`weights` are the softmax of the logits, without the column of their sinks."""
    source = same_values(weights)
    if is_call(source, aten.slice.Tensor):
        cut = arguments(source)
        if cut["dim"] not in (-1, 3) or cut["start"] not in (0, None) or cut["step"] != 1:
            return None
        source = same_values(cut["self"])
    exponents = softmax_input(source)
    logits = exponents and match_logits(exponents)
    return logits if logits and same_shape(value(weights).shape, logits.shape) else None


def _operand(
    flat: Node, logits: Logits, is_transposed: bool = False, takes_factor: bool = True
) -> tuple[Node, float] | None:
    """The tensor behind an operand of a matmul, and the constant that it was multiplied by on the way."""
    while _is_widening(flat):
        flat = first_input(flat)
    node, factor = unflattened(flat), 1.0
    if node is None or not same_shape(value(node).shape[:2], logits.shape[:2]):
        return None
    while True:
        if takes_factor and (step := constant_factor(node)):
            node, factor = step[0], factor * step[1]
        elif is_transposed and is_call(node, aten.permute.default) and node.args[1] == [0, 1, 3, 2]:
            node, is_transposed = first_input(node), False
        elif _is_widening(node) or is_call(node, aten.clone.default) or _spreads_heads_at_most(node):
            node = first_input(node)
        else:
            return None if is_transposed else (node, factor)


def _is_widening(node: Node) -> bool:
    return is_float_cast(node) and value(node).itemsize > value(first_input(node)).itemsize


def _spreads_heads_at_most(node: Node) -> bool:
    if not is_call(node, aten.expand.default):
        return False
    before, after = value(first_input(node)).shape, value(node).shape
    return len(before) == 4 and all(known(before[dim] == after[dim]) for dim in (0, 2, 3))
