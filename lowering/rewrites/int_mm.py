"""`_int_mm`, with the scales, zero point, bias, activation and residual after it, becomes `scaled_mm`."""

from dataclasses import replace
from functools import partial

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, hints, is_call, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_epilogue
from cutlass_ops.lowering.patterns.zero_point import ZeroPoint, match_zero_point
from cutlass_ops.lowering.rewrites.scaled_mm import build_scaled_mm
from cutlass_ops.ops.checks import FLOATS
from cutlass_ops.ops.scaled_mm import MAX_INT8_K


def is_candidate(node: Node) -> bool:
    return is_call(node, aten._int_mm.default)


def rewrite(node: Node) -> Rewrite | Skip:
    given = arguments(node)
    a, b = value(given["self"]), value(given["mat2"])
    (m, k), (_, n) = hints(a.shape), hints(b.shape)
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        return Skip(f"the operands are {a.dtype} and {b.dtype}, not int8")
    if a.device != b.device:
        return Skip("the operands are on different devices")
    if k > MAX_INT8_K:
        return Skip(f"K is over {MAX_INT8_K}, so the int32 sums could overflow")
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    scaled = match_epilogue(node, None)
    zero_point, epilogue = match_zero_point(node, scaled) or (None, scaled)
    if value(epilogue.last).dtype not in FLOATS:
        return Skip("the int32 result is used as it is, or by more than one step; our op writes only scaled floats")
    rowwise = any(not _is_one_value(scale) for scale in (*epilogue.row_scales, *epilogue.column_scales))
    if reason := routing.why_stock_is_better(
        "scaled_mm", a.device, m=m, n=n, k=k, fast_accum=False, rowwise=rowwise, dtype=a.dtype, blockwise=False
    ):
        return Skip(reason)
    build = partial(_build, given["self"], given["mat2"], zero_point, _with_both_scales(epilogue))
    return Rewrite(epilogue.last, build, epilogue.folded)


def _is_one_value(scale: Node) -> bool:
    return known(value(scale).numel() == 1)


def _with_both_scales(epilogue: Epilogue) -> Epilogue:
    """Uses a weight's single scale as `scale_b`, which saves multiplying it into the rows' scales."""
    scales = epilogue.row_scales
    single = next((index for index in reversed(range(len(scales))) if _is_one_value(scales[index])), None)
    if epilogue.column_scales or single is None:
        return epilogue
    return replace(epilogue, row_scales=scales[:single] + scales[single + 1 :], column_scales=(scales[single],))


def _build(a: Node, b: Node, zero_point: ZeroPoint | None, epilogue: Epilogue, graph: Builder) -> Node:
    one = graph.call(aten.full.default, [1, 1], 1.0, dtype=torch.float32, device=value(a).device)
    return build_scaled_mm(graph, a, b, one, one, epilogue, **zero_point.build(graph) if zero_point else {})
