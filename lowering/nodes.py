"""Reading an FX graph. Nothing here changes the graph or adds a guard."""

import bisect
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
prims = torch.ops.prims

Size = int | torch.SymInt

CAST = prims.convert_element_type.default
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
# These keep the elements and their row-major order.
RESHAPE_LIKE = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)

# Keys of the meta of a node that the pass added.
REPLACES = "cutlass_ops_replaces"  # the name of the aten op
FOLDED = "cutlass_ops_folded"  # the names of the neighbouring work that it took over


def value(node: Node) -> Tensor:
    """Returns the fake tensor that stands for the node's result."""
    return node.meta["val"]


def is_tensor(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_call(node: object, *ops: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in ops


def is_output(node: object, index: int, *ops: object) -> bool:
    """Returns whether the node is this output of a call of one of the ops."""
    return is_call(node, operator.getitem) and is_call(node.args[0], *ops) and node.args[1] == index  # type: ignore[attr-defined]


def first_input(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def before_reshapes(node: Node, *others: object) -> Node:
    """Returns the tensor that a chain of reshapes, and of any `others`, starts from."""
    while is_call(node, *RESHAPE_LIKE, *others):
        node = first_input(node)
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_woq_int8_matmul(node: Node) -> bool:
    """Returns whether it is the function that Inductor puts in the place of `x @ weight.to(bf16).T * scales`."""
    return isinstance(node.target, functools.partial) and getattr(node.target, "__name__", None) == "woq_int8"


def wrapped_op(node: Node) -> torch._ops.OpOverload | None:
    """Returns the op inside a higher-order call, as around one that writes to an argument or has an effect."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return None
    return next((x for x in node.args if isinstance(x, torch._ops.OpOverload)), None)


def triton_kernel_of(node: Node) -> Any:
    """Returns the `@triton.jit` function that the node launches, or None."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator) or "kernel_idx" not in node.kwargs:
        return None
    kernel: Any = kernel_side_table.get_kernel(cast(int, node.kwargs["kernel_idx"]))
    while not hasattr(kernel, "src") and hasattr(kernel, "fn"):  # An autotuner.
        kernel = kernel.fn
    return kernel if hasattr(kernel, "src") else None


def op_name(node: Node) -> str:
    if is_woq_int8_matmul(node):
        return "aten._weight_int8pack_mm"  # what that function calls
    if kernel := triton_kernel_of(node):
        return f"triton.{kernel.fn.__name__}"
    return str(wrapped_op(node) or node.target).removesuffix(".default")


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(first_input(node))
    return is_call(node, *RESHAPES) or (isinstance(node.target, torch._ops.OpOverload) and node.target.is_view)


def is_pointwise(node: Node) -> bool:
    """Returns whether it is a pointwise op that draws no random number and writes no argument."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return False
    return op is CAST or (torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags)


def is_reduction(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and torch.Tag.reduction in node.target.tags


def base_of(node: Node) -> Node:
    """Returns the node whose memory this one is a view of, or the node itself."""
    while is_view(node):
        node = first_input(node)
    return node


def views_of(node: Node) -> Iterator[Node]:
    """Yields the node, and every node that is a view of it."""
    yield node
    for user in node.users:
        if is_view(user) and user.args[0] is node:
            yield from views_of(user)


def readers_of(node: Node) -> list[Node]:
    """Returns the nodes that read this node's memory, directly or through views."""
    users = (user for view in views_of(node) for user in view.users)
    return [user for user in users if not is_view(user) and not is_call(user, aten.sym_size.int)]


def arguments(node: Node) -> dict[str, Any]:
    """Returns the arguments of a call by their names in the schema, defaults included."""
    if is_woq_int8_matmul(node):
        return dict(node.kwargs)
    if isinstance(node.target, torch._ops.HigherOrderOperator):  # It has no schema.
        named: Any = node.kwargs["kwargs"] if triton_kernel_of(node) else node.kwargs
        return {str(index): x for index, x in enumerate(node.args)} | dict(named)
    assert isinstance(node.target, torch._ops.OpOverload)
    return name_arguments(node.target, node.args, node.kwargs)


def name_arguments(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(op._schema.arguments)
    }


def constant_of(node: object) -> float | None:
    """Returns the number that fills the tensor, where the graph says so."""
    if not isinstance(node, Node):
        return None
    if is_call(node, aten.expand.default, *RESHAPE_LIKE):
        return constant_of(node.args[0])
    if is_call(node, aten.full.default, aten.scalar_tensor.default):
        fill = node.args[1 if node.target is aten.full.default else 0]
        return fill if isinstance(fill, (int, float)) else None
    return None


def is_mutated_between(first: Node, last: Node) -> bool:
    """Returns whether anything is written or freed after `first` and before `last`, as FSDP does to its weights."""
    mutations = mutations_in(first.graph)
    return bisect.bisect_right(mutations, first) < bisect.bisect_left(mutations, last)


@functools.lru_cache(maxsize=1)
def mutations_in(graph: Graph) -> list[Node]:
    """Returns the nodes that write or free a tensor, in order. The pass adds some only at its end, and clears this."""
    schemas = ((node, getattr(node.target, "_schema", None)) for node in graph.nodes)
    # The op that frees a storage declares no write. An op with no result is there for its effect.
    return [node for node, schema in schemas if schema is not None and (schema.is_mutable or not schema.returns)]


def is_unchanged_at(place: Node, tensors: Sequence[Node]) -> bool:
    """Returns whether tensors that `place` depends on, perhaps through other nodes, may be read as late as there."""
    if not mutations_in(place.graph):
        return True
    first = min(user for tensor in tensors for user in tensor.users)
    return first is place or not is_mutated_between(first, place)


def can_run_as_one(nodes: Sequence[Node]) -> bool:
    """Returns whether the nodes may all run at the place of any one of them."""
    first, last = min(nodes), max(nodes)
    same_stream = all(node.meta.get("custom") == first.meta.get("custom") for node in nodes)
    return same_stream and (first is last or not is_mutated_between(first, last))


def known(condition: bool | torch.SymBool) -> bool:
    """Returns whether the condition holds for every size that the graph may be called with."""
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


def has_aligned_lines(matrix: Tensor) -> bool:
    """Returns whether the matrix's rows, or else its columns, are contiguous and each start on 16 bytes."""
    sizes, strides, unit = hints(matrix.shape), hints(matrix.stride()), 16 // matrix.itemsize
    offset = hint(matrix.storage_offset())
    if None in (offset, *strides):  # They depend on data.
        return False
    return offset % unit == 0 and any(
        strides[inner] == 1 and (strides[outer] if sizes[outer] > 1 else sizes[inner]) % unit == 0
        for outer, inner in ((0, 1), (1, 0))
    )


def hint(size: Size) -> int:
    """Returns the size in the call that is being compiled."""
    return size if isinstance(size, int) else cast(int, size.node.hint)


def hints(sizes: Sequence[Size]) -> tuple[int, ...]:
    return tuple(map(hint, sizes))


def as_matrix(tensor: Tensor) -> tuple[int, int]:
    """Returns the hints of the tensor's number of rows and of their length."""
    *outer, length = hints(tensor.shape)
    return math.prod(outer), length


def has_size_from_data(node: Node) -> bool:
    """Returns whether a size of an input is known only at run time, as after `nonzero`. Such a size has no hint."""
    sizes = (size for source in node.all_input_nodes if is_tensor(source) for size in value(source).shape)
    return any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes)
