"""Makes all the readers of a bf16 or fp16 value see the same number, in a graph that the pass has changed.

Inductor keeps such a value in fp32 inside a kernel, and rounds it only to store it. A reader in that kernel and one in
another then disagree, and a rewrite changes which readers share a kernel. A step function can make much of the last
bit: torchao's scales are `exp2(floor(log2(448 / amax)))`, so a row may be cast by one scale and restored by its half.

So a value that is stored, or has several readers, is rounded where it is made, as it is in eager mode.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V, ops
from torch.fx import Graph, Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    aten,
    base_of,
    first_input,
    is_call,
    is_pointwise,
    is_reduction,
    is_tensor,
    readers_of,
    value,
)
from cutlass_ops.lowering.patterns.memory import is_extern, reads_memory
from cutlass_ops.ops.checks import HALF

_KEEPS_ROUNDING = "cutlass_ops_keeps_rounding"  # a key of a node's meta

# The result of each is one of its inputs' numbers, or its negative.
_EXACT = (
    aten.abs.default, aten.neg.default, aten.clone.default, aten.where.self, aten.relu.default, aten.maximum.default,
    aten.minimum.default, aten.amax.default, aten.amin.default, aten.max.default, aten.min.default,
)  # fmt: skip
# Inductor may compute the input of each inside the kernels that read its result.
_COPIES = (
    aten.cat.default, aten.index.Tensor, aten._unsafe_index.Tensor, aten.gather.default, aten.constant_pad_nd.default,
    aten.repeat.default,
)  # fmt: skip


def keep_rounding(node: Node) -> None:
    """Has the value rounded even if it ends with one reader. For a rewrite whose result depends on its last bit."""
    base_of(node).meta[_KEEPS_ROUNDING] = True


def round_shared_values(graph: Graph) -> None:
    unrounded: set[Node] = set()
    for node in list(graph.nodes):
        if node.op != "call_function" or not is_tensor(node) or value(node).dtype not in HALF or is_extern(node):
            continue
        is_stored = is_reduction(first_input(node) if node.target is operator.getitem else node)
        computes = is_stored or is_pointwise(node)
        if (not computes or is_call(node, *_EXACT)) and unrounded.isdisjoint(node.all_input_nodes):
            continue
        readers = list(_final_readers(node)) if computes else []
        is_shared = is_stored or len(readers) > 1 or _KEEPS_ROUNDING in node.meta
        if is_shared and not all(map(reads_memory, readers)):
            _round(node, is_stored)
        else:
            unrounded.add(node)


def _final_readers(node: Node) -> Iterator[Node]:
    for reader in readers_of(node):
        if is_call(reader, *_COPIES):
            yield from (reader if reads_memory(each) else each for each in _final_readers(reader))
        else:
            yield reader


def _round(node: Node, is_stored: bool) -> None:
    # The store rounds by itself, and a second buffer would be a waste.
    users = [user for user in node.users if not (is_stored and reads_memory(user))]
    rounded = Builder(node.next, node).call(ROUNDED, node)
    for user in users:
        user.replace_input_with(node, rounded)


def _lower(tensor: Any) -> Any:
    if tensor.get_device().type == "cpu":  # Inductor's C++ undoes every rounding inside a kernel.
        return fallback_handler(ROUNDED, add_to_fallback_set=False)(tensor)
    load, dtype = tensor.make_loader(), tensor.get_dtype()

    def rounded(index: Any) -> Any:
        # Inductor stores a value once it takes too many ops. These two are no reason for a trip through memory.
        if type(V.get_ops_handler()).__name__ == "OpCounterCSE":
            return load(index)
        return ops.to_dtype(ops.to_dtype(load(index), dtype, use_compute_types=False), dtype)

    return ir.Pointwise.create(device=tensor.get_device(), dtype=dtype, inner_fn=rounded, ranges=tensor.get_size())


_LIBRARY = torch.library.Library("cutlass_ops", "FRAGMENT")
_LIBRARY.define("_rounded(Tensor tensor) -> Tensor", tags=(torch.Tag.pointwise, torch.Tag.flexible_layout))
_LIBRARY.impl("_rounded", torch.clone, "CompositeExplicitAutograd")
ROUNDED = torch.ops.cutlass_ops._rounded.default
torch.library.register_fake(ROUNDED, lambda tensor: tensor.clone(), lib=_LIBRARY)
register_lowering(ROUNDED, type_promotion_kind=None)(_lower)
