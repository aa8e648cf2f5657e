"""Which values are in memory whatever we do, and which Inductor would compute inside the kernel that reads them."""

import operator
from collections.abc import Collection

import torch
from torch._inductor.lowering import fallbacks
from torch.fx import Node

from cutlass_ops.lowering.nodes import (
    aten,
    base_of,
    first_input,
    is_call,
    is_contiguous,
    is_pointwise,
    is_view,
    known,
    readers_of,
    value,
)

_LIBRARY_CALLS = (
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten.convolution.default,
    aten._int_mm.default,
    aten._weight_int8pack_mm.default,
    aten._scaled_mm.default,
    aten._scaled_mm_v2.default,
    aten._grouped_mm.default,
    aten._scaled_grouped_mm.default,
)
# Inductor lists these among its fallbacks, but writes them itself where it can.
_SORTS_AND_SCANS = (
    aten.sort.default, aten.sort.stable, aten.cumsum.default, aten.cumprod.default, aten.cummax.default,
    aten.cummin.default, aten.logcumsumexp.default,
)  # fmt: skip


def is_extern(node: Node) -> bool:
    """Returns whether the node runs as a kernel that Inductor does not write, and so cannot fuse with."""
    op = node.target
    if op is operator.getitem:
        return is_extern(first_input(node))
    if not isinstance(op, torch._ops.OpOverload) or is_view(node):
        return False
    return is_call(node, *_LIBRARY_CALLS) or op in fallbacks or op.namespace not in ("aten", "prims")


def is_in_memory(node: Node, inside: Collection[Node]) -> bool:
    """Returns whether the node is an input, the result of an extern kernel, or read outside `inside`."""
    if node.op != "call_function" or is_extern(node) or any(user not in inside for user in node.users):
        return True
    return is_view(node) and is_in_memory(first_input(node), [node])


def reads_memory(reader: Node) -> bool:
    """Returns whether the node needs its inputs stored, as an extern kernel, a `copy_` and the output do."""
    if is_pointwise(reader) or is_call(reader, *_SORTS_AND_SCANS):
        return False
    return reader.op == "output" or is_extern(reader) or is_call(reader, aten.copy_.default)


def is_computed_in_reader(operand: Node, reader: Node | None = None) -> bool:
    """Returns whether Inductor never stores the operand. `reader` is known not to need it stored."""
    base = base_of(operand)
    if not (is_pointwise(base) or is_call(base, aten.index.Tensor, aten.embedding.default)):
        return False
    return not any(other is not reader and reads_memory(other) for other in readers_of(base))


def has_plain_rows(node: Node) -> bool:
    """Returns whether a kernel can read the tensor as a matrix with contiguous rows, and no copy."""
    tensor = value(node)
    return is_contiguous(tensor) or (tensor.ndim == 2 and known(tensor.stride(1) == 1))
