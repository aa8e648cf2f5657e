"""The sum over each of a few tokens' experts is written out as additions, which fuse into whatever reads it.

Inductor does the same by itself for fewer than 8 terms. From there on it gives the sum a kernel of its own.
"""

from functools import partial

import torch
from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPES,
    arguments,
    aten,
    first_input,
    is_call,
    is_contiguous,
    known,
    value,
)
from cutlass_ops.lowering.outcome import Fusion
from cutlass_ops.lowering.patterns.expert_ids import row_lookup
from cutlass_ops.ops import grouped_mixed_mm, grouped_mm
from cutlass_ops.ops.checks import FLOATS

MAX_TERMS = 16
MAX_TOKENS = 128


def fuse(node: Node) -> Fusion | None:
    """A sum that stays is of no interest to the report."""
    return Fusion([node], partial(_build, first_input(node))) if _is_short_sum(node) else None


def _is_short_sum(node: Node) -> bool:
    if not is_call(node, aten.sum.dim_IntList):
        return False
    given = arguments(node)
    terms = value(given["self"])
    if terms.ndim != 3 or list(given["dim"] or ()) not in ([1], [-2]) or given["keepdim"]:
        return False
    if terms.dtype not in FLOATS or value(node).dtype != terms.dtype or not is_contiguous(value(node)):
        return False
    tokens, count, _ = terms.shape
    is_small = isinstance(count, int) and config.unroll_reductions_threshold <= count <= MAX_TERMS
    return is_small and known(tokens <= MAX_TOKENS) and _comes_from_experts(given["self"])


def _comes_from_experts(node: Node) -> bool:
    """Returns whether these are the rows of our op, put back in order and perhaps weighted."""
    if is_call(node, aten.mul.Tensor, CAST, *RESHAPES) or row_lookup(node):
        return len(node.users) == 1 and any(map(_comes_from_experts, node.all_input_nodes))
    return is_call(node, grouped_mm.OP, grouped_mixed_mm.OP)


def _build(terms: Node, graph: Builder) -> list[Node]:
    wide = graph.cast(terms, torch.float32)
    total, *others = (graph.call(aten.select.int, wide, 1, index) for index in range(value(terms).shape[1]))
    for term in others:
        total = graph.call(aten.add.Tensor, total, term)
    return [graph.cast(total, value(terms).dtype)]
