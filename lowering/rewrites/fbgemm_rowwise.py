"""`f8f8bf16_rowwise`, the FP8 matmul of FBGEMM and of its successor MSLK, becomes `scaled_mm`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    Size,
    arguments,
    as_matrix,
    aten,
    is_contiguous,
    known,
    op_name,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_epilogue
from cutlass_ops.lowering.rewrites.scaled_mm import build_scaled_mm

_NAMES = ("fbgemm.f8f8bf16_rowwise", "mslk.f8f8bf16_rowwise")
_ARGUMENTS = ["XQ", "WQ", "x_scale", "w_scale", "bias", "use_fast_accum"]


def is_candidate(node: Node) -> bool:
    # By name, as the ops exist only once their library is loaded.
    return isinstance(node.target, torch._ops.OpOverload) and op_name(node) in _NAMES


def rewrite(node: Node) -> Rewrite | Skip:
    given = arguments(node)
    if list(given) != _ARGUMENTS:
        return Skip(f"this version of the op takes other arguments than {', '.join(_ARGUMENTS)}")
    x, weight, scale_x, scale_weight = (value(given[name]) for name in _ARGUMENTS[:4])
    if x.dtype != torch.float8_e4m3fn or weight.dtype != x.dtype:
        return Skip(f"the operands are {x.dtype} and {weight.dtype}, not e4m3")
    if x.ndim < 2 or weight.ndim != 2 or not same_shape(value(node).shape, (*x.shape[:-1], weight.shape[0])):
        return Skip("the operands are not [..., K] and [N, K]")
    (m, k), (n, weight_k) = as_matrix(x), as_matrix(weight)
    if k != weight_k or 0 in (m, n, k):
        return Skip("the operands are empty, or differ in K")
    rows, columns = math.prod(x.shape[:-1]), weight.shape[0]
    if not _is_vector(scale_x, rows, torch.float32) or not _is_vector(scale_weight, columns, torch.float32):
        return Skip("the scales are not contiguous float32, one for each row and each column")
    if given["bias"] is not None and not _is_vector(value(given["bias"]), columns, torch.float32, torch.bfloat16):
        return Skip("the bias is not contiguous bf16 or fp32, one value a column")
    if any(value(operand).device != x.device for operand in node.all_input_nodes):
        return Skip("the operands are on different devices")
    kind = dict(fast_accum=given["use_fast_accum"], rowwise=True, dtype=x.dtype)
    if reason := routing.why_stock_is_better("scaled_mm", x.device, m=m, n=n, k=k, **kind):
        return Skip(reason)
    epilogue = match_epilogue(node, given["bias"])
    return Rewrite(epilogue.last, partial(_build, given, epilogue), epilogue.folded)


def _is_vector(tensor: torch.Tensor, length: Size, *dtypes: torch.dtype) -> bool:
    """Returns whether the tensor is the plain vector that the library takes its memory for."""
    return tensor.dtype in dtypes and known(tensor.numel() == length) and is_contiguous(tensor)


def _build(given: dict[str, Any], epilogue: Epilogue, graph: Builder) -> Node:
    x, weight = given["XQ"], given["WQ"]
    *outer, k = (graph.size(x, dim) for dim in range(value(x).ndim))
    n = graph.size(weight, 0)
    product = build_scaled_mm(
        graph,
        x if len(outer) == 1 else graph.reshape(x, [-1, k]),
        graph.call(aten.permute.default, weight, [1, 0]),
        graph.reshape(given["x_scale"], [outer[0] if len(outer) == 1 else -1, 1]),
        graph.reshape(given["w_scale"], [1, n]),
        replace(epilogue, reshapes=()),
        fast_accum=given["use_fast_accum"],
    )
    return epilogue.build_shape(graph, graph.reshape(product, [*outer, n]))
