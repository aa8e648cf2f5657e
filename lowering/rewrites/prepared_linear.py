"""A linear of `hf.prepare`: its `quantize` takes in the norm before it, and its `scaled_mm` the epilogue after it."""

from collections import defaultdict

import torch
from torch._inductor import config
from torch.fx import Graph, Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder, erase_unused
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPES,
    arguments,
    aten,
    can_run_as_one,
    first_input,
    is_call,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Rewrite
from cutlass_ops.lowering.patterns.epilogue import match_epilogue
from cutlass_ops.lowering.patterns.norm import Norm, match_norm
from cutlass_ops.lowering.rewrites.scaled_mm import build_scaled_mm
from cutlass_ops.ops import fusable, quantize
from cutlass_ops.ops.checks import HALF


def is_candidate(node: Node) -> bool:
    return is_call(node, fusable.QUANTIZE, fusable.SCALED_MM)


def rewrite(node: Node) -> Rewrite:
    if node.target is fusable.SCALED_MM and _stored_scale_casts(node):
        _cast_scales_together(node.graph)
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
        return graph.call(quantize.OP, rows, given["dtype"], granularity, **norm.arguments)

    return Rewrite(node, build, ("norm",) if norm else ())


def _norm_before(node: Node) -> Norm | None:
    rows = result = first_input(node)
    while is_call(result, *RESHAPES):
        result = first_input(result)
    if config.emulate_precision_casts or routing.why_disabled("norm") or not (norm := match_norm(result)):
        return None
    fits = same_shape(value(result).shape[-1:], value(rows).shape[-1:]) and can_run_as_one([*norm.nodes, node])
    return norm if fits and not norm.why_left_to_inductor() else None


def _stored_scale_casts(matmul: Node) -> list[Node]:
    """Returns the casts by which the matmul's scales come from 16-bit inputs of the graph."""
    casts = []
    for scale in (arguments(matmul)[name] for name in ("scale_a", "scale_b")):
        while is_call(scale, *RESHAPES, aten.permute.default, aten.expand.default):
            scale = first_input(scale)
        if is_call(scale, CAST) and (stored := first_input(scale)).op == "placeholder":
            is_plain = isinstance(value(stored).numel(), int) and value(stored).is_contiguous()
            if is_plain and value(stored).dtype in HALF:
                casts.append(scale)
    return casts


def _cast_scales_together(graph: Graph) -> None:
    """Joins the scales that a checkpoint stores in 16 bits, and casts them at once. Each would else take a launch."""
    groups: dict[tuple[torch.device, torch.dtype], dict[Node, None]] = defaultdict(dict)
    for matmul in graph.find_nodes(op="call_function", target=fusable.SCALED_MM):
        for cast in _stored_scale_casts(matmul):
            stored = value(first_input(cast))
            groups[stored.device, stored.dtype][cast] = None
    for group in groups.values():
        casts = sorted(group, key=lambda cast: value(cast).numel() % 4 != 0)  # Vectors stay aligned to 16 bytes.
        builder = Builder(min(casts), min(casts))
        joined = builder.call(aten.cat.default, [builder.reshape(first_input(cast), [-1]) for cast in casts])
        joined, start = builder.cast(joined, torch.float32), 0
        for cast in casts:
            end = start + value(cast).numel()
            cast.replace_all_uses_with(builder.reshape(builder.columns(joined, start, end), value(cast).shape))
            start = end
        erase_unused(casts)
