"""The input of an attention's softmax, read backwards: `softcap(q @ k.mT * scale)`, then masks, then sinks."""

import math
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    RESHAPES,
    arguments,
    aten,
    constant_of,
    first_input,
    is_call,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.batched_matmul import batched_operands
from cutlass_ops.lowering.patterns.masks import FAR_BELOW, Fill
from cutlass_ops.lowering.patterns.softmax import before_shift, same_values
from cutlass_ops.ops.checks import FLOATS

_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_QUOTIENTS = (aten.div.Tensor, aten.div.Scalar)


@dataclass(frozen=True)
class Logits:
    product: Node  # the `[B * H, Q, S]` matmul
    shaped: Node  # the same as `[B, H, Q, S]`
    scale: float = 1.0
    softcap: float | None = None
    masks: tuple[Node | Fill, ...] = ()  # in the order in which they apply; a node is added
    sinks: Node | None = None  # one value a head

    @property
    def shape(self) -> torch.Size:
        return value(self.shaped).shape


def match_logits(node: Node) -> Logits | None:
    """Returns the logits that a softmax of `node` sees, or None if they have another form."""
    node = same_values(node)
    if source := before_shift(node):
        return match_logits(source)
    if step := constant_factor(node):
        return _times(match_logits(step[0]), step[1])
    if is_call(node, aten.cat.default):
        return _with_sinks(node)
    if is_call(node, aten.where.self) and all(is_tensor(x) and constant_of(x) is None for x in node.args[1:]):
        return _either(node)
    return _masked(node)


def constant_factor(node: Node) -> tuple[Node, float] | None:
    """Returns `x` and `c` of `x * c` or `x / (1 / c)`, where `c` is one known number."""
    if not is_call(node, *_PRODUCTS, *_QUOTIENTS):
        return None
    divides = is_call(node, *_QUOTIENTS)
    for source, other in [node.args] if divides else [node.args, node.args[::-1]]:
        number = _number(other)
        if number and math.isfinite(number) and is_tensor(source) and _is_like(source, node):
            return source, 1 / number if divides else number
    return None


def _either(node: Node) -> Logits | None:
    """Matches a `where` by which Inductor chooses to subtract a row's maximum before a scale or after it."""
    given = arguments(node)
    choice, one, other = value(given["condition"]), given["self"], given["other"]
    # The two may differ by a shift, so the choice must hold for a whole row.
    is_by_row = choice.ndim > 0 and known(choice.shape[-1] == 1) and _is_like(one, node)
    logits = match_logits(one) if is_by_row else None
    return logits if logits == match_logits(other) else None


def _with_sinks(node: Node) -> Logits | None:
    given = arguments(node)
    if len(given["tensors"]) != 2 or given["dim"] not in (-1, 3):
        return None
    logits, sinks = _masked(given["tensors"][0]), given["tensors"][1]
    if logits is None or not same_shape(value(sinks).shape, (*logits.shape[:3], 1)):
        return None
    while is_call(sinks := same_values(sinks), aten.expand.default):
        sinks = first_input(sinks)
    heads = logits.shape[1]
    is_by_head = any(same_shape(value(sinks).shape, shape) for shape in [(1, heads, 1, 1), (heads, 1, 1)])
    return replace(logits, sinks=sinks) if is_by_head and value(sinks).dtype in FLOATS else None


def _masked(node: Node) -> Logits | None:
    node = same_values(node)
    if not is_call(node, aten.add.Tensor, aten.where.self):
        return _capped(node)
    if node.kwargs.get("alpha", 1) != 1:
        return None
    for source, other in (node.args[-2:], node.args[:-3:-1]):
        if not is_tensor(source) or not is_tensor(other) or not _is_like(source, node):
            continue
        mask = other if node.target is aten.add.Tensor else _fill(node, other)
        if mask is not None and value(other).dtype in FLOATS and (logits := _masked(source)):
            return replace(logits, masks=(*logits.masks, mask))
    return None


def _fill(node: Node, filler: Node) -> Fill | None:
    """Returns the `where` as a mask, if its fill is so low that adding it would mean the same."""
    number = _number(filler)
    if number is None or not number < FAR_BELOW:
        return None
    return Fill(first_input(node), filler is node.args[2], number)


def _capped(node: Node) -> Logits | None:
    node, outer = _unscaled(node)
    if not is_call(node, aten.tanh.default):
        return _times(_product(node), outer)
    node, inner = _unscaled(first_input(node))
    logits = _product(node)
    return replace(logits, scale=inner * outer, softcap=outer) if logits and 0 < outer < math.inf else None


def _product(node: Node) -> Logits | None:
    if not is_call(node, *RESHAPES) or value(node).ndim != 4:
        return None
    product, shape = same_values(first_input(node)), value(node).shape
    is_product = batched_operands(product) and same_shape(value(product).shape[1:], shape[2:])
    return Logits(product, node) if is_product else None


def _unscaled(node: Node) -> tuple[Node, float]:
    factor = 1.0
    while step := constant_factor(node := same_values(node)):
        node, factor = step[0], factor * step[1]
    return node, factor


def _times(logits: Logits | None, factor: float) -> Logits | None:
    if logits is None or factor == 1:
        return logits
    if logits.masks or logits.sinks or (logits.softcap and factor < 0):
        return None
    return replace(logits, scale=logits.scale * factor, softcap=logits.softcap and logits.softcap * factor)


def _number(operand: object) -> float | None:
    if is_tensor(operand):
        return constant_of(same_values(operand)) if value(operand).dtype in FLOATS else None
    return operand if isinstance(operand, (int, float)) else None


def _is_like(source: Node, result: Node) -> bool:
    return value(source).dtype in FLOATS and same_shape(value(source).shape, value(result).shape)
