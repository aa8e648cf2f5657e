"""Accounts for the matmuls and attention that no rewrite answered for."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.inspection.work import ATTENTION, is_spelled_out, kind_of, operator_of
from cutlass_ops.lowering.nodes import CAST, aten, first_input, is_call, is_tensor, known, op_name, value
from cutlass_ops.lowering.patterns.batched_matmul import batched_operands
from cutlass_ops.lowering.patterns.decomposed_attention import reads_softmax
from cutlass_ops.lowering.patterns.masks import is_part_of_sdpa
from cutlass_ops.lowering.patterns.memory import is_extern


def stock_calls(graph: Graph, skipped: Collection[Node]) -> dict[Node, list[Node]]:
    """Maps each skipped node, and each matmul or attention that none stands for, to the calls that it stands for."""
    calls = dict.fromkeys(node for node in graph.nodes if kind_of(node) and not operator_of(node))
    by_sdpa: dict[str, list[Node]] = {}
    for call in filter(is_part_of_sdpa, calls):
        by_sdpa.setdefault(_sdpa_of(call), []).append(call)

    found = {}
    for node in sorted(skipped, key=lambda node: node in calls):
        if is_part_of_sdpa(node) and node not in calls:
            parts = by_sdpa.get(_sdpa_of(node), [])
        elif reads_softmax(node):
            parts = [*_logits_before(node), node]
        else:
            parts = [first_input(node) if is_call(node, CAST) else node]
        found[node] = [part for part in parts if calls.pop(part, True) is None]
    return dict(sorted((found | {call: [call] for call in calls if not _is_outer_product(call)}).items()))


def why_left(node: Node) -> str:
    if reason := routing.why_nothing_is_routed():
        return reason
    name = op_name(node)
    if kind_of(node) == ATTENTION:
        return "attention's backward has no kernel of ours" if "backward" in name else f"no rewrite takes {name}"
    if is_spelled_out(node):
        return "it is written as a product and a sum, which Inductor computes in a kernel of its own"
    operands = [value(source) for source in node.all_input_nodes if is_tensor(source)]
    if (dtype := operands[0].dtype) in (torch.float32, torch.float64) or dtype.is_complex:
        return f"the operands are {dtype}, not bf16 or fp16"
    if "bmm" in name:
        return "a batched matmul is taken only within attention, or on weights that are gathered for each row"
    if "pack" in name:
        return "the weight is packed for a kernel of PyTorch's own"
    return f"no rewrite takes {name}"


def _logits_before(attention: Node) -> list[Node]:
    """Returns the nearest batched matmul that leads to the softmax, if there is one."""
    pending, seen = list(batched_operands(attention) or ())[:1], set()
    for node in pending:
        if batched_operands(node):
            return [node]
        if node not in seen and not is_extern(node):
            seen.add(node)
            pending += node.all_input_nodes
    return []


def _is_outer_product(node: Node) -> bool:
    """Such as a rotary embedding's angles. It sums nothing, and newer versions of Inductor make it pointwise."""
    return is_call(node, aten.mm.default, aten.bmm.default) and known(value(first_input(node)).shape[-1] == 1)


def _sdpa_of(node: Node) -> str:
    return node.meta["source_fn_stack"][-1][0]
