"""A matmul by a weight of 8-bit integers or of e4m3, with its scales, bias and activation, becomes `mixed_mm`.

The op's 8-bit format is plain `[N, K]` bytes, so it reads the weight where it is.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    arguments,
    as_matrix,
    aten,
    hint,
    is_call,
    is_contiguous,
    is_unchanged_at,
    is_woq_int8_matmul,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_limited_epilogue
from cutlass_ops.lowering.patterns.integer_weight import IntegerWeight, match_integer_weight
from cutlass_ops.lowering.patterns.matmul import half_operands, is_half_matmul
from cutlass_ops.lowering.patterns.matvec import matvec_operands
from cutlass_ops.lowering.patterns.packed import PackedNodes, build_product, takes_residual
from cutlass_ops.lowering.patterns.steps import origin_of
from cutlass_ops.ops.checks import FLOATS, HALF, either
from cutlass_ops.ops.packed_layout import GROUP_SIZES


@dataclass(frozen=True)
class _Call:
    """Every spelling in one form. `node` holds `a @ weight + addend`, and `a` is `[..., K]`."""

    node: Node
    a: Node
    weight: IntegerWeight
    addend: Node | None = None

    @staticmethod
    def of(node: Node) -> "_Call | None":
        if is_woq_int8_matmul(node):
            given = arguments(node)
            return _Call(node, given["x"], IntegerWeight(given["weight"], scales=given["scales"]))
        if is_call(node, aten._weight_int8pack_mm.default):
            given = arguments(node)
            return _Call(node, given["self"], IntegerWeight(given["mat2"], scales=given["scales"]))
        operands = half_operands(node) if is_half_matmul(node) else matvec_operands(node)
        if operands is None or not (weight := match_integer_weight(operands[1])):
            return None
        return _Call(node, operands[0], weight, arguments(node)["self"] if is_call(node, aten.addmm.default) else None)

    def fits(self, epilogue: Epilogue) -> bool:
        if self.weight.scales is not None and epilogue.has_scales:
            return False
        if not all(known(value(scale).numel() == 1) for scale in epilogue.row_scales):
            return False
        return epilogue.residual is None or self.is_a_bias(epilogue) or takes_residual(self.a, self.node, 8)

    def is_a_bias(self, epilogue: Epilogue) -> bool:
        """Returns whether the residual is that of a single row, which can go as a bias on any card."""
        if epilogue.residual is None or epilogue.bias or epilogue.activation:
            return False
        width = value(self.node).shape[-1]
        return known(value(self.node).numel() == width) and known(value(epilogue.residual).numel() == width)


def is_candidate(node: Node) -> bool:
    return _Call.of(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    call = _Call.of(node)
    assert call is not None
    weight, a, given = call.weight, value(call.a), arguments(node)
    (m, k), n = as_matrix(a), hint(value(node).shape[-1])
    if a.dtype not in HALF:
        return Skip(f"the activations are {a.dtype}, not bf16 or fp16")
    if n == 0 or k == 0:
        return Skip("the weight is empty")
    if not _has_plain_shapes(call):
        return Skip("the scales are not floats with one value a tensor, a column or a group")
    if not known(weight.groups == 1) and not any(known(weight.groups * size == a.shape[-1]) for size in GROUP_SIZES):
        return Skip(f"the weight's groups are not known to be of {either(GROUP_SIZES)}")
    if not _is_k_major(weight):
        return Skip("the integers are not contiguous along K, so the weight would be copied")
    operands = [x for x in (weight.integers, weight.scales, weight.zeros) if x is not None]
    if any(value(operand).device != a.device for operand in operands):
        return Skip("the operands are on different devices")
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
        return Skip("addmm scales by alpha or beta, which would take a kernel of its own")
    if not is_unchanged_at(node, operands):
        return Skip("a tensor is written between the weight's cast and the matmul")
    epilogue = match_limited_epilogue(node, call.addend, a.dtype, call.fits)
    if epilogue is None:
        return Skip("the product is read in float32, or addmm adds more than a bias")
    if reason := routing.why_stock_is_better("mixed_mm", a.device, m=m, n=n, k=k, bits=8, encoding=weight.encoding):
        return Skip(reason)
    if value(weight.integers).ndim == 2 and (reason := routing.why_copy_is_needed(value(weight.integers))):
        return Skip(reason)
    if reason := routing.why_operand_would_be_stored(node, weight.integers):
        return Skip(reason)
    scales = ("column scale" if known(weight.groups == 1) else "group scales",) * (weight.scales is not None)
    folded = (*scales, *("zeros",) * (weight.zeros is not None), *epilogue.folded)
    return Rewrite(epilogue.last, partial(_build, call, epilogue), folded)


def _has_plain_shapes(call: _Call) -> bool:
    """Returns whether the scales go by tensor, column or group. Inductor's own pattern checks only dtypes."""
    a, result = value(call.a), value(call.node)
    if not known(result.numel() * a.shape[-1] == a.numel() * result.shape[-1]) or not is_contiguous(result):
        return False
    if call.weight.scales is None:
        return True
    scales = value(call.weight.scales)
    if not is_woq_int8_matmul(call.node):
        return scales.dtype in FLOATS
    by_column = known(scales.numel() == 1) or known(scales.numel() == scales.shape[-1])
    return by_column and same_shape(value(call.weight.integers).shape, (result.shape[-1], a.shape[-1]))


