"""`torch.matmul` of two 4D tensors, which reaches the graph as a `bmm` of their flattened forms."""

from torch.fx import Node

from cutlass_ops.lowering.nodes import RESHAPES, arguments, aten, is_call, is_tensor, same_shape, value
from cutlass_ops.lowering.patterns.steps import Steps


def batched_operands(node: Node) -> tuple[Node, Node] | None:
    """`a` and `b` of a `bmm`, or of `sum(a[..., None] * b[:, None], 2)`.

    The latter is how Inductor spells one with a single row under `coordinate_descent_tuning`.
    """
    if is_call(node, aten.bmm.default):
        given = arguments(node)
        return given["self"], given["mat2"]
    if not is_call(node, aten.sum.dim_IntList) or not is_tensor(node):
        return None
    given, steps = arguments(node), Steps()
    product = steps.take(given["self"], aten.mul.Tensor)
    if not product or list(given["dim"] or ()) != [2] or given["keepdim"] or given["dtype"] is not None:
        return None
    left, right = (steps.take(product[side], aten.unsqueeze.default) for side in ("self", "other"))
    if not left or not right or left["dim"] not in (-1, 3) or right["dim"] != 1:
        return None
    a, b = value(left["self"]), value(right["self"])
    is_matmul = a.ndim == b.ndim == 3 and same_shape(a.shape[::2], b.shape[:2])
    return (left["self"], right["self"]) if is_matmul else None


def unflattened(node: Node) -> Node | None:
    """The `[B, H, rows, columns]` tensor that this `[B * H, rows, columns]` one was made of."""
    source = node.args[0] if is_call(node, *RESHAPES) else None
    if not is_tensor(source) or value(source).ndim != 4:
        return None
    return source if same_shape(value(source).shape[2:], value(node).shape[1:]) else None
