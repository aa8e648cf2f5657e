"""Follows single elements of a tensor back through the ops that only move them, however a model spells those."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    RESHAPE_LIKE,
    Size,
    arguments,
    aten,
    first_input,
    is_call,
    is_tensor,
    known,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.steps import is_float_cast

SPLITS = aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int

# For each dimension a number, or a label such as "batch" that stands for every number there.
Index = tuple[int | str, ...]


class Element(NamedTuple):
    node: Node
    place: Index
    sign: int = 1

    @staticmethod
    def of(node: Node, place: Index, sign: int = 1) -> "Element":
        """`place` may be in any tensor that the node broadcasts to."""
        shape = value(node).shape
        own = zip(place[len(place) - len(shape) :], shape, strict=True)
        return Element(node, tuple(0 if _is_one(size) else each for each, size in own), sign)


_Step = Callable[[Index], tuple[Node, Index] | None]


class Tracer:
    def __init__(self) -> None:
        self._steps: dict[Node, _Step | None] = {}

    def origin(self, element: Element, passed: set[Node] | None = None, drops_roundings: bool = False) -> Element:
        """Returns the earliest element with this value, or its negative. `passed` collects the nodes after it."""
        node, place, sign = element
        while True:
            if node not in self._steps:
                self._steps[node] = _step_of(node)
            step = self._steps[node]
            if not step or (not drops_roundings and _rounds(node)) or not (earlier := step(place)):
                return Element(node, place, sign)
            if passed is not None:
                passed.add(node)
            sign = -sign if node.target is aten.neg.default else sign
            node, place = earlier


class Line(NamedTuple):
    """Evenly spaced elements of one tensor, the first of which is at `start`."""

    node: Node
    start: Index
    dim: int
    step: int
    length: int

    @staticmethod
    def of(elements: Sequence[Element]) -> "Line | None":
        if len(elements) < 2 or any(each.node is not elements[0].node for each in elements):
            return None
        start, second = elements[0].place, elements[1].place
        for dim, (first, then) in enumerate(zip(start, second, strict=True)):
            if isinstance(first, int) and isinstance(then, int) and first < then:
                line = Line(elements[0].node, start, dim, then - first, len(elements))
                return line if all(each.place == line.at(i) for i, each in enumerate(elements)) else None
        return None

    def at(self, index: int) -> Index:
        return _with(self.start, self.dim, int(self.start[self.dim]) + index * self.step)

    @property
    def is_last_dim(self) -> bool:
        """Whether it is the whole of the tensor's last dimension."""
        return self.dim == len(self.start) - 1 and known(value(self.node).shape[-1] == self.length)

    def build(self, graph: Builder, sizes: Mapping[str, int | Node]) -> Node:
        """Returns a view with a dimension for each of these labels, and then one along the line."""
        view, first = self.node, int(self.start[self.dim])
        if not known(value(view).shape[self.dim] == self.length):
            end = first + (self.length - 1) * self.step + 1
            view = graph.call(aten.slice.Tensor, view, self.dim, first, end, self.step)
        return build_view(graph, view, _with(self.start, self.dim, "line"), {**sizes, "line": self.length})


def build_view(graph: Builder, node: Node, place: Index, sizes: Mapping[str, int | Node]) -> Node:
    """Returns the elements at `place`, with a dimension for each label in `sizes`. It repeats along any other."""
    for dim in reversed(range(len(place))):
        node = graph.call(aten.select.int, node, dim, place[dim]) if isinstance(place[dim], int) else node
    labels = [each for each in place if isinstance(each, str)]
    if (order := [labels.index(label) for label in sizes if label in labels]) != sorted(order):
        node = graph.call(aten.permute.default, node, order)
    for dim, label in enumerate(sizes):
        node = node if label in labels else graph.call(aten.unsqueeze.default, node, dim)
    return graph.call(aten.expand.default, node, list(sizes.values())) if len(labels) < len(sizes) else node


