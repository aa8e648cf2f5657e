"""For each change that the pass made, the stock ops that it replaced, cut out as a graph of their own."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from cutlass_ops.lowering.fusions.latent_attention import UNQUANTIZED
from cutlass_ops.lowering.inspection.history import History
from cutlass_ops.lowering.lowerings import LOWERINGS
from cutlass_ops.lowering.nodes import FOLDED, arguments, aten, is_call, is_tensor
from cutlass_ops.lowering.patterns.sdpa import is_fused_sdpa
from cutlass_ops.ops import gated_delta_step


@dataclass(frozen=True)
class Region:
    """`stock`, given the values of `inputs`, must give those of `results`."""

    stock: Graph
    inputs: list[Node]
    results: list[Node]
    calls: list[Node]  # of our ops, on the way from the inputs to the results
    why_unchecked: str | None


def regions(history: History) -> list[Region]:
    """Returns a region for each change, in the order in which their first results are ready."""
    successors = history.successors()
    replaced: dict[int, dict[Node, Node]] = defaultdict(dict)
    for old, new in successors.items():
        if (change := history.added_by.get(new.name)) and is_tensor(new):
            replaced[change].setdefault(new, old)  # Duplicates that now share one node count once.
    held = set(successors.values())
    found = (_region(pairs, successors, held) for pairs in replaced.values())
    return sorted(found, key=lambda region: min(region.results))


def _region(replaced: dict[Node, Node], successors: dict[Node, Node], held: set[Node]) -> Region:
    # Which of two equal scores wins is not defined, so of a `topk` only the scores are compared.
    compared = {new: old for new, old in replaced.items() if not _is_topk_choice(old)} or replaced

    def is_input(old: Node) -> bool:
        is_plain = is_tensor(old) or isinstance(old.meta.get("val"), (int, torch.SymInt))
        return old.op != "call_function" or (is_plain and old in successors and successors[old] not in replaced)

    stock, inputs, steps = cut_out(compared.values(), is_input)

    def is_outside(new: Node) -> bool:
        return new in held and new not in replaced

    calls = [node for node in _ancestors(compared, is_outside) if node.target in LOWERINGS and not is_outside(node)]
    reason = _why_unchecked(inputs, steps, compared.values())
    if any(map(overwrites_state, calls)):
        reason = "the call overwrites the state that stock would start from"
    elif any(UNQUANTIZED in call.meta.get(FOLDED, ()) for call in calls):
        reason = "stock quantizes the latent cache, and ours reads it as it is"
    return Region(stock, [successors.get(node, node) for node in inputs], list(compared), calls, reason)


def overwrites_state(node: Node) -> bool:
    return is_call(node, gated_delta_step.OP)


def cut_out(results: Collection[Node], is_input: Callable[[Node], bool]) -> tuple[Graph, list[Node], list[Node]]:
    """Returns a new graph that computes the results, the nodes that are its inputs, and those that are its steps."""
    nodes = _ancestors(results, is_input)
    inputs, steps = [node for node in nodes if is_input(node)], [node for node in nodes if not is_input(node)]
    stock, copies = Graph(), {}
    for node in inputs:
        copies[node] = stock.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in steps:
        copies[node] = stock.node_copy(node, copies.__getitem__)
    stock.output([copies[old] for old in results])
    return stock, inputs, steps


def _why_unchecked(inputs: list[Node], steps: list[Node], results: Iterable[Node]) -> str | None:
    if any(is_fused_sdpa(node) and arguments(node)["dropout_p"] != 0 for node in steps):
        return "dropout draws other random numbers than stock's"
    if any(is_call(node, aten.topk.default) and not arguments(node)["sorted"] for node in steps):
        return "topk may give its choices in any order"
    if any(map(_is_topk_choice, results)):
        return "topk may settle a tie either way"
    return why_inputs_cannot_be_passed(inputs)


def why_inputs_cannot_be_passed(inputs: list[Node]) -> str | None:
    if any(node._erased or not isinstance(node.meta.get("val"), (torch.Tensor, int, torch.SymInt)) for node in inputs):
        return "an input is neither a tensor nor a size"
    return None


def _is_topk_choice(node: Node) -> bool:
    return node.target is operator.getitem and is_call(node.args[0], aten.topk.default) and node.args[1:] == (1,)


def _ancestors(nodes: Iterable[Node], is_last: Callable[[Node], bool]) -> list[Node]:
    """Returns the nodes and what they read, in the graph's order, as far back as those that pass `is_last`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if is_last(node) else node.all_input_nodes
    return sorted(found)
