"""`torch.matmul` of two 4D tensors, which reaches the graph as a `bmm` of their flattened forms."""

import torch
from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPES,
    arguments,
    aten,
    first_input,
    is_call,
    is_mutated_between,
    is_tensor,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.steps import MatchedNodes
from cutlass_ops.ops.checks import HALF


def batched_operands(node: Node) -> tuple[Node, Node] | None:
    """Returns `a` and `b` of a `bmm`, or of `sum(a[..., None] * b[:, None], 2)`.

    The latter is how Inductor spells one with a single row under `coordinate_descent_tuning`.
    """
    if is_call(node, aten.bmm.default):
        given = arguments(node)
        return given["self"], given["mat2"]
    if not is_call(node, aten.sum.dim_IntList) or not is_tensor(node):
        return None
    given, steps = arguments(node), MatchedNodes()
    product = steps.take(given["self"], aten.mul.Tensor)
    if not product or list(given["dim"] or ()) != [2] or given["keepdim"] or given["dtype"] is not None:
        return None
    left, right = (steps.take(product[side], aten.unsqueeze.default) for side in ("self", "other"))
    if not left or not right or left["dim"] not in (-1, 3) or right["dim"] != 1:
        return None
    a, b = value(left["self"]), value(right["self"])
    is_matmul = a.ndim == b.ndim == 3 and same_shape(a.shape[::2], b.shape[:2])
    return (left["self"], right["self"]) if is_matmul else None


def bmm_operands(node: Node) -> tuple[Node, Node] | None:
    """Returns `a` and `b` of a `bmm`, or of that other spelling with its casts: to fp32, and back in this node."""
    if not is_call(node, CAST):
        return batched_operands(node) if is_call(node, aten.bmm.default) else None
    total = first_input(node)
    widened = None if is_call(total, aten.bmm.default) else batched_operands(total)
    if widened is None or not all(is_call(each, CAST) and value(each).dtype == torch.float32 for each in widened):
        return None
    product = first_input(total)
    a, b = map(first_input, widened)
    is_private = all(len(each.users) == 1 for each in (total, product, *product.all_input_nodes, *widened))
    is_half = value(a).dtype == value(b).dtype == value(node).dtype in HALF
    is_unchanged = not any(is_mutated_between(each, node) for each in widened)
    return (a, b) if is_private and is_half and is_unchanged else None


def unflattened(node: Node) -> Node | None:
    """Returns the `[B, H, rows, columns]` tensor that this `[B * H, rows, columns]` one was made of."""
    source = node.args[0] if is_call(node, *RESHAPES) else None
    if not is_tensor(source) or value(source).ndim != 4:
        return None
    return source if same_shape(value(source).shape[2:], value(node).shape[1:]) else None
