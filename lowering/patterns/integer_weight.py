"""A matmul's `b` that is widened from 8-bit integers or from e4m3: by a cast alone, or as `(q - zeros) * scales`."""

from dataclasses import dataclass, replace
from itertools import permutations

import torch
from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPES,
    Size,
    aten,
    first_input,
    is_call,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.steps import is_float_cast, origin_of
from cutlass_ops.ops.checks import FLOATS

_BYTES = (torch.int8, torch.uint8, torch.float8_e4m3fn)


@dataclass(frozen=True)
class IntegerWeight:
    """`scales` and `zeros` hold the elements of `[N, groups]` in any shape. With one group, `scales` may be one."""

    integers: Node  # the elements of [N, K] in any shape, or else [K, N]
    is_k_by_n: bool = False
    scales: Node | None = None
    zeros: Node | None = None
    groups: Size = 1

    @property
    def encoding(self) -> str:
        return "fp8" if value(self.integers).is_floating_point() else "int"


def match_integer_weight(b: Node) -> IntegerWeight | None:
    node, is_k_by_n = b, True
    while (is_call(node, CAST) and value(node).dtype in FLOATS) or _is_transpose(node):
        node, is_k_by_n = first_input(node), is_k_by_n != _is_transpose(node)
    if value(node).dtype in _BYTES:
        return IntegerWeight(node, is_k_by_n)
    if is_k_by_n:
        return _match_by_column(node)
    n, _ = value(node).shape
    if is_call(node, *RESHAPES):
        node = _before_roundings(first_input(node))
    shape = value(node).shape  # [N, K], or [N, groups, K / groups]
    if not is_call(node, aten.mul.Tensor) or len(shape) not in (2, 3) or not same_shape(shape[:1], [n]):
        return None
    if value(node).dtype not in FLOATS or not all(map(is_tensor, node.args)):
        return None
    for values, scales in permutations(node.all_input_nodes, 2):
        weight = _match_values(_before_roundings(values), shape)
        if weight and _is_by_group(scales, shape) and value(origin_of(scales)).dtype in FLOATS:
            return replace(weight, scales=origin_of(scales), groups=shape[1] if len(shape) == 3 else 1)
    return None


def _match_by_column(node: Node) -> IntegerWeight | None:
    """Matches `q * scales` as `[K, N]`, with a scale for each column or one for all."""
    if not is_call(node, aten.mul.Tensor) or value(node).dtype not in FLOATS or not all(map(is_tensor, node.args)):
        return None
    for values, scales in permutations(node.all_input_nodes, 2):
        fits = known(value(scales).numel() == 1) or same_shape(value(scales).shape, (1, value(node).shape[1]))
        if (
            not fits
            or value(origin_of(scales)).dtype not in FLOATS
            or not same_shape(value(values).shape, value(node).shape)
        ):
            continue
        if (weight := match_integer_weight(values)) and weight.scales is None:
            return replace(weight, scales=origin_of(scales))
    return None


def _match_values(node: Node, shape: torch.Size) -> IntegerWeight | None:
    """Matches `q`, or `q - zeros` in floats. In bytes, the difference would wrap around."""
    zeros = None
    if is_call(node, aten.sub.Tensor) and value(node).dtype in FLOATS and node.kwargs.get("alpha", 1) == 1:
        minuend, subtrahend = node.args
        if not is_tensor(minuend) or not is_tensor(subtrahend) or not _is_by_group(subtrahend, shape):
            return None
        node, zeros = minuend, origin_of(subtrahend)
    integers = origin_of(node)
    if value(integers).dtype not in _BYTES or not same_shape(value(node).shape, shape):
        return None
    if zeros is not None and value(integers).is_floating_point():
        return None
    return IntegerWeight(integers, zeros=zeros)


def _is_by_group(node: Node, shape: torch.Size) -> bool:
    return same_shape(value(node).shape, (*shape[:-1], 1))


def _is_transpose(node: Node) -> bool:
    return is_call(node, aten.permute.default) and [dim % 2 for dim in node.args[1]] == [1, 0]  # type: ignore[union-attr, operator]


def _before_roundings(node: Node) -> Node:
    while is_float_cast(node):
        node = first_input(node)
    return node
