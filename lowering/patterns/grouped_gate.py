"""A gate on the columns of one product: `activation(clamp(first side)) * (clamp(second side) + offset)`."""

import math
import operator
from typing import Any

from torch.fx import Node, map_arg

from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    SPLITS,
    arguments,
    aten,
    first_input,
    is_call,
    is_tensor,
    known,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.activation import match_activation
from cutlass_ops.lowering.patterns.expert_ids import CLAMPS, clamp_range
from cutlass_ops.ops.checks import FLOATS
from cutlass_ops.ops.grouped.gate import why_invalid


def match_gate(source: Node) -> tuple[str, Gate, Node] | None:
    """Returns the activation, the gate and its result, if nothing else reads a step."""
    sides = _sides(source)
    if sides is None:
        return None
    first, second, interleaved = sides
    first, floor, limit = _after_clamps(first)
    second, low, high = _after_clamps(second)
    activation = match_activation(first, takes_alpha=True)
    if activation is None or (floor, low, high) != (-math.inf, -limit, limit):
        return None
    second, offset = _after_offset(second)
    product = only_user(_after_casts(activation.last))
    if product is None or product is not only_user(_after_casts(second)) or not is_call(product, aten.mul.Tensor):
        return None
    gate = Gate(interleaved, None if limit == math.inf else float(limit), activation.alpha, offset)
    return None if why_invalid(gate, True, activation.name) else (activation.name, gate, product)


def _sides(source: Node) -> tuple[Node, Node, bool] | None:
    """Returns the halves of the columns, or else the even and the odd ones, if they are all that is read."""
    parts = _reads(source)
    found = {_which_side(part, source): part for part in parts}
    for interleaved in (False, True):
        if len(parts) == 2 and found.keys() == {(0, interleaved), (1, interleaved)}:
            return found[0, interleaved], found[1, interleaved], interleaved
    return None


def _reads(node: Node) -> list[Node]:
    """Follows the node through reshapes and splits, of which an in-place op on a view gives each side a copy."""
    return [read for user in node.users for read in (_reads(user) if is_call(user, *RESHAPE_LIKE, *SPLITS) else [user])]


def _which_side(part: Node, source: Node) -> Any:
    """Returns the index of the gate's side that this is, and whether it takes every other column."""
    *rows, n = value(source).shape
    if not is_tensor(part) or not same_shape(value(part).shape[:-1], rows) or not known(2 * value(part).shape[-1] == n):
        return None
    if is_call(part, operator.getitem) and is_call(first_input(part), *SPLITS):
        split = first_input(part)
        is_in_two = len(split.meta["val"]) == 2 and same_shape(value(first_input(split)).shape, value(source).shape)
        return (part.args[1], False) if is_in_two else None
    if is_call(part, aten.slice.Tensor) and same_shape(value(first_input(part)).shape, value(source).shape):
        start, step = map_arg((arguments(part)["start"] or 0, arguments(part)["step"]), value)
        if known(step == 1):
            return (0, False) if known(start == 0) else (1, False) if known(2 * start == n) else None
        if known(step == 2):
            return (0, True) if known(start == 0) else (1, True) if known(start == 1) else None
    return None


def _after_clamps(node: Node) -> tuple[Node, float, float]:
    """Returns the last of the clamps that follow, and the range that they leave. It is empty if they disagree."""
    low, high = -math.inf, math.inf
    while (user := only_user(_after_casts(node))) and is_call(user, *CLAMPS):
        floor, ceiling = clamp_range(user)
        if not floor <= ceiling:
            break
        node, low, high = user, max(low, floor), min(high, ceiling)
    return node, low, high


def _after_offset(node: Node) -> tuple[Node, float | None]:
    user = only_user(_after_casts(node))
    if user and is_call(user, aten.add.Tensor) and not user.kwargs and isinstance(user.args[1], (int, float)):
        return user, float(user.args[1])
    return node, None


def _after_casts(node: Node) -> Node:
    while (user := only_user(node)) and is_call(user, CAST) and value(user).dtype in FLOATS:
        node = user
    return node
