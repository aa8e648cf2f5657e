"""Follows a whole tensor back through the ops that only move its elements, by naming what indexes each dimension.

Unlike `elements`, it sees through reshapes that merge or split named dimensions, even those of a dynamic size.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from cutlass_ops.lowering.nodes import RESHAPE_LIKE, Size, arguments, aten, first_input, is_call, is_tensor, value

_KEEP_PLACES = (aten.clone.default, aten.alias.default, aten.expand.default)


class Axis(NamedTuple):
    """The index `name // step % size`. A number in place of a name is that one index, out of `size`."""

    name: str | int
    size: Any  # in SymPy, whose comparisons add no guard
    step: Any = 1

    @staticmethod
    def of(name: str | int, size: Size, step: int = 1) -> "Axis":
        return Axis(name, _expression(size), step)


Axes = tuple[Axis, ...]  # from the outermost; a dimension of size 1 has none


class Indexed(NamedTuple):
    node: Node
    dims: tuple[Axes, ...]

    @staticmethod
    def of(node: Node, *axes: Axis) -> "Indexed | None":
        """Returns the tensor as a reshape of one with these axes, if its sizes allow that."""
        pending, dims = list(merged(axes)), list[Axes]()
        for size in map(_expression, reversed(value(node).shape)):
            dim: Axes = ()
            while size != 1:
                if not pending or size == 0:
                    return None
                axis = pending.pop()
                if not (size / axis.size).is_integer:
                    if not (axis.size / size).is_integer or isinstance(axis.name, int):
                        return None
                    pending.append(Axis(axis.name, axis.size / size, axis.step * size))
                    axis = axis._replace(size=size)
                dim, size = (axis, *dim), size / axis.size
            dims.insert(0, dim)
        return None if pending else Indexed(node, tuple(dims))

    @property
    def axes(self) -> Axes:
        return merged(axis for dim in self.dims for axis in dim)

    def is_over(self, *axes: Axis) -> bool:
        """Returns whether it is a reshape of a tensor with these axes."""
        return self.axes == merged(axes)

    def index_in(self, dim: int) -> int | None:
        """Returns the one index at which a dimension is read, if there is one."""
        axes = self.dims[dim]
        return 0 if not axes else axes[0].name if len(axes) == 1 and isinstance(axes[0].name, int) else None

    def operand(self, node: Node) -> "Indexed":
        """Returns a tensor that is broadcast to this one."""
        shape = value(node).shape
        own = zip(self.dims[len(self.dims) - len(shape) :], shape, strict=True)
        return Indexed(node, tuple(() if _expression(size) == 1 else dim for dim, size in own))

    def sources(self) -> Iterator["Indexed"]:
        """Yields itself, and then each earlier tensor that holds the same elements."""
        found: Indexed | None = self
        while found:
            yield found
            found = found._before()

    def _before(self) -> "Indexed | None":
        node, dims = self
        if is_call(node, *_KEEP_PLACES):
            return self.operand(first_input(node))
        if is_call(node, *RESHAPE_LIKE):
            return Indexed.of(first_input(node), *self.axes)
        if is_call(node, aten.permute.default):
            order = [dim % len(dims) for dim in arguments(node)["dims"]]
            return Indexed(first_input(node), tuple(dims[order.index(dim)] for dim in range(len(dims))))
        if is_call(node, aten.copy.default) and value(source := arguments(node)["src"]).dtype == value(node).dtype:
            return self.operand(source)
        if is_call(node, aten.select_scatter.default) and not dims[(given := arguments(node))["dim"]]:
            is_like = value(given["src"]).dtype == value(node).dtype  # It fills the whole of the tensor.
            return Indexed.of(given["src"], *self.axes) if is_like else None
        if is_call(node, aten.cat.default):
            return self._part()
        if is_call(node, aten.select.int, aten.slice.Tensor) and len(node.all_input_nodes) == 1:
            return self._whole()
        return None

    def _whole(self) -> "Indexed | None":
        """Returns the tensor that this is a slice of, where the slice's dimension is read at one index."""
        given, dims = arguments(self.node), list(self.dims)
        shape = value(given["self"]).shape
        dim = given["dim"] % len(shape)
        if not isinstance(size := shape[dim], int):
            return None
        if self.node.target is aten.select.int:
            place = given["index"] % size
        elif (own := self.index_in(dim)) is not None:
            del dims[dim]
            place = range(size)[given["start"] : given["end"] : given["step"]][own]
        else:
            return None
        dims.insert(dim, merged([Axis.of(place, size)]))
        return Indexed(given["self"], tuple(dims))

    def _part(self) -> "Indexed | None":
        given, dims = arguments(self.node), list(self.dims)
        dim = given["dim"] % len(dims)
        place = self.index_in(dim)
        for part in given["tensors"]:
            if place is None or not is_tensor(part) or value(part).ndim != len(dims):
                break
            if not isinstance(size := value(part).shape[dim], int) or value(part).dtype != value(self.node).dtype:
                break
            if place < size:
                dims[dim] = merged([Axis.of(place, size)])
                return Indexed(part, tuple(dims))
            place -= size
        return None


def merged(axes: Iterable[Axis]) -> Axes:
    """Returns the axes without those of size 1, and with neighbouring pieces of one name joined."""
    found: list[Axis] = []
    for axis in (each for each in axes if each.size != 1):
        if found and isinstance(axis.name, str) and found[-1][::2] == (axis.name, axis.step * axis.size):
            axis = axis._replace(size=found.pop().size * axis.size)
        found.append(axis)
    return tuple(found)


def _expression(size: Size) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr
