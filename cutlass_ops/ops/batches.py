"""Turns a matmul with any broadcast batch dimensions into launches with at most one, by strides alone."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]


class Strided(NamedTuple):
    shape: Sizes
    strides: Sizes

    def expand(self, shape: Sizes) -> "Strided":
        """Broadcasts as `Tensor.expand` does, but drops spare leading dimensions of size 1."""
        own = zip(reversed(self.shape), reversed(self.strides), reversed(shape), strict=False)
        strides = [stride if size == full else 0 for size, stride, full in own]
        return Strided(shape, (0,) * (len(shape) - len(strides)) + tuple(reversed(strides)))


class _Axis(NamedTuple):
    size: int
    strides: Sizes  # one for each tensor


def fold(rank: int, by_row: Sequence[Strided], by_column: Sequence[Strided]) -> tuple[list[Strided], list[Sizes]]:
    """Returns the view that a launch takes of each tensor, and for each launch, where in each tensor it starts.

    All tensors begin with the same `rank` batch dimensions, and those of `by_row` go on with M. Batch dimensions
    become part of M where they can, and merge with each other. The longest that is left is the launch's own.
    """
    tensors = [*by_row, *by_column]
    batch = [_Axis(by_row[0].shape[dim], tuple(x.strides[dim] for x in tensors)) for dim in range(rank)]
    batch = [axis for axis in batch if axis.size != 1]
    rows = _Axis(by_row[0].shape[rank], (*(x.strides[rank] for x in by_row), *(0 for _ in by_column)))
    if rows.size == 1 and batch and not any(batch[-1].strides[len(by_row) :]):
        rows = batch.pop()

    axes = [rows]
    for outer in reversed(batch):
        inner = axes[-1]
        if outer.strides == tuple(stride * inner.size for stride in inner.strides):
            axes[-1] = _Axis(outer.size * inner.size, inner.strides)
        else:
            axes.append(outer)
    rows, *looped = axes
    looped.sort()
    groups = [looped.pop()] if looped else []

    views = []
    for i, tensor in enumerate(tensors):
        outer_axes, rest = ([*groups, rows], rank + 1) if i < len(by_row) else (groups, rank)
        shape = (*(axis.size for axis in outer_axes), *tensor.shape[rest:])
        views.append(Strided(shape, (*(axis.strides[i] for axis in outer_axes), *tensor.strides[rest:])))
    offsets = [
        tuple(sum(at * axis.strides[i] for at, axis in zip(index, looped, strict=True)) for i in range(len(tensors)))
        for index in itertools.product(*(range(axis.size) for axis in looped))
    ]
    return views, offsets
