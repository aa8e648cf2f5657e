"""Reading an FX graph. Nothing here changes the graph or adds a guard."""

from collections.abc import Sequence
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
prims = torch.ops.prims

Size = int | torch.SymInt

CAST = prims.convert_element_type.default
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
# These keep the elements and their row-major order.
REGROUPINGS = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)


def value(node: Node) -> Tensor:
    """The fake tensor that stands for the node's result."""
    return node.meta["val"]


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_call(node: object, *ops: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in ops


def first_input(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def arguments(node: Node) -> dict[str, Any]:
    """The arguments of a call by their names in the schema, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload)
    return name_arguments(node.target, node.args, node.kwargs)


def name_arguments(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(op._schema.arguments)
    }


def constant_of(node: object) -> float | None:
    """The number that fills the tensor, where the graph says so."""
    if not isinstance(node, Node):
        return None
    if is_call(node, aten.expand.default, *REGROUPINGS):
        return constant_of(node.args[0])
    if is_call(node, aten.full.default, aten.scalar_tensor.default):
        fill = node.args[1 if node.target is aten.full.default else 0]
        return fill if isinstance(fill, (int, float)) else None
    return None


def is_mutated_between(first: Node, last: Node) -> bool:
    """Whether anything is written or freed after `first` and before `last`, as FSDP does to its weights."""
    node = first.next
    while node is not last:
        schema = getattr(node.target, "_schema", None)
        # The op that frees a storage declares no write. An op with no result is there for its effect.
        if schema is not None and (schema.is_mutable or not schema.returns):
            return True
        node = node.next
    return False


def known(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds for every size that the graph may be called with."""
    return statically_known_true(condition)


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(known(one == other) for one, other in zip(left, right, strict=True))


def is_contiguous(tensor: Tensor) -> bool:
    step: Size = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not known(size == 1) and not known(stride == step) and not known(size == 0):
            return False
        step = step * torch.sym_max(size, 1)
    return True


def hint(size: Size) -> int:
    """The size in the call that is being compiled."""
    return size if isinstance(size, int) else cast(int, size.node.hint)


def hints(sizes: Sequence[Size]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def has_size_from_data(node: Node) -> bool:
    """Whether a size of an input is known only at run time, as after `nonzero`. Such a size has no hint."""
    sizes = (size for source in node.all_input_nodes if is_tensor(source) for size in value(source).shape)
    return any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes)
