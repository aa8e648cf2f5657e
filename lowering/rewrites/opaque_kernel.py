"""A matmul or attention in another library's op, or in a Triton kernel. It stays, and the report says why."""

import re

import torch
from torch.fx import Node

from cutlass_ops.lowering.nodes import is_tensor, op_name, triton_kernel_of, value, wrapped_op
from cutlass_ops.lowering.outcome import Skip

IS_GENERAL = True

_NOT_OPAQUE = ("aten", "prims", "inductor", "cutlass_ops")
_ATTENTION = re.compile(r"attention|attn|(?<![a-z])(f?mha|mla|sdpa)(?![a-z])")
# The last is how FBGEMM and MSLK name theirs: the two operands' types, then the result's.
_MATMUL = re.compile(
    r"gem[mv]|matmul|fused_(moe|experts)|(?<![a-z])(b?mm|addmm|q?linear)(?![a-z])|^([a-z]+\d+){2}b?f16"
)
_TRITON_DOT = re.compile(r"\.dot(_scaled)?\(")


def is_candidate(node: Node) -> bool:
    return guess_kind(node) is not None


def rewrite(node: Node) -> Skip:
    maker = "a Triton kernel" if triton_kernel_of(node) else "an op that the compiler cannot look into"
    kind = guess_kind(node)
    stock = "F.scaled_dot_product_attention" if kind == "attention" else "F.linear, torch._scaled_mm and the like"
    return Skip(f"it looks like {kind} inside {maker}; only what is written with {stock} can be routed")


def guess_kind(node: Node) -> str | None:
    """Guesses what a kernel does from its name or its Triton source, and from the tensors that it takes."""
    op, kernel = wrapped_op(node) or node.target, triton_kernel_of(node)
    is_foreign = isinstance(op, torch._ops.OpOverload) and op.namespace not in _NOT_OPAQUE
    if not (is_foreign or kernel or op_name(node) == "flex_attention"):
        return None
    name = op_name(node).lower()
    ranks = [value(source).ndim for source in node.all_input_nodes if is_tensor(source)]
    if _ATTENTION.search(name) and any(rank >= 3 for rank in ranks):
        return "attention"
    # Without the library's name, which may be "fbgemm".
    is_named_so = _MATMUL.search(name.partition(".")[2]) and sum(rank >= 2 for rank in ranks) >= 2
    return "a matmul" if is_named_so or (kernel and _TRITON_DOT.search(kernel.src)) else None
