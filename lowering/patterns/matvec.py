"""A one-row matmul that Inductor has spelled as a product and a sum."""

from torch.fx import Node

from cutlass_ops.lowering.nodes import arguments, aten, is_call, is_tensor, known, value
from cutlass_ops.lowering.patterns.steps import MatchedNodes
from cutlass_ops.ops.checks import FLOATS, HALF


def matvec_operands(node: Node) -> tuple[Node, Node] | None:
    """Returns `a` and `b` of `sum(a[:, :, None] * b[None], 1)`, where `a` is bf16 or fp16. `b` may be any float."""
    if not is_call(node, aten.sum.dim_IntList) or not is_tensor(node) or value(node).dtype not in FLOATS:
        return None
    given, steps = arguments(node), MatchedNodes()
    if list(given["dim"] or ()) != [1] or given["keepdim"]:
        return None
    if not (product := steps.take(given["self"], aten.mul.Tensor)) or not steps.are_private(given["self"]):
        return None
    left, right = (steps.take(product[side], aten.unsqueeze.default) for side in ("self", "other"))
    if not left or not right or (left["dim"], right["dim"]) != (2, 0) or len(given["self"].users) > 1:
        return None
    a, b = steps.operand(left["self"]), steps.operand(right["self"])
    if a is None or b is None or value(a).ndim != 2 or value(b).ndim != 2 or value(a).dtype not in HALF:
        return None
    is_matvec = known(value(a).shape[0] == 1) and known(value(a).shape[1] == value(b).shape[0])
    return (a, b) if is_matvec else None
