"""What a rewrite or a fusion answers when it is offered a node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from cutlass_ops.lowering.builder import Builder


@dataclass(frozen=True)
class Rewrite:
    """`build` adds the nodes whose result stands in for `replaces`, with the same shape, dtype and layout."""

    replaces: Node
    build: Callable[[Builder], Node]
    folded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fusion:
    """As `Rewrite`, for several nodes at once. `build` starts before the first of them, and gives a node for each."""

    replaces: Sequence[Node]
    build: Callable[[Builder], Sequence[Node]]
    folded: tuple[str, ...] = ()


@dataclass(frozen=True)
class Skip:
    """The node stays, for a reason that the user will read."""

    reason: str
