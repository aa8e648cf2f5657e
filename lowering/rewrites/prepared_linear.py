"""A linear of `hf.prepare`: its `quantize` takes in the norm before it, and its `scaled_mm` the epilogue after it."""

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import RESHAPES, arguments, can_run_as_one, first_input, is_call, same_shape, value
from cutlass_ops.lowering.outcome import Rewrite
from cutlass_ops.lowering.patterns.epilogue import match_epilogue
from cutlass_ops.lowering.patterns.norm import Norm, match_norm
from cutlass_ops.lowering.rewrites.scaled_mm import build_scaled_mm
from cutlass_ops.ops import fusable, quantize


def is_candidate(node: Node) -> bool:
    return is_call(node, fusable.QUANTIZE, fusable.SCALED_MM)


def rewrite(node: Node) -> Rewrite:
    given = arguments(node)
    if node.target is fusable.SCALED_MM:
        a, b, scale_a, scale_b = (given[name] for name in ("a", "b", "scale_a", "scale_b"))
        epilogue = match_epilogue(node, given["bias"], takes_scales=False)
        return Rewrite(
            epilogue.last,
            lambda graph: build_scaled_mm(graph, a, b, scale_a, scale_b, epilogue, fast_accum=given["fast_accum"]),
            epilogue.folded,
        )

    x, granularity = given["x"], given["granularity"]
    norm = None if granularity == "tensor" else _norm_before(node)

    def build(graph: Builder) -> Node:
        if norm is None:
            return graph.call(quantize.OP, x, given["dtype"], granularity)
        rows = graph.reshape(norm.x, [-1, graph.size(norm.x, value(norm.x).ndim - 1)])
        return graph.call(quantize.OP, rows, given["dtype"], granularity, norm_weight=norm.weight, eps=norm.eps)

    return Rewrite(node, build, ("norm",) if norm else ())


def _norm_before(node: Node) -> Norm | None:
    rows = result = first_input(node)
    while is_call(result, *RESHAPES):
        result = first_input(result)
    if config.emulate_precision_casts or routing.why_disabled("norm") or not (norm := match_norm(result)):
        return None
    fits = same_shape(value(result).shape[-1:], value(rows).shape[-1:]) and can_run_as_one([*norm.nodes, node])
    return norm if fits and not norm.why_left_to_inductor() else None
