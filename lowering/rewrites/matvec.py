"""A one-row `mm` that Inductor has spelled as a product and a sum becomes `mm` too.

It does so under `coordinate_descent_tuning`, which torchao's `quantize_` and mode="max-autotune" turn on.
"""

from torch.fx import Node

from cutlass_ops.lowering.nodes import value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import match_unscaled_epilogue
from cutlass_ops.lowering.patterns.matvec import matvec_operands
from cutlass_ops.lowering.rewrites.mm import route_matmul
from cutlass_ops.ops.checks import HALF

IS_GENERAL = True


def is_candidate(node: Node) -> bool:
    return _operands(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    operands = _operands(node)
    assert operands is not None
    epilogue = match_unscaled_epilogue(node, None, value(operands[0]).dtype)
    return route_matmul(node, *operands, epilogue or Skip("the product is read in float32"))


def _operands(node: Node) -> tuple[Node, Node] | None:
    operands = matvec_operands(node)
    return operands if operands and value(operands[1]).dtype in HALF else None
