"""torchao's `PerBlock` FP8 inference calls a Triton matmul of its own, not `_scaled_mm`. That becomes `scaled_mm`."""

from functools import partial

import torch
from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, hint, hints, op_name, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_epilogue
from cutlass_ops.lowering.rewrites.scaled_mm import build_scaled_mm
from cutlass_ops.ops.checks import FP8
from cutlass_ops.ops.scales import block_count


def is_candidate(node: Node) -> bool:
    # By name, as the op exists only once torchao has used it.
    return isinstance(node.target, torch._ops.OpOverload) and op_name(node) == "ao.blockwise_fp8_gemm"


def rewrite(node: Node) -> Rewrite | Skip:
    given = arguments(node)
    operands = [given[name] for name in ("a", "b", "a_s", "b_s")]
    a, weight, scale_a, scale_weight = map(value, operands)
    if a.dtype not in FP8 or weight.dtype not in FP8:
        return Skip(f"the operands are {a.dtype} and {weight.dtype}, not e4m3 or e5m2")
    if a.ndim != 2 or weight.ndim != 2 or hint(a.shape[1]) != hint(weight.shape[1]):
        return Skip("the operands are not [M, K] and [N, K]")
    (m, k), (n, _) = hints(a.shape), hints(weight.shape)
    if not (
        given["block_size"] == BLOCK
        and scale_a.dtype == scale_weight.dtype == torch.float32
        and hint(scale_a.numel()) == m * block_count(k)
        and hints(scale_weight.shape) == (block_count(n), block_count(k))
    ):
        return Skip("the scales are not float32 in blocks of 1x128 and 128x128")
    if any(value(operand).device != a.device for operand in operands):
        return Skip("the operands are on different devices")
    kind = dict(fast_accum=False, rowwise=False, dtype=a.dtype, blockwise=True, stock_is_triton=True)
    if reason := routing.why_stock_is_better("scaled_mm", a.device, m=m, n=n, k=k, **kind):
        return Skip(reason)
    epilogue = match_epilogue(node, None, takes_scales=False)
    return Rewrite(epilogue.last, partial(_build, operands, epilogue), epilogue.folded)


def _build(operands: list[Node], epilogue: Epilogue, graph: Builder) -> Node:
    a, weight, scale_a, scale_weight = operands
    b, scale_b = (graph.call(aten.permute.default, x, [1, 0]) for x in (weight, scale_weight))
    return build_scaled_mm(graph, a, b, graph.reshape(scale_a, [-1, graph.size(scale_b, 0)]), scale_b, epilogue)
