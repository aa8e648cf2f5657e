"""The write of one token for each sequence into a KV cache that is an input of the graph."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    Size,
    arguments,
    aten,
    first_input,
    is_call,
    is_tensor,
    known,
    readers_of,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.elements import Element, Index, Tracer
from cutlass_ops.lowering.patterns.expert_ids import CLAMPS, clamp_range, is_count
from cutlass_ops.lowering.patterns.rotary import HEAD
from cutlass_ops.lowering.patterns.steps import is_float_cast
from cutlass_ops.ops.checks import INDICES

BATCH, _SLOT, _COLUMN = "batch", "slot", "column"
_LABELS = BATCH, HEAD, _SLOT, _COLUMN


@dataclass(frozen=True)
class Position:
    """A sequence's slot is this element plus the offset, modulo the cache's capacity if it wraps."""

    element: Element
    offset: int
    wraps: bool


@dataclass(frozen=True)
class CacheWrite:
    node: Node  # the `index_put`
    order: tuple[int, ...]  # its dimensions as attention takes them
    position: Position
    head: tuple[Element, ...]  # the columns of one head that is written
    saturation: tuple[Node, ...] = ()  # the steps from those columns to e4m3, in order

    @staticmethod
    def before(keys: Node) -> "CacheWrite | None":
        """Returns the write whose whole result attention reads as `[B, H, S, D]`."""
        node, order = keys, (0, 1, 2, 3)
        while is_call(node, aten.permute.default):
            node, order = first_input(node), tuple(arguments(node)["dims"][dim] % 4 for dim in order)
        if not is_call(node, aten.index_put.default) or (given := arguments(node))["accumulate"]:
            return None
        batch, _, slots, size = value(keys).shape
        labels = [_LABELS[order.index(dim)] for dim in range(4)]
        indices = {label: index for label, index in zip(labels, given["indices"], strict=False) if index is not None}
        if _SLOT not in indices or not indices.keys() <= {BATCH, _SLOT} or not isinstance(size, int):
            return None
        if any(value(x).dtype not in INDICES or value(x).device != value(keys).device for x in indices.values()):
            return None

        picked = _picked(indices, batch)
        if picked is None or (BATCH in indices and not _counts_sequences(Element.of(indices[BATCH], picked), batch)):
            return None
        dims = [dim for dim, label in enumerate(labels) if label in indices]
        others: Index = tuple(label for label in labels if label not in indices)
        first = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # Indices that are apart go first.
        written = (*others[:first], *picked, *others[first:])
        if not 0 < value(given["values"]).ndim <= len(written):
            return None
        places = (tuple(column if each == _COLUMN else each for each in written) for column in range(size))
        saturation = _saturation(given["values"])
        head = tuple(
            Element.of(first_input(saturation[0]) if saturation else given["values"], place) for place in places
        )
        return CacheWrite(node, order, _position(Element.of(indices[_SLOT], picked), slots), head, saturation)

    @property
    def is_saturated(self) -> bool:
        return bool(self.saturation)

    @property
    def reader(self) -> Node:
        """What reads the head's columns."""
        return (*self.saturation, self.node)[0]

    @property
    def cache(self) -> Node:
        return first_input(self.node)

    def is_in_place_for(self, attention: Node) -> bool:
        """Returns whether the result is copied back, and nothing but attention reads the cache before or after."""
        copies = [user for user in self.node.users if is_call(user, aten.copy_.default) and not user.users]
        if self.cache.op != "placeholder" or len(copies) != 1 or copies[0].args[:2] != (self.cache, self.node):
            return False
        is_alone = {*readers_of(self.cache), *readers_of(self.node)} == {self.node, attention, *copies}
        return is_alone and readers_of(self.cache).count(self.node) == 1

    def build_cache(self, graph: Builder) -> Node:
        """Returns the cache itself, as `[B, H, S, D]`."""
        is_in_order = self.order == (0, 1, 2, 3)
        return self.cache if is_in_order else graph.call(aten.permute.default, self.cache, list(self.order))


def _saturation(stored: Node) -> tuple[Node, ...]:
    """Returns the steps of `x.float().clamp(-448, 448).to(e4m3)`, if they give this and nothing else reads one."""
    if not is_call(stored, CAST) or value(stored).dtype != torch.float8_e4m3fn:
        return ()
    steps, low, high, largest = [stored], -math.inf, math.inf, torch.finfo(torch.float8_e4m3fn).max
    while is_call(node := first_input(steps[0]), *CLAMPS) or is_float_cast(node):
        if is_call(node, *CLAMPS):
            floor, ceiling = clamp_range(node)
            low, high = max(low, floor), min(high, ceiling)
        elif value(node).itemsize < 4:
            break
        steps.insert(0, node)
    return tuple(steps) if (low, high) == (-largest, largest) and all(len(step.users) == 1 for step in steps) else ()


def _picked(indices: dict[str, Node], batch: Size) -> Index | None:
    """Returns a sequence's place in the indices, if they broadcast to one entry for each, or one slot for all."""
    rank = max(value(index).ndim for index in indices.values())
    sizes = {rank - value(x).ndim + dim: size for x in indices.values() for dim, size in _long_dims(x)}
    if sizes and (BATCH not in indices or not same_shape(list(sizes.values()), [batch])):
        return None
    return tuple(BATCH if dim in sizes else 0 for dim in range(rank))


def _long_dims(index: Node) -> list[tuple[int, Size]]:
    return [(dim, size) for dim, size in enumerate(value(index).shape) if not known(size == 1)]


def _counts_sequences(element: Element, batch: Size) -> bool:
    origin = Tracer().origin(element)
    is_own = origin.place == ((0,) if known(batch == 1) else (BATCH,))
    return is_own and origin.sign == 1 and is_count(origin.node)


def _position(element: Element, slots: Size) -> Position:
    tracer, offset, wraps = Tracer(), 0, False

    def origin(node: Node) -> Element:
        found = tracer.origin(start := Element.of(node, element.place))
        return found if found.sign == 1 else start

    element = origin(element.node)
    if is_call(element.node, aten.remainder.Scalar):
        modulus = element.node.args[1]
        if wraps := same_shape([value(modulus) if isinstance(modulus, Node) else modulus], [slots]):  # type: ignore[list-item]
            element = origin(first_input(element.node))
    while True:
        node, source = element.node, None
        if is_call(node, CAST) and value(node).dtype == torch.int64:
            source, change = first_input(node), 0
        elif is_call(node, aten.add.Tensor, aten.sub.Tensor) and arguments(node)["alpha"] == 1:
            left, right = node.args[:2]
            sign = 1 if node.target is aten.add.Tensor else -1
            for one, other in ((left, right), (right, left))[: 1 + (sign == 1)]:
                is_zero = is_tensor(other) and is_count((zero := origin(other)).node) and zero.place == (0,)
                if is_tensor(one) and (is_zero or type(other) is int):
                    source, change = one, 0 if is_zero else sign * other  # type: ignore[assignment, operator]
        if source is None or value(source).dtype not in INDICES or value(source).device != value(node).device:
            return Position(element, offset, wraps)
        element, offset = origin(source), offset + change
