"""A one-row `mm` that Inductor has spelled as a product and a sum becomes `mm` too.

It does so under `coordinate_descent_tuning`, which torchao's `quantize_` and mode="max-autotune" turn on.
"""

from torch.fx import Node

from cutlass_ops.lowering.nodes import arguments, aten, is_call, is_tensor, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import match_unscaled_epilogue
from cutlass_ops.lowering.patterns.steps import Steps
from cutlass_ops.lowering.rewrites.mm import route_matmul
from cutlass_ops.ops.checks import FLOATS, HALF

IS_GENERAL = True


def is_candidate(node: Node) -> bool:
    return is_call(node, aten.sum.dim_IntList) and _operands(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    operands = _operands(node)
    assert operands is not None
    epilogue = match_unscaled_epilogue(node, None, value(operands[0]).dtype)
    return route_matmul(*operands, epilogue or Skip("the product is read in float32"))


def _operands(node: Node) -> tuple[Node, Node] | None:
    """`a` and `b` of `sum(a[:, :, None] * b[None], 1)`."""
    given, steps = arguments(node), Steps()
    if not is_tensor(node) or value(node).dtype not in FLOATS or list(given["dim"] or ()) != [1] or given["keepdim"]:
        return None
    if not (product := steps.take(given["self"], aten.mul.Tensor)) or not steps.are_private(given["self"]):
        return None
    left, right = (steps.take(product[side], aten.unsqueeze.default) for side in ("self", "other"))
    if not left or not right or (left["dim"], right["dim"]) != (2, 0) or len(given["self"].users) > 1:
        return None
    a, b = steps.operand(left["self"]), steps.operand(right["self"])
    if a is None or b is None or any(value(x).ndim != 2 or value(x).dtype not in HALF for x in (a, b)):
        return None
    is_matvec = known(value(a).shape[0] == 1) and known(value(a).shape[1] == value(b).shape[0])
    return (a, b) if is_matvec else None