def _step_of(node: Node) -> _Step | None:
    """Returns what finds the input's element for one of the node's, if the node only moves elements."""
    if not is_tensor(node) or node.op != "call_function":
        return None
    if is_call(node, aten.cat.default):
        return _cat(node)
    if node.target is operator.getitem:
        return _piece(node)
    if not node.args or not is_tensor(source := node.args[0]):
        return None
    rank = value(source).ndim
    if is_float_cast(node) or is_call(node, aten.clone.default, aten.alias.default, aten.neg.default):
        return lambda place: (source, place)
    if is_call(node, aten.expand.default):
        return lambda place: Element.of(source, place)[:2]
    if is_call(node, *RESHAPE_LIKE):
        return _reshape(source, value(node).shape)
    if is_call(node, aten.permute.default):
        dims = [dim % rank for dim in arguments(node)["dims"]]
        return lambda place: (source, tuple(place[dims.index(dim)] for dim in range(rank)))
    if not is_call(node, aten.select.int, aten.slice.Tensor) or len(node.all_input_nodes) > 1:
        return None
    given = arguments(node)
    dim = given["dim"] % rank
    if not isinstance(size := value(source).shape[dim], int):
        return None
    if node.target is aten.select.int:
        return _selected(source, dim, given["index"] % size)
    return _shifted(source, dim, slice(given["start"], given["end"]).indices(size)[0], given["step"])


def _selected(source: Node, dim: int, index: int) -> _Step:
    return lambda place: (source, (*place[:dim], index, *place[dim:]))


def _shifted(source: Node, dim: int, start: int, step: int = 1) -> _Step:
    def find(place: Index) -> tuple[Node, Index] | None:
        own = place[dim]
        return (source, _with(place, dim, start + step * own)) if isinstance(own, int) else None

    return find


def _piece(node: Node) -> _Step | None:
    split, number = node.args
    if not isinstance(split, Node) or not is_call(split, *SPLITS):
        return None
    assert isinstance(number, int)
    dim = arguments(split)["dim"] % value(source := first_input(split)).ndim
    if split.target is aten.unbind.int:
        return _selected(source, dim, number)
    start = sum(piece.shape[dim] for piece in split.meta["val"][:number])
    return _shifted(source, dim, start) if isinstance(start, int) else None


def _cat(node: Node) -> _Step | None:
    parts, dim = arguments(node)["tensors"], arguments(node)["dim"] % value(node).ndim
    if not all(value(x).ndim == value(node).ndim and isinstance(value(x).shape[dim], int) for x in parts):
        return None
    if any(value(part).dtype != value(node).dtype for part in parts):
        return None
    starts = list(itertools.accumulate((value(part).shape[dim] for part in parts[:-1]), initial=0))

    def find(place: Index) -> tuple[Node, Index] | None:
        if not isinstance(own := place[dim], int):
            return None
        part, start = next(pair for pair in reversed(list(zip(parts, starts, strict=True))) if pair[1] <= own)
        return part, _with(place, dim, own - start)

    return find


def _reshape(source: Node, shape: Sequence[Size]) -> _Step:
    """Labels survive only in dimensions that stay whole. The others must be static, and lie together."""
    before = value(source).shape
    old, new = ([dim for dim, size in enumerate(each) if not _is_one(size)] for each in (before, shape))
    kept = {}
    for end in (0, -1):
        while old and new and same_shape([before[old[end]]], [shape[new[end]]]):
            kept[old.pop(end)] = new.pop(end)
    is_static = all(isinstance(size, int) for size in (*(before[dim] for dim in old), *(shape[dim] for dim in new)))

    def find(place: Index) -> tuple[Node, Index] | None:
        if not is_static or not all(isinstance(place[dim], int) for dim in new):
            return None
        flat = sum(int(place[dim]) * math.prod(shape[each] for each in new[i + 1 :]) for i, dim in enumerate(new))
        found: dict[int, int | str] = {dim: place[other] for dim, other in kept.items()}
        for dim in reversed(old):
            flat, found[dim] = divmod(int(flat), before[dim])
        return source, tuple(found.get(dim, 0) for dim in range(len(before)))

    return find


def _rounds(node: Node) -> bool:
    return is_float_cast(node) and value(node).itemsize <= value(first_input(node)).itemsize


def _is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def _with(place: Index, dim: int, entry: int | str) -> Index:
    return (*place[:dim], entry, *place[dim + 1 :])
