"""The correction for a zero point, in integers or in floats: `product * scales - azp * azp_adj * scales`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    aten,
    can_run_as_one,
    first_input,
    is_call,
    is_contiguous,
    is_tensor,
    is_unchanged_at,
    known,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.epilogue import Epilogue, extend
from cutlass_ops.lowering.patterns.steps import origin_of
from cutlass_ops.ops.checks import FLOATS, INDICES

_FIT_INT32 = (torch.int8, torch.uint8, torch.int16, torch.int32)


@dataclass(frozen=True)
class ZeroPoint:
    azp: Node
    azp_adj: Node

    def build(self, graph: Builder) -> dict[str, Node]:
        return {
            "azp": graph.reshape(graph.cast(self.azp, torch.int32), [-1, 1]),
            "azp_adj": graph.reshape(graph.cast(self.azp_adj, torch.int32), [1, -1]),
        }


def match_zero_point(product: Node, scaled: Epilogue) -> tuple[ZeroPoint, Epilogue] | None:
    """Returns the correction that follows `scaled`, and the epilogue that goes on past it."""
    if scaled.bias or scaled.activation or scaled.residual or scaled.reshapes or config.emulate_precision_casts:
        return None
    last = scaled.last
    while (user := only_user(last)) and is_call(user, CAST) and value(user).dtype in FLOATS:
        last = user
    if user is None or not is_call(user, aten.sub.Tensor) or user.kwargs.get("alpha", 1) != 1:
        return None
    minuend, correction = user.args
    if minuend is not last or correction is last or not is_tensor(correction):
        return None
    result = value(user)
    if result.dtype not in (*FLOATS, *INDICES) or not same_shape(result.shape, value(product).shape):
        return None

    # Once the product's scales are taken out, a row of integers and a column of integers must be all that is left.
    left = Counter(_factors(correction))
    left.subtract(factor for scale in (*scaled.row_scales, *scaled.column_scales) for factor in _factors(scale))
    by_kind = {kind: node for node, kind in left.elements()}
    if min(left.values()) < 0 or left.total() != 2 or by_kind.keys() != {"rows", "columns"}:
        return None
    azp, azp_adj = by_kind["rows"], by_kind["columns"]
    if value(azp).dtype not in _FIT_INT32 or not _fits_int32(azp_adj, product):
        return None
    if any(value(vector).device != result.device for vector in (azp, azp_adj)) or not is_contiguous(result):
        return None
    if not can_run_as_one([product, user]) or not is_unchanged_at(user, [azp, azp_adj]):
        return None
    return ZeroPoint(azp, azp_adj), extend(replace(scaled, last=user, folded=(*scaled.folded, "zero point")))


def _factors(node: Node) -> Iterator[tuple[Node, str]]:
    """Returns the tensors whose product it is, each with what it varies along. One value counts as "rows"."""
    dtype, shape = value(node).dtype, value(node).shape
    if is_call(node, aten.expand.default) or (is_call(node, CAST) and dtype in FLOATS):
        yield from _factors(first_input(node))
    elif is_call(node, aten.mul.Tensor) and dtype in (*FLOATS, *INDICES) and all(map(is_tensor, node.args)):
        for operand in node.args:  # A product of narrower integers wraps around, and so is left whole.
            yield from _factors(operand)  # type: ignore[arg-type]
    elif not shape or known(shape[-1] == 1):
        yield origin_of(node), "rows"
    else:
        yield origin_of(node), "columns" if known(value(node).numel() == shape[-1]) else "both"


def _fits_int32(sums: Node, product: Node) -> bool:
    """Returns whether the sums fit int32. torchao's are int64, but each is of only K bytes."""
    if value(sums).dtype != torch.int64 or not is_call(sums, aten.sum.dim_IntList):
        return value(sums).dtype in _FIT_INT32
    terms, b = value(first_input(sums)), value(product.all_input_nodes[-1])
    return terms.dtype == torch.int8 and known(terms.numel() == b.numel())