def _is_k_major(weight: IntegerWeight) -> bool:
    integers = value(weight.integers)
    return known(integers.stride(0) == 1) if weight.is_k_by_n else is_contiguous(integers) or _has_rows(integers)


def _has_rows(integers: torch.Tensor) -> bool:
    return integers.ndim == 2 and known(integers.stride(1) == 1)


def _build(call: _Call, epilogue: Epilogue, graph: Builder) -> Node:
    weight, a, integers = call.weight, call.a, call.weight.integers
    *outer, k = value(a).shape
    rows = a if len(outer) == 1 else graph.reshape(a, [-1, graph.size(a, len(outer))])
    if weight.is_k_by_n:
        integers = graph.call(aten.permute.default, integers, [1, 0])
    elif not same_shape(value(integers).shape, (value(call.node).shape[-1], k)):
        integers = graph.reshape(integers, [-1, graph.size(a, len(outer))])
    n = graph.size(integers, 0)
    zeros = weight.zeros
    if zeros is not None:  # The op's integer zeros must be in the weight's own range.
        is_in_range = value(zeros).dtype == value(integers).dtype
        zeros = _build_table(graph, graph.cast(zeros, torch.int16 if is_in_range else torch.float32), n)
    scales, dtype = _build_table(graph, _build_scales(call, epilogue, graph), n), value(integers).dtype
    packed = PackedNodes(integers, scales, zeros, None, 8, dtype == torch.int8, weight.encoding)
    terms = replace(epilogue, bias=epilogue.residual, residual=None) if call.is_a_bias(epilogue) else epilogue
    product = build_product(graph, rows, packed, terms)
    if not same_shape(value(call.node).shape[:-1], outer):  # Inductor's function has also taken over a reshape.
        product = graph.call(aten.reshape.default, product, call.node.args[-1])
    elif len(outer) != 1:
        product = graph.reshape(product, [*(graph.size(a, dim) for dim in range(len(outer))), n])
    return epilogue.build_shape(graph, product)


def _build_scales(call: _Call, epilogue: Epilogue, graph: Builder) -> Node:
    """Returns the product of the scales. The op reads any float dtype, so their casts need no kernel."""
    given = [call.weight.scales] if call.weight.scales else [*epilogue.row_scales, *epilogue.column_scales]
    if not given:
        return graph.call(aten.full.default, [1], 1.0, dtype=torch.float32, device=value(call.a).device)
    product, *others = (origin_of(x) if value(origin_of(x)).dtype in FLOATS else x for x in given)
    for other in others:
        factors = (graph.reshape(graph.cast(x, torch.float32), [-1]) for x in (product, other))
        product = graph.call(aten.mul.Tensor, *factors)
    return product


def _build_table(graph: Builder, values: Node, n: int | Node) -> Node:
    """Returns `[groups, N]`, from one value or from the elements of `[N, groups]`."""
    if known(value(values).numel() == 1):
        return graph.call(aten.expand.default, graph.reshape(values, [1, 1]), [1, n])
    return graph.call(aten.permute.default, graph.reshape(values, [n, -1]), [1, 0])
