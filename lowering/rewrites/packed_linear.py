"""A linear with a `PackedWeight`, or PyTorch's own int4 matmul, becomes `mixed_mm` with the epilogue after it."""

from functools import partial

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.packed import TILE_K
from cutlass_ops.kernels.gemm.formats.tinygemm import TINYGEMM
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, as_matrix, aten, hint, is_call, is_contiguous, same_shape, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, extend
from cutlass_ops.lowering.patterns.packed import PackedNodes, build_product, takes_residual
from cutlass_ops.ops import fusable
from cutlass_ops.ops.checks import either

_LANES, _LANE_WORDS = 32, 4


def is_candidate(node: Node) -> bool:
    return is_call(node, fusable.MIXED_MM, aten._weight_int4pack_mm.default)


def rewrite(node: Node) -> Rewrite | Skip:
    given = arguments(node)
    if node.target is fusable.MIXED_MM:
        weight, bias, activation = PackedNodes.of(given), given["bias"], given["activation"]
        start = Epilogue(node, bias=bias, activation=activation, folded=("bias",) * bool(bias))
        epilogue = _longest(start, given["a"], weight.bits)
        return Rewrite(epilogue.last, partial(_build, given["a"], weight, epilogue), epilogue.folded)

    a, data, scales = (value(given[name]) for name in ("self", "mat2", "qScaleAndZeros"))
    (m, k), n = as_matrix(a), hint(value(node).shape[1])
    if a.dtype != torch.bfloat16 or scales.dtype != torch.bfloat16:
        return Skip("the activations or the scales are not in bf16")
    if given["qGroupSize"] not in TINYGEMM.groups:
        return Skip(f"the weight's groups are not of {either(TINYGEMM.groups)}")
    if not same_shape(data.shape, (n // TINYGEMM.block_n, k // TILE_K, _LANES, _LANE_WORDS)) or k % TILE_K or not n * k:
        return Skip("the weight's shape is dynamic, or it was packed with other than 8 inner tiles")
    if not (
        is_contiguous(data) and is_contiguous(scales) and same_shape(scales.shape, (k // given["qGroupSize"], n, 2))
    ):
        return Skip("the weight or its scales are not contiguous")
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    # With many rows our kernel gains most on this one, so routing is asked about a few.
    if reason := routing.why_stock_is_better(
        "mixed_mm", a.device, m=min(m, 1), n=n, k=k, bits=4, encoding=TINYGEMM.name
    ):
        return Skip(reason)
    epilogue = _longest(Epilogue(node), given["self"], 4)
    return Rewrite(epilogue.last, partial(_build_tinygemm, given, epilogue), ("group scales", *epilogue.folded))


def _longest(start: Epilogue, a: Node, bits: int) -> Epilogue:
    may_add = takes_residual(a, start.last, bits)
    return extend(start, lambda longer: not longer.has_scales and (may_add or not longer.residual), value(a).dtype)


def _build_tinygemm(given: dict[str, Node], epilogue: Epilogue, graph: Builder) -> Node:
    data, scales = given["mat2"], given["qScaleAndZeros"]
    data = graph.reshape(data, [*value(data).shape[:2], _LANES * _LANE_WORDS])
    scales = graph.reshape(graph.call(aten.view.dtype, scales, torch.int32), value(scales).shape[:2])
    return _build(given["self"], PackedNodes(data, scales, None, None, 4, False, TINYGEMM.name), epilogue, graph)


def _build(a: Node, weight: PackedNodes, epilogue: Epilogue, graph: Builder) -> Node:
    return epilogue.build_shape(graph, build_product(graph, a, weight, epilogue))
