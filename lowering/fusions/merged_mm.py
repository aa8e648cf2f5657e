"""Matmuls that share an input, such as the q, k and v projections, become one `merged_mm` whose output is sliced."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice

from torch._ops import OpOverload
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    aten,
    can_run_as_one,
    first_input,
    hints,
    is_call,
    is_pointwise,
    is_tensor,
    is_view,
    known,
    readers_of,
    value,
    views_of,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.matmul import Matmul, biases_agree, folded_in
from cutlass_ops.lowering.patterns.memory import is_extern
from cutlass_ops.lowering.patterns.packed import build_fused
from cutlass_ops.ops import merged_mm

# The output is freed only with the last of its slices, so a large one could raise the peak memory.
_MAX_OUTPUT_BYTES = 32 << 20
_FAR_APART = "other kernels run between the matmuls, and the later product would be held in memory meanwhile"
# The search from each matmul stops here, which keeps it linear where every layer projects one tensor, as in adaLN.
_MAX_SIBLINGS = 32
# What these give depends on the strides of their input.
_LAYOUT_READERS = (
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
    aten.view_as_complex.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)


def fuse(node: Node) -> Fusion | Skip | None:
    first = Matmul.of(node)
    if first is None or first.activation:
        return None
    readers = islice(reversed(first.a.users), _MAX_SIBLINGS)
    if not any(reader > node and (other := first.sibling(reader)) and not other.activation for reader in readers):
        return None
    if first.blockwise:
        return Skip("merged_mm takes no blockwise scales")
    if reason := _why_not_a_slice(first):
        return Skip(reason)
    members, reasons = [first], []
    for other in _adjacent_siblings(first):
        if reason := _why_not_a_slice(other) or _why_apart(members, other):
            reasons.append(reason)
        else:
            members.append(other)
    if len(members) == 1:
        return Skip(reasons[0] if reasons else _FAR_APART)

    a = value(first.a)
    (m, k), widths = hints(a.shape), tuple(member.width for member in members)
    if reason := routing.why_stock_is_better("merged_mm", a.device, m=m, ns=widths, k=k, **first.problem):
        return Skip(reason)
    if first.is_plain and (reason := routing.why_copy_is_needed(a, *(value(x.b) for x in members))):
        return Skip(reason)
    if m * sum(widths) * value(first.last).itemsize > _MAX_OUTPUT_BYTES:
        return Skip(f"the joint output, which lives as long as any of its parts, is over {_MAX_OUTPUT_BYTES >> 20} MiB")
    folded = (f"{len(members)} matmuls", *folded_in(members))
    return Fusion([member.last for member in members], partial(_build, members), folded)


def _adjacent_siblings(first: Matmul) -> Iterator[Matmul]:
    """Yields the later products of the same input that have no activation, up to any other extern kernel."""
    node, seen = first.node, 1
    while seen < _MAX_SIBLINGS and (node := node.next).op != "output":
        if other := first.sibling(node):
            seen += 1
            if not other.activation:
                yield other
        elif is_extern(node) and not _is_outer_product(node):
            return


def _is_outer_product(node: Node) -> bool:
    """Returns whether it is a matmul with K = 1, as for the rotary angles between the first q and k."""
    return is_call(node, aten.mm.default, aten.bmm.default) and known(value(first_input(node)).shape[-1] == 1)


def _why_not_a_slice(product: Matmul) -> str | None:
    """Returns why the matmul's result must have a buffer of its own, or None."""
    if not isinstance(product.width, int) or product.width * value(product.last).itemsize % 16:
        return "a product's width is dynamic, or not a multiple of 16 bytes"
    readers = readers_of(product.last)
    if any(reader.op == "output" for reader in readers):
        return "a product is an output of the graph, or is saved for the backward pass"
    for reader in (*views_of(product.last), *readers):
        op = reader.target
        is_foreign = isinstance(op, OpOverload) and op.namespace not in ("aten", "prims", "cutlass_ops")
        is_opaque = not isinstance(op, OpOverload) and not is_view(reader)
        if is_foreign or is_opaque or is_call(reader, *_LAYOUT_READERS):
            return "a product goes to an op that may depend on its strides"
    return None


def _why_apart(members: list[Matmul], other: Matmul) -> str | None:
    group = [*members, other]
    first = members[0]
    if value(other.last).dtype != value(first.last).dtype or not biases_agree(group):
        return "the products or their biases differ in dtype"
    if known(value(other.b).stride(0) == 1) != known(value(first.b).stride(0) == 1):
        return "the weights differ in layout"
    if _late_operands(group) is None:
        return "one matmul's weight, scale or bias is computed after another matmul"
    if not can_run_as_one([node for member in group for node in (member.node, member.last)]):
        return "a tensor is written, or the stream changes, between the matmuls"
    return None


def _late_operands(members: list[Matmul]) -> list[Node] | None:
    """Returns the nodes that must move up for all to run at the first result, or None if one of them cannot."""
    place = min(member.last for member in members)
    own = {member.node for member in members}
    pending = [x for member in members for x in member.operands]
    widest = max(member.width for member in members)
    late = set()
    while pending:
        node = pending.pop()
        if node in late or (node < place and node not in own):
            continue
        # Only what takes no memory to speak of: views of weights, and arithmetic on vectors.
        is_small = is_tensor(node) and known(value(node).numel() <= widest)
        if node is place or not (
            is_view(node) or (is_small and (is_pointwise(node) or is_call(node, aten.full.default)))
        ):
            return None
        late.add(node)
        pending += node.all_input_nodes
    return sorted(late)


def _build(members: list[Matmul], graph: Builder) -> list[Node]:
    first = members[0]
    place = min(member.last for member in members)
    for node in _late_operands(members) or ():
        place.prepend(node)
    biases = [member.build_bias(graph) for member in members] if any(member.bias for member in members) else []
    if first.packed:
        merged = build_fused(graph, first.a, [member.packed for member in members if member.packed], biases)
    else:
        merged = graph.call(
            merged_mm.OP,
            first.a,
            [member.b for member in members],
            first.scale_a,
            [member.scale_b for member in members if member.scale_b],
            biases,
            out_dtype=value(first.last).dtype,
            fast_accum=first.fast_accum,
        )
    results = []
    for member, end in zip(members, accumulate(member.width for member in members), strict=True):
        there = graph.at(member.last)
        results.append(there.replay_reshapes(there.columns(merged, end - member.width, end), member.reshapes))
    return results
