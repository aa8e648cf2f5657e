"""bf16 and fp16 `mm` and `addmm`, with the bias, activation and residual after them, become `mm`."""

from functools import partial

from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import hints, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue
from cutlass_ops.lowering.patterns.integer_weight import match_integer_weight
from cutlass_ops.lowering.patterns.matmul import half_epilogue, half_operands, is_half_matmul
from cutlass_ops.ops import mm

IS_GENERAL = True


def is_candidate(node: Node) -> bool:
    return is_half_matmul(node)


def rewrite(node: Node) -> Rewrite | Skip:
    epilogue = half_epilogue(node) or Skip("addmm scales by alpha or beta, which would take a kernel of its own")
    return route_matmul(node, *half_operands(node), epilogue)


def route_matmul(node: Node, a: Node, b: Node, epilogue: Epilogue | Skip) -> Rewrite | Skip:
    dtype, device = value(a).dtype, value(a).device
    if value(b).dtype != dtype or value(b).device != device:
        return Skip("the operands differ in dtype or device")
    if match_integer_weight(b):
        return Skip("the weight is widened from integers, which Inductor may do inside its own kernel")
    (m, k), (_, n) = hints(value(a).shape), hints(value(b).shape)
    folded = Epilogue(node) if isinstance(epilogue, Skip) else epilogue
    steps = {"has_activation": folded.activation is not None, "has_residual": folded.residual is not None}
    if reason := routing.why_stock_is_better("mm", device, m=m, n=n, k=k, dtype=dtype, **steps):
        return Skip(reason)
    if reason := routing.why_copy_is_needed(value(a), value(b)) or routing.why_operand_would_be_stored(node, b):
        return Skip(reason)
    if isinstance(epilogue, Skip):
        return epilogue
    return Rewrite(epilogue.last, partial(_build, a, b, epilogue), epilogue.folded)


def _build(a: Node, b: Node, epilogue: Epilogue, graph: Builder) -> Node:
    m, n = graph.size(a, 0), graph.size(b, 1)
    product = graph.call(
        mm.OP,
        a,
        b,
        bias=epilogue.build_bias(graph, n),
        activation=epilogue.activation,
        residual=epilogue.build_residual(graph, m, n),
    )
    return epilogue.build_shape(graph, product)
