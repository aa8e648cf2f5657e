"""The sizes at which a report counts a graph's work: those at compile time, unless others are asked for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, map_arg

from cutlass_ops.lowering.nodes import Size

_asked: ContextVar[Mapping[str, int] | None] = ContextVar("asked", default=None)


@contextmanager
def at_sizes(sizes: Mapping[str, int]) -> Iterator[None]:
    """Gives values to the named symbols of the `Trace`s that are compiled in the block."""
    token = _asked.set(sizes)
    try:
        yield
    finally:
        _asked.reset(token)


def number(size: Size) -> int:
    """Adds no guard. A size that depends on data counts as 1."""
    if isinstance(size, int):
        return size
    if (asked := _asked.get()) is None:
        return 1 if size.node.hint is None else int(size.node.hint)
    symbolic: Any = size.node
    expression, sources = symbolic.expr, symbolic.shape_env.var_to_sources
    return int(expression.xreplace({x: asked[sources[x][0].local_name] for x in expression.free_symbols}))


def shown(size: Size) -> int | str:
    return number(size) if isinstance(size, int) or _asked.get() is not None else str(size)


def sized(argument: Any) -> Any:
    """Returns the argument with a meta tensor for each tensor's node, and a number for each size's."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides = ([number(size) for size in sizes] for sizes in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        if isinstance(value, (list, tuple)):
            return list(map(plain, value))
        return number(value) if isinstance(value, torch.SymInt) else value

    def of_node(node: Node) -> Any:
        value = node.meta.get("val")
        return None if isinstance(value, Tensor) and value.layout != torch.strided else plain(value)

    with unset_fake_temporarily():
        return map_arg(argument, of_node)
