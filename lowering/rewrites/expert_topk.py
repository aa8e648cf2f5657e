"""A router's `topk` becomes the head of a stable sort, which Inductor fuses with the softmax before it.

PyTorch's `topk` is two kernels of its own. On a GPU it picks the first of equal scores, as the stable sort does.
"""

import operator
from functools import partial

import torch
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, is_call, value
from cutlass_ops.lowering.outcome import Rewrite
from cutlass_ops.lowering.patterns.expert_ids import IS_TOPK
from cutlass_ops.lowering.patterns.expert_matmuls import chosen_experts
from cutlass_ops.lowering.patterns.expert_replacing import replace_now
from cutlass_ops.lowering.rounding import keep_rounding
from cutlass_ops.ops.checks import FLOATS

MAX_EXPERTS = 256  # Inductor sorts a row in the registers of one block.
MAX_TOKENS = 128
DEVICES = ("cuda",)  # The CPU's `topk` settles a tie in another way.


def is_candidate(node: Node) -> bool:
    """Picks only a `topk` that will be rewritten: one that stays is of no interest to the report."""
    if not is_call(node, aten.topk.default):
        return False
    given = arguments(node)
    scores = value(given["self"])
    if scores.device.type not in DEVICES or scores.dtype not in FLOATS or scores.ndim == 0:
        return False
    if not all(isinstance(size, int) for size in (*scores.shape, given["k"])) or given["dim"] not in (
        -1,
        scores.ndim - 1,
    ):
        return False
    is_small = scores.shape[-1] <= MAX_EXPERTS and scores.shape[:-1].numel() <= MAX_TOKENS
    # Without `sorted`, the order is PyTorch's own, and a model may have come to rely on it.
    return is_small and given["largest"] and given["sorted"] and chosen_experts(node) is not None


def rewrite(node: Node) -> Rewrite:
    chosen = chosen_experts(node)
    assert chosen is not None
    return Rewrite(chosen, partial(_build, node, chosen))


def _build(topk: Node, chosen: Node, graph: Builder) -> Node:
    given = arguments(topk)
    keep_rounding(given["self"])  # `topk` read the scores from memory, where more of them are equal.
    ranked = graph.at(topk).call(aten.sort.stable, given["self"], stable=True, dim=-1, descending=True)
    for output in [user for user in topk.users if user is not chosen]:
        replace_now(graph, output, partial(_build_head, ranked, output, given["k"]))
    ids = _build_head(ranked, chosen, given["k"], graph)
    ids.meta[IS_TOPK] = True
    return ids


def _build_head(ranked: Node, output: Node, k: int, graph: Builder) -> Node:
    whole = graph.call(operator.getitem, ranked, output.args[1])
    head = graph.call(aten.slice.Tensor, whole, -1, 0, k)
    return graph.call(aten.clone.default, head, memory_format=torch.contiguous_format)
