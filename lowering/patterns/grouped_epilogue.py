"""What follows a grouped matmul and fits our op: `gate(activation(product * row * column + bias)) * row_weight`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.gemm.epilogue.gate import PLAIN_GATE, Gate
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPE_LIKE,
    Size,
    aten,
    can_run_as_one,
    constant_of,
    is_call,
    is_contiguous,
    is_tensor,
    known,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.activation import match_activation
from cutlass_ops.lowering.patterns.expert_ids import ExpertSort, row_lookup
from cutlass_ops.lowering.patterns.grouped_gate import match_gate
from cutlass_ops.ops.checks import FLOATS
from cutlass_ops.ops.grouped.gate import gate_arguments


@dataclass(frozen=True)
class Slots:
    """What one call has room for. That depends on its form and on its dtype."""

    row_scale: bool = False
    column_scale: bool = False
    bias_and_gate: bool = False
    row_weight: bool = False
    sort: ExpertSort | None = None
    experts: Size = 0
    is_expert_of_row: Callable[[Node], bool] | None = None  # whether these integers hold each row's group


@dataclass(frozen=True)
class GroupedEpilogue:
    """The nodes from a grouped matmul up to `last`."""

    last: Node
    row_scales: tuple[Node, ...] = ()
    column_scales: tuple[Node, ...] = ()  # these and the bias broadcast to [G, N], but for dimensions of size 1
    bias: Node | None = None
    activation: str | None = None
    gated: bool = False
    gate: Gate = PLAIN_GATE
    row_weights: tuple[Node, ...] = ()
    has_zeroed_rows: bool = False  # by a mask, so that what follows meets real zeros past the last offset
    folded: tuple[str, ...] = ()

    def build_options(self, graph: Builder, b: Node, m: int | Node) -> dict[str, Any]:
        """Returns the op's arguments, but for the operands, the offsets and the scales."""
        options: dict[str, Any] = {
            "activation": self.activation,
            "gated": self.gated,
            "out_dtype": value(self.last).dtype,
            **gate_arguments(self.gate),
        }
        if self.bias is not None:
            options["bias"] = build_product(graph, (self.bias,), -1, [graph.size(b, 0), graph.size(b, 2)])
        if self.row_weights:
            options["row_weight"] = build_product(graph, self.row_weights, -2, [m])
        return options


def match_grouped_epilogue(product: Node, slots: Slots) -> GroupedEpilogue:
    best = reached = GroupedEpilogue(product)
    if config.emulate_precision_casts:  # The user wants every rounding kept.
        return best
    while (
        (longer := _step(reached, slots))
        and is_contiguous(value(longer.last))
        and can_run_as_one([product, longer.last])
    ):
        # A widening cast is free in whatever reads it, so it is taken only on the way to something else.
        if longer.folded != reached.folded or value(longer.last).itemsize < value(best.last).itemsize:
            best = longer
        reached = longer
    return best


def build_product(
    graph: Builder, factors: tuple[Node, ...], dim: int, sizes: list[int | Node], scale: Node | None = None
) -> Node:
    """Returns `scale` times factors that vary along `dim` and perhaps by group, as vectors of these sizes."""
    vectors = [_build_vector(graph, factor, dim) for factor in factors]
    product, *others = vectors if scale is None or constant_of(scale) == 1 else [scale, *vectors]
    for other in others:
        product = graph.call(aten.mul.Tensor, graph.cast(product, torch.float32), graph.cast(other, torch.float32))
    return graph.call(aten.expand.default, product if scale is None else graph.cast(product, torch.float32), sizes)


def _build_vector(graph: Builder, factor: Node, dim: int) -> Node:
    across = -1 if dim == -2 else -2
    is_spread = value(factor).ndim >= -across and known(value(factor).shape[across] == 1)
    return graph.call(aten.squeeze.dim, factor, across) if is_spread else factor


