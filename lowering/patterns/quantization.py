"""Dynamic quantization: `scale = amax(abs(x)) / largest` and `q = cast(clamp(x / scale))`, by row, tensor or block."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    RESHAPES,
    arguments,
    aten,
    first_input,
    is_call,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.steps import MatchedNodes, is_float_cast
from cutlass_ops.ops.checks import FP8

_CLAMPS = (aten.clamp_min.default, aten.clamp_max.default, aten.clamp.default)


@dataclass(frozen=True)
class Quantization:
    x: Node
    granularity: str
    in_blocks: bool  # whether the graph's result is `[..., K / 128, 128]` rather than of the shape of `x`
    scale: Node  # the division that gives it, before any cast or reshape
    squeezed: tuple[int, ...]  # the dimensions of size 1 that the graph's reduction did not keep
    nodes: tuple[Node, ...]


def match_quantization(q: Node) -> Quantization | None:
    """Returns the quantization that ends in the cast `q`, if nothing else reads a step of it other than the scale."""
    if not is_call(q, CAST) or value(q).dtype not in (*FP8, torch.int8):
        return None
    steps = MatchedNodes()
    steps.nodes.append(q)
    largest = 127 if value(q).dtype == torch.int8 else torch.finfo(value(q).dtype).max
    quotient = _before_rounding(first_input(q), value(q).dtype, largest, steps)
    x, divisor = _division(quotient, steps) if quotient else (None, None)
    if x is None or not is_tensor(divisor) or value(x).ndim == 0 or not same_shape(value(x).shape, value(q).shape):
        return None

    repeated = _before_repeat(divisor, steps)
    spread = scale = repeated or divisor
    while is_float_cast(scale) or is_call(scale, *RESHAPE_LIKE):
        scale = first_input(scale)
    reduction = _reduction_under(scale, largest, steps)
    if reduction is None:
        return None
    reduced, dims, keepdim = reduction
    scales = forms_of(scale)
    steps.nodes += scales

    shape = value(reduced).shape
    by_row = len(shape) - 1 in dims and all(known(shape[dim] == 1) for dim in dims[:-1])
    by_row = by_row and _broadcasts_as(spread, (*shape[:-1], 1))
    if repeated:
        granularity = "block" if by_row and _is_in_blocks(reduced, x) else None
        steps.nodes.append(reduced)
    elif reduced is not x:
        granularity = None
    elif by_row and is_call(x, *RESHAPES) and _is_in_blocks(x, first_input(x)) and set(x.users) <= set(steps.nodes):
        granularity = "block"
        steps.nodes.append(x)
        x = first_input(x)
    else:
        granularity = "row" if by_row else "tensor" if known(value(scale).numel() == 1) else None
    if granularity is None or not steps.are_private(q, *scales):
        return None
    in_blocks = granularity == "block" and not repeated
    return Quantization(x, granularity, in_blocks, scale, () if keepdim else dims, tuple(steps.nodes))


def forms_of(scale: Node) -> list[Node]:
    """Returns the node, with its casts and reshapes."""
    users = (user for user in scale.users if is_float_cast(user) or is_call(user, *RESHAPE_LIKE))
    return [scale, *(form for user in users for form in forms_of(user))]


def _before_rounding(node: Node, dtype: torch.dtype, largest: float, steps: MatchedNodes) -> Node | None:
    """Returns the quotient before any clamp that cuts off only rounding errors, and before the `round` of int8."""
    is_rounded = dtype != torch.int8
    while True:
        if clamp := steps.take(node, *_CLAMPS):
            low, high = clamp.get("min"), clamp.get("max")
            if low not in (None, -largest, -128 if dtype == torch.int8 else None) or high not in (None, largest):
                return None
            node = clamp["self"]
        elif not is_rounded and (rounding := steps.take(node, aten.round.default)):
            is_rounded, node = True, rounding["self"]
        else:
            return node if is_rounded else None


def _division(node: Node, steps: MatchedNodes) -> tuple[Node | None, object]:
    """Returns the two sides of `x / divisor` or `x * (1 / divisor)`."""
    if division := steps.take(node, aten.div.Tensor):
        return steps.operand(division["self"]), division["other"]
    if not (product := steps.take(node, aten.mul.Tensor)):
        return None, None
    factor = product["other"]
    if (unit := steps.take(factor, aten.mul.Tensor)) and unit["other"] == 1:
        factor = unit["self"]
    inverse = steps.take(factor, aten.reciprocal.default)
    return (steps.operand(product["self"]), inverse["self"]) if inverse else (None, None)


def _before_repeat(divisor: Node, steps: MatchedNodes) -> Node | None:
    """Returns the `[..., K / 128, 1]` scales of `reshape(clone(expand(scales)))`, one for each block of columns."""
    if not is_call(divisor, *RESHAPES) or not is_call(copy := first_input(divisor), aten.clone.default):
        return None
    if not is_call(expanded := first_input(copy), aten.expand.default) or not _has_blocks_of(expanded, divisor):
        return None
    steps.nodes += [divisor, copy, expanded]
    return first_input(expanded)


def _reduction_under(scale: Node, largest: float, steps: MatchedNodes) -> tuple[Node, tuple[int, ...], bool] | None:
    """Returns `x`, `dims` and `keepdim` of `amax(abs(x), dims, keepdim) / largest`."""
    if not is_call(scale, aten.div.Tensor, aten.mul.Tensor):
        return None
    given = arguments(scale)
    expected = largest if scale.target is aten.div.Tensor else 1 / largest
    if not isinstance(given["other"], (int, float)) or not math.isclose(given["other"], expected, rel_tol=1e-7):
        return None
    reduction = steps.take(given["self"], aten.amax.default, aten.max.default)
    magnitude = reduction and steps.take(reduction["self"], aten.abs.default)
    if not reduction or not magnitude or not (x := steps.operand(magnitude["self"])) or value(x).ndim == 0:
        return None
    rank = value(x).ndim
    dims = tuple(sorted(dim % rank for dim in reduction.get("dim") or range(rank)))
    return x, dims, reduction.get("keepdim", False)


def _broadcasts_as(node: Node, shape: tuple[int, ...]) -> bool:
    sizes = value(node).shape
    return same_shape((*[1] * (len(shape) - len(sizes)), *sizes), shape)


def _is_in_blocks(blocks: Node, rows: Node) -> bool:
    return is_call(blocks, *RESHAPES) and first_input(blocks) is rows and _has_blocks_of(blocks, rows)


def _has_blocks_of(blocks: Node, rows: Node) -> bool:
    """Returns whether the shapes are `[..., K / 128, 128]` and `[..., K]`."""
    split, whole = value(blocks).shape, value(rows).shape
    return len(split) >= 2 and known(split[-1] == BLOCK) and same_shape((*split[:-2], split[-2] * BLOCK), whole)
