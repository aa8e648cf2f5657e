"""The matmuls of quantized experts become our ops as they are, so that the fusions may take them further."""

from torch.fx import Node

from cutlass_ops.lowering.nodes import arguments, is_call
from cutlass_ops.lowering.outcome import Rewrite
from cutlass_ops.ops import fusable, grouped_mixed_mm, grouped_mm

_OPS = {fusable.GROUPED_MM: grouped_mm.OP, fusable.GROUPED_MIXED_MM: grouped_mixed_mm.OP}


def is_candidate(node: Node) -> bool:
    return is_call(node, *_OPS)


def rewrite(node: Node) -> Rewrite:
    given, op = arguments(node), _OPS[node.target]  # type: ignore[index]
    steps = {"gather": given["gather"], "bias": given["bias"], f"{given['activation']} gate": given["gated"]}
    steps["row weight"] = given["row_weight"]
    return Rewrite(node, lambda graph: graph.call(op, *node.args, **node.kwargs), tuple(filter(steps.get, steps)))
