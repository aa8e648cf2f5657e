"""What follows a grouped matmul and fits our op: `gate(activation(product * row * column + bias)) * row_weight`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node, map_arg

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    REGROUPINGS,
    Size,
    arguments,
    aten,
    can_run_as_one,
    constant_of,
    first_input,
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
from cutlass_ops.ops.checks import FLOATS

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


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
    row_weights: tuple[Node, ...] = ()
    has_zeroed_rows: bool = False  # by a mask, so that what follows meets real zeros past the last offset
    folded: tuple[str, ...] = ()

    def build_options(self, graph: Builder, b: Node, m: int | Node) -> dict[str, Any]:
        """The op's arguments, but for the operands, the offsets and the scales."""
        options: dict[str, Any] = {
            "activation": self.activation,
            "gated": self.gated,
            "out_dtype": value(self.last).dtype,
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
    """`scale` times factors that vary along `dim` of the result and perhaps by group, as vectors of these sizes."""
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
        if slots.bias_and_gate and (gate := _match_gate(last)):
            name, end = gate
            return _fold(epilogue, f"{name} gate", last=end, activation=name, gated=True)
    node = only_user(last)
    while is_call(node, *REGROUPINGS) and not same_shape(value(node).shape, value(last).shape):  # type: ignore[arg-type]
        node = only_user(node)  # type: ignore[arg-type]
    if not is_tensor(node) or value(node).dtype not in FLOATS or not same_shape(value(node).shape, value(last).shape):
        return None
    if is_call(node, *REGROUPINGS):  # There and back, as after an in-place op on a view.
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


def _fold(epilogue: GroupedEpilogue, name: str, **changes: Any) -> GroupedEpilogue:
    return replace(epilogue, folded=(*epilogue.folded, name), **changes)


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
    """The operand if it is the same for all rows of a group, or the table `[G, N]` in which each row looks it up."""
    if slots.is_expert_of_row and (lookup := row_lookup(operand)):
        table, index = lookup
        if same_shape(value(table).shape, (slots.experts, value(result).shape[-1])) and slots.is_expert_of_row(index):
            return table
    return operand if _is_constant_along(operand, -2) else None


def _is_constant_along(operand: Node, dim: int) -> bool:
    return value(operand).ndim < -dim or known(value(operand).shape[dim] == 1)


def _match_gate(source: Node) -> tuple[str, Node] | None:
    """The activation and the result of `activation(first half) * second half`, if nothing else reads a step."""
    halves = _halves(source)
    activation = halves and match_activation(halves[0])
    if not halves or not activation:
        return None
    gate, up = _after_casts(activation.last), _after_casts(halves[1])
    product = only_user(gate)
    if product is None or product is not only_user(up) or not is_call(product, aten.mul.Tensor):
        return None
    return activation.name, product


def _halves(source: Node) -> tuple[Node, Node] | None:
    """The two halves of the columns, if they are all that is read."""
    parts = _reads(source)
    halves = {_which_half(part, source): part for part in parts}
    return (halves[0], halves[1]) if len(parts) == 2 and halves.keys() == {0, 1} else None


def _reads(node: Node) -> list[Node]:
    """Through reshapes and splits. After an in-place op on a view, each half has a copy of those for itself."""
    return [read for user in node.users for read in (_reads(user) if is_call(user, *REGROUPINGS, *_SPLITS) else [user])]


def _which_half(part: Node, source: Node) -> Any:
    *rows, n = value(source).shape
    if not is_tensor(part) or not same_shape(value(part).shape[:-1], rows) or not known(2 * value(part).shape[-1] == n):
        return None
    if is_call(part, operator.getitem) and is_call(first_input(part), *_SPLITS):
        split = first_input(part)
        is_in_two = len(split.meta["val"]) == 2 and same_shape(value(first_input(split)).shape, value(source).shape)
        return part.args[1] if is_in_two else None
    if is_call(part, aten.slice.Tensor) and same_shape(value(first_input(part)).shape, value(source).shape):
        start, step = map_arg((arguments(part)["start"] or 0, arguments(part)["step"]), value)
        return None if not known(step == 1) else 0 if known(start == 0) else 1 if known(2 * start == n) else None
    return None


def _after_casts(node: Node) -> Node:
    while (user := only_user(node)) and is_call(user, CAST) and value(user).dtype in FLOATS:
        node = user
    return node
