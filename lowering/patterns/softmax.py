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

_ONLINE = inductor_prims.prepare_softmax_online  # gives row_max, and the sum of exp(x - row_max)


def softmax_input(node: Node) -> Node | None:
    """Returns `x` of `exp(x) / sum(exp(x))`. The subtraction of the row's maximum is still part of it."""
    if is_call(node, aten.where.self):
        return _safe_softmax_input(node)
    if not is_call(node, aten.div.Tensor):
        return None
    exps, row_sum = node.args
    if not is_tensor(exps) or not is_call(exps, aten.exp.default) or not is_tensor(row_sum):
        return None
    logits = first_input(exps)
    if _reduced(row_sum, aten.sum.dim_IntList) is exps:
        return logits
    online = _producer(row_sum, 1, _ONLINE)
    is_its_sum = online and before_shift(logits) and _producer(logits.args[1], 0, _ONLINE) is online
    return logits if is_its_sum else None


def before_shift(node: Node) -> Node | None:
    """Returns `x` of `x - x.amax(-1, keepdim=True)`, to which a softmax is blind."""
    if not is_call(node, aten.sub.Tensor) or arguments(node)["alpha"] != 1:
        return None
    source, row_max = node.args
    if not is_tensor(source) or not is_tensor(row_max):
        return None
    if online := _producer(row_max, 0, _ONLINE):
        return source if online.args[0] is source and _is_last(online.args[1], source) else None
    reduced = _reduced(_producer(row_max, 0, aten.max.dim) or row_max, aten.max.dim, aten.amax.default)
    return source if reduced is source else None


def same_values(node: Node) -> Node:
    """Returns the tensor before any copy, any cast between floats, and any expansion that changes nothing."""
    while (
        is_float_cast(node) or is_call(node, aten.clone.default, aten.alias.default, aten.expand.default)
    ) and same_shape(value(first_input(node)).shape, value(node).shape):
        node = first_input(node)
    return node


def _safe_softmax_input(node: Node) -> Node | None:
    """Returns the input of a softmax that gives 0 for a row of -inf, as in SDPA's math form."""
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
    """Returns the call of `op` whose output number `index` this is."""
    return first_input(node) if isinstance(node, Node) and is_output(node, index, op) else None


def _reduced(node: Node | None, *ops: object) -> Node | None:
    """Returns the tensor whose last dimension one of `ops` reduces to size 1."""
    if node is None or not is_call(node, *ops):
        return None
    given = arguments(node)
    dims = given["dim"] if isinstance(given["dim"], (list, tuple)) else [given["dim"]]
    return given["self"] if given["keepdim"] and len(dims) == 1 and _is_last(dims[0], given["self"]) else None


def _is_last(dim: object, tensor: Node) -> bool:
    return dim in (-1, value(tensor).ndim - 1)