def _step(epilogue: GroupedEpilogue, slots: Slots) -> GroupedEpilogue | None:
    last = epilogue.last
    if epilogue.activation is None and not epilogue.row_weights:
        if activation := match_activation(last):
            return _fold(epilogue, activation.name, last=activation.last, activation=activation.name)
        if slots.bias_and_gate and (match := match_gate(last)):
            name, gate, end = match
            extras = (argument.replace("_", " ") for argument in gate_arguments(gate))
            return _fold(epilogue, f"{name} gate", *extras, last=end, activation=name, gated=True, gate=gate)
    node = only_user(last)
    while is_call(node, *RESHAPE_LIKE) and not same_shape(value(node).shape, value(last).shape):  # type: ignore[arg-type]
        node = only_user(node)  # type: ignore[arg-type]
    if not is_tensor(node) or value(node).dtype not in FLOATS or not same_shape(value(node).shape, value(last).shape):
        return None
    if is_call(node, *RESHAPE_LIKE):  # There and back, as after an in-place op on a view.
        return replace(epilogue, last=node)
    if last not in node.all_input_nodes:
        return None
    if is_call(node, CAST):
        return replace(epilogue, last=node)
    if slots.sort and slots.sort.unmasked(node) is last:
        return _fold(epilogue, "sentinel mask", last=node, has_zeroed_rows=slots.sort.may_have_sentinels)
    # Our op keeps the masked rows zero, where a bias or a NaN factor would change them.
    if epilogue.has_zeroed_rows or not is_call(node, aten.mul.Tensor, aten.add.Tensor):
        return None
    operand = node.args[1] if node.args[0] is last else node.args[0]
    if not is_tensor(operand) or operand is last or node.kwargs.get("alpha", 1) != 1:
        return None
    if value(operand).dtype not in FLOATS or value(operand).device != value(node).device:
        return None
    fold = _fold_factor if node.target is aten.mul.Tensor else _fold_bias
    return fold(replace(epilogue, last=node), operand, slots)


def _fold(epilogue: GroupedEpilogue, *names: str, **changes: Any) -> GroupedEpilogue:
    return replace(epilogue, folded=(*epilogue.folded, *names), **changes)


def _fold_factor(epilogue: GroupedEpilogue, factor: Node, slots: Slots) -> GroupedEpilogue | None:
    is_linear = epilogue.bias is None and epilogue.activation is None
    if _is_constant_along(factor, -1):
        if slots.row_scale and is_linear:
            return _fold(epilogue, "row scale", row_scales=(*epilogue.row_scales, factor))
        if slots.row_weight:
            return _fold(epilogue, "row weight", row_weights=(*epilogue.row_weights, factor))
    if slots.column_scale and is_linear and (columns := _by_column(factor, epilogue.last, slots)):
        return _fold(epilogue, "column scale", column_scales=(*epilogue.column_scales, columns))
    if is_call(factor, aten.mul.Tensor):  # An outer product.
        left, right = factor.args
        parts = (left, right)
        if all(is_tensor(x) and value(x).dtype in FLOATS and value(x).device == value(factor).device for x in parts):
            half = _fold_factor(epilogue, left, slots)  # type: ignore[arg-type]
            return half and _fold_factor(half, right, slots)  # type: ignore[arg-type]
    return None


def _fold_bias(epilogue: GroupedEpilogue, addend: Node, slots: Slots) -> GroupedEpilogue | None:
    if not slots.bias_and_gate or epilogue.bias or epilogue.activation or epilogue.row_weights:
        return None
    bias = _by_column(addend, epilogue.last, slots)
    return None if bias is None else _fold(epilogue, "bias", bias=bias)


def _by_column(operand: Node, result: Node, slots: Slots) -> Node | None:
    """Returns the operand if all rows of a group share it, or the table `[G, N]` in which each row looks it up."""
    if slots.is_expert_of_row and (lookup := row_lookup(operand)):
        table, index = lookup
        if same_shape(value(table).shape, (slots.experts, value(result).shape[-1])) and slots.is_expert_of_row(index):
            return table
    return operand if _is_constant_along(operand, -2) else None


def _is_constant_along(operand: Node, dim: int) -> bool:
    return value(operand).ndim < -dim or known(value(operand).shape[dim] == 1)
