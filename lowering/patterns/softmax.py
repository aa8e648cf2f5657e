"""A softmax over the last dimension, in the forms that Inductor decomposes it to."""

import math

from torch._inductor import inductor_prims
from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    arguments,
    aten,
    constant_of,
    first_input,
    is_call,
    is_output,
    is_tensor,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.steps import is_float_cast

_ONLINE = inductor_prims.prepare_softmax_online  # gives the peak of each row, and the sum of exp(x - peak)


def softmax_input(node: Node) -> Node | None:
    """`x` of `exp(x) / sum(exp(x))`. The peak that was taken off it is still part of it."""
    if is_call(node, aten.where.self):
        return _safe_softmax_input(node)
    if not is_call(node, aten.div.Tensor):
        return None
    powers, total = node.args
    if not is_tensor(powers) or not is_call(powers, aten.exp.default) or not is_tensor(total):
        return None
    logits = first_input(powers)
    if _reduced(total, aten.sum.dim_IntList) is powers:
        return logits
    online = _producer(total, 1, _ONLINE)
    is_its_sum = online and before_shift(logits) and _producer(logits.args[1], 0, _ONLINE) is online
    return logits if is_its_sum else None


def before_shift(node: Node) -> Node | None:
    """`x` of `x - x.amax(-1, keepdim=True)`, to which a softmax is blind."""
    if not is_call(node, aten.sub.Tensor) or arguments(node)["alpha"] != 1:
        return None
    source, peak = node.args
    if not is_tensor(source) or not is_tensor(peak):
        return None
    if online := _producer(peak, 0, _ONLINE):
        return source if online.args[0] is source and _is_last(online.args[1], source) else None
    reduced = _reduced(_producer(peak, 0, aten.max.dim) or peak, aten.max.dim, aten.amax.default)
    return source if reduced is source else None


def same_values(node: Node) -> Node:
    """The tensor before any copy, any cast between floats, and any expansion that changes nothing."""
    while (
        is_float_cast(node) or is_call(node, aten.clone.default, aten.alias.default, aten.expand.default)
    ) and same_shape(value(first_input(node)).shape, value(node).shape):
        node = first_input(node)
    return node


def _safe_softmax_input(node: Node) -> Node | None:
    """A softmax that gives 0 for a row of -inf. Inductor's own patterns may turn attention into SDPA's math form."""
    is_empty, zeros, softmax = node.args
    logits = softmax_input(softmax) if is_tensor(softmax) and constant_of(zeros) == 0 else None
    is_live = _reduced(_negated(is_empty), aten.any.dim)
    is_dropped = _negated(is_live)
    if logits is None or is_dropped is None or not is_call(is_dropped, aten.eq.Scalar):
        return None
    return logits if is_dropped.args == (before_shift(logits), -math.inf) else None


def _negated(node: object) -> Node | None:
    return first_input(node) if isinstance(node, Node) and is_call(node, aten.logical_not.default) else None


def _producer(node: object, index: int, op: object) -> Node | None:
    """The call of `op` whose output number `index` this is."""
    return first_input(node) if isinstance(node, Node) and is_output(node, index, op) else None


def _reduced(node: Node | None, *ops: object) -> Node | None:
    """The tensor whose last dimension one of `ops` reduces to size 1."""
    if node is None or not is_call(node, *ops):
        return None
    given = arguments(node)
    dims = given["dim"] if isinstance(given["dim"], (list, tuple)) else [given["dim"]]
    return given["self"] if given["keepdim"] and len(dims) == 1 and _is_last(dims[0], given["self"]) else None


def _is_last(dim: object, tensor: Node) -> bool:
    return dim in (-1, value(tensor).ndim - 1)
