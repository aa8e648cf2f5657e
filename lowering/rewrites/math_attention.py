"""SDPA that PyTorch has already taken apart into matmuls and a softmax. It stays, and the report says why."""

from torch.fx import Node

from cutlass_ops.lowering.nodes import aten, is_call
from cutlass_ops.lowering.outcome import Skip
from cutlass_ops.lowering.patterns.masks import is_part_of_sdpa


def is_candidate(node: Node) -> bool:
    # One to a call: its softmax looks for rows with no live key.
    return is_call(node, aten.any.dim) and is_part_of_sdpa(node)


def rewrite(node: Node) -> Skip:
    return Skip(
        "SDPA chose its math backend: it was told to, or no fused one takes these shapes, this dtype or dropout here"
    )
