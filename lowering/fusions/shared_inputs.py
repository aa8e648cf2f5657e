"""Gives matmuls one input where each has computed the same, as torchao quantizes once for each projection.

Only the matmul's argument changes. Whatever else reads the later copy, a graph output included, keeps it.
"""

import operator
from collections import deque
from typing import Any

from torch._ops import OpOverload
from torch.fx import Graph, Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import erase_unused
from cutlass_ops.lowering.nodes import (
    FOLDED,
    REPLACES,
    RESHAPES,
    arguments,
    aten,
    can_run_as_one,
    first_input,
    is_call,
    is_pointwise,
    is_tensor,
    is_view,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.matmul import half_operands, is_half_matmul, is_routed_matmul
from cutlass_ops.lowering.rounding import keep_rounding
from cutlass_ops.ops import quantize

# A value that is kept for a distant matmul raises the peak memory.
_REACH = 4
_MAX_NODES = 64
_REDUCTIONS = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.mean.dim)


def share_inputs(graph: Graph) -> None:
    may_share_work = not routing.why_disabled("shared_inputs")
    recent: deque[list[Node]] = deque(maxlen=_REACH)
    shared: list[dict[Node, Node]] = []
    for matmul in graph.nodes:
        if not is_routed_matmul(matmul) and not is_half_matmul(matmul):
            continue
        for mine in _inputs(matmul):
            for earlier in dict.fromkeys(node for inputs in recent for node in inputs):
                duplicates: dict[Node, Node] = {}
                if not _is_same(mine, earlier, duplicates):
                    continue
                saves_work = not all(map(is_view, duplicates))
                if (
                    duplicates
                    and (may_share_work or not saves_work)
                    and can_run_as_one([*duplicates, *duplicates.values(), matmul])
                ):
                    matmul.replace_input_with(mine, earlier)
                    erase_unused([mine])
                    shared.append(duplicates)
                    if saves_work and "shared input" not in (folded := matmul.meta.get(FOLDED, ())):
                        matmul.meta[FOLDED] = (*folded, "shared input")
                    break
        recent.append(_inputs(matmul))
    # Where a part of the later copy is still read, such as its scale, the two copies must round alike.
    for duplicates in shared:
        if not all(later._erased or is_view(later) for later in duplicates):
            for node in (*duplicates, *duplicates.values()):
                if not node._erased and is_tensor(node):
                    keep_rounding(node)


def _inputs(matmul: Node) -> list[Node]:
    if is_half_matmul(matmul):
        return [half_operands(matmul)[0]]
    return list(dict.fromkeys(x for name, x in arguments(matmul).items() if x and name in ("a", "scale_a", "azp")))


def _is_routed_quantization(node: Node) -> bool:
    """Returns whether the node is a result of a `quantize` that a rewrite has added."""
    source = first_input(node) if node.target is operator.getitem else None
    return source is not None and source.target is quantize.OP and REPLACES in source.meta


def _is_same(one: Any, other: Any, duplicates: dict[Node, Node]) -> bool:
    """Returns whether two arguments always hold the same. `duplicates` collects the pairs of distinct nodes that do."""
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(_is_same(x, y, duplicates) for x, y in zip(one, other, strict=True))
    if not isinstance(one, Node) or not isinstance(other, Node):
        return type(one) is type(other) and repr(one) == repr(other)  # `==` takes -0.0 for 0.0.
    if one is other or duplicates.get(one) is other:
        return True
    if len(duplicates) >= _MAX_NODES or one.target != other.target or not is_tensor(one) or not is_tensor(other):
        return False
    if all(map(_is_routed_quantization, (one, other))):
        duplicates[one] = other
        mine, theirs = ([node.args[1], *arguments(first_input(node)).values()] for node in (one, other))
        return _is_same(mine, theirs, duplicates)
    if not isinstance(one.target, OpOverload):
        return False
    if not (is_view(one) or is_pointwise(one) or is_call(one, aten.full.default, *_REDUCTIONS)):
        return False
    duplicates[one] = other
    if is_call(one, *RESHAPES):  # One may say -1 where the other gives the size.
        return same_shape(value(one).shape, value(other).shape) and _is_same(one.args[0], other.args[0], duplicates)
    return _is_same(list(arguments(one).values()), list(arguments(other).values()), duplicates)
