"""Matches a graph against a formula over named axes, whatever views, copies and float casts lie between its steps.

x, row, column = Tensor("x"), Axis.of("row", 8), Axis.of("column", 64)
match(x * rsqrt(total(x * x, column) + Number("eps")), Indexed.of(node, row, column))
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from cutlass_ops.lowering.nodes import arguments, aten, first_input, is_call, is_tensor, value
from cutlass_ops.lowering.patterns.axes import Axis, Indexed, merged
from cutlass_ops.lowering.patterns.steps import is_float_cast
from cutlass_ops.ops.checks import FLOATS

Found = dict[str, Any]  # by name: an `Indexed` or a number

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


class Formula:
    def matches(self, given: Any, found: Found) -> Iterator[Found]:
        """Yields `found` with more names, for each way in which the tensor or the number fits."""
        raise NotImplementedError

    def __add__(self, other: "Formula | float") -> "Formula":
        return Call(aten.add.Tensor, self, other)

    def __sub__(self, other: "Formula") -> "Formula":
        return Call(aten.sub.Tensor, self, other)

    def __mul__(self, other: "Formula") -> "Formula":
        return Call(aten.mul.Tensor, self, other)

    def __truediv__(self, other: "Formula") -> "Formula":
        return Call(aten.div.Tensor, self, other)

    def __neg__(self) -> "Formula":
        return Call(aten.neg.default, self)

    def __or__(self, other: "Formula") -> "Formula":
        return _Either(self, other)


class Tensor(Formula):
    """The earliest float tensor that holds these very values, and is indexed by the axes in their order, if given."""

    def __init__(self, name: str, *axes: Axis, in_any_order: bool = False) -> None:
        self._name, self._axes, self._in_any_order = name, axes, in_any_order

    def matches(self, given: Any, found: Found) -> Iterator[Found]:
        exact = _holders(given, drops_roundings=False)
        fitting = [each for each in exact if self._in_any_order or each.is_over(*self._axes)]
        if fitting and value(fitting[-1].node).dtype in FLOATS and found.get(self._name, fitting[-1]) == fitting[-1]:
            yield found | {self._name: fitting[-1]}


@dataclass(frozen=True)
class Number(Formula):
    name: str

    def matches(self, given: Any, found: Found) -> Iterator[Found]:
        if type(given) in (int, float) and found.get(self.name, given) == given:
            yield found | {self.name: given}


class Call(Formula):
    """A pointwise op. An operand that is a number must be that number."""

    def __init__(self, op: Any, *operands: Formula | float) -> None:
        self._op, self._operands = op, operands

    def matches(self, given: Any, found: Found) -> Iterator[Found]:
        result = origin(given)
        if result and is_call(result.node, self._op) and not result.node.kwargs:
            operands = [result.operand(each) if is_tensor(each) else each for each in result.node.args]
            for order in (operands, operands[::-1])[: 1 + (self._op in _COMMUTATIVE)]:
                yield from _all_match(self._operands, order, found) if len(order) == len(self._operands) else ()


@dataclass(frozen=True)
class Reduction(Formula):
    op: Any
    terms: Formula
    axis: Axis

    def matches(self, given: Any, found: Found) -> Iterator[Found]:
        result = origin(given)
        if not result or not is_call(result.node, self.op) or any(x.name == self.axis.name for x in result.axes):
            return
        call, dims = arguments(result.node), list(result.dims)
        shape = value(call["self"]).shape
        if len(call["dim"] or ()) == 1 and Axis.of(self.axis.name, shape[dim := call["dim"][0]]) == self.axis:
            dim %= len(shape)
            dims[dim : dim + call["keepdim"]] = [merged([self.axis])]
            yield from self.terms.matches(Indexed(call["self"], tuple(dims)), found)


@dataclass(frozen=True)
class _Either(Formula):
    first: Formula
    second: Formula

    def matches(self, given: Any, found: Found) -> Iterator[Found]:
        yield from self.first.matches(given, found)
        yield from self.second.matches(given, found)


def match(formula: Formula, tensor: Indexed | None, found: Found | None = None) -> Found | None:
    return next(formula.matches(tensor, found or {}), None)


def origin(given: object) -> Indexed | None:
    """Returns the result of the op that computed these values, before any rounding."""
    return [None, *_holders(given, drops_roundings=True)][-1]


def total(terms: Formula, axis: Axis) -> Formula:
    return Reduction(aten.sum.dim_IntList, terms, axis)


def mean(terms: Formula, axis: Axis) -> Formula:
    return Reduction(aten.mean.dim, terms, axis)


def exp(x: Formula) -> Formula:
    return Call(aten.exp.default, x)


def rsqrt(x: Formula) -> Formula:
    return Call(aten.rsqrt.default, x)


def sigmoid(x: Formula) -> Formula:
    return Call(aten.sigmoid.default, x)


def square(x: Formula) -> Formula:
    return x * x | Call(aten.pow.Tensor_Scalar, x, 2)


def silu(x: Formula) -> Formula:
    return x / (exp(-x) + 1) | x * sigmoid(x)


def softplus(x: Formula) -> Formula:
    return Call(aten.where.self, Call(aten.gt.Scalar, x, 20), x, Call(aten.log1p.default, exp(x)))


def _holders(given: object, drops_roundings: bool) -> Iterator[Indexed]:
    """Yields the tensor, and each earlier one that it is a view, a copy or a cast of."""
    while isinstance(given, Indexed):
        *_, last = sources = list(given.sources())
        yield from sources
        is_cast = is_float_cast(last.node)
        is_passed = is_cast and (drops_roundings or value(last.node).itemsize > value(first_input(last.node)).itemsize)
        given = last.operand(first_input(last.node)) if is_passed else None


def _all_match(formulas: Sequence[Formula | float], operands: Sequence[Any], found: Found) -> Iterator[Found]:
    if not formulas:
        yield found
    elif isinstance(formulas[0], Formula):
        for more in formulas[0].matches(operands[0], found):
            yield from _all_match(formulas[1:], operands[1:], more)
    elif not isinstance(operands[0], (Indexed, Node)) and operands[0] == formulas[0]:
        yield from _all_match(formulas[1:], operands[1:], found)
