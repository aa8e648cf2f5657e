"""Finds the matmuls and attention of a graph, in any form, and counts their bytes and arithmetic.

An op of ours is read by its arguments' names: `q` and `k` make it attention, and `a` or `x` with weights a matmul.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.inspection.sizes import number, sized
from cutlass_ops.lowering.nodes import (
    arguments,
    aten,
    first_input,
    is_call,
    is_reduction,
    is_tensor,
    is_view,
    op_name,
    value,
    wrapped_op,
)
from cutlass_ops.lowering.patterns.batched_matmul import batched_operands
from cutlass_ops.lowering.patterns.matvec import matvec_operands
from cutlass_ops.lowering.patterns.memory import is_extern
from cutlass_ops.lowering.rewrites.opaque_kernel import guess_kind
from cutlass_ops.ops.operator import OPERATORS, Operator

MATMUL, ATTENTION = "a matmul", "attention"

_MATMUL_NAME = re.compile(r"(?<![a-z])((b?add)?b?mm|(add)?mv|v?dot|matmul|(tri)?linear)(?![a-z0-9])")
_WEIGHT_NAME = re.compile(r"b\d?|bs|data")
_GATHERS = (aten.index.Tensor, aten.embedding.default, aten.gather.default, aten.index_select.default)
_BACKWARD_FLOPS = 2.5  # five matmuls, for the forward's two


class Work(NamedTuple):
    bytes: int
    flops: int
    dtype: torch.dtype  # in which it multiplies


def operator_of(node: Node) -> Operator | None:
    op = wrapped_op(node) or node.target
    return (
        OPERATORS.get(op._opname) if isinstance(op, torch._ops.OpOverload) and op.namespace == "cutlass_ops" else None
    )


def named_arguments(node: Node) -> dict[str, Any]:
    """As `arguments`, but for any call, and with the tensors that a wrapped op writes to under their own names."""
    if not isinstance(node.target, (torch._ops.OpOverload, torch._ops.HigherOrderOperator)):
        return dict(node.kwargs) or {str(index): x for index, x in enumerate(node.args)}
    given = arguments(node)
    if operator := operator_of(node):
        bases = given.get("_all_bases", ())
        written = {name: bases[given[f"_{name}_base_index"]] for name in operator.mutated if bases}
        return {name: written.get(name, given.get(name, default)) for name, default in operator.defaults.items()}
    return given


def kind_of(node: Node) -> str | None:
    """Returns MATMUL, ATTENTION or None."""
    if node.op != "call_function":
        return None
    if operator := operator_of(node):
        names = operator.defaults.keys()
        return ATTENTION if {"q", "k"} <= names else MATMUL if any(map(_WEIGHT_NAME.fullmatch, names)) else None
    if is_spelled_out(node):
        return MATMUL
    if getattr(wrapped_op(node) or node.target, "namespace", "aten") not in ("aten", "cutlass_ops"):
        return guess_kind(node) or (ATTENTION if op_name(node).startswith("flex_attention") else None)
    name = getattr(node.target, "__name__", "") if op_name(node).startswith(("<", "functools.")) else op_name(node)
    return ATTENTION if "attention" in name else MATMUL if _MATMUL_NAME.search(name) else None


def is_spelled_out(node: Node) -> bool:
    """Returns whether it is the sum of a matmul that is written as a product and a sum, by Inductor or by hand."""
    if not is_call(node, aten.sum.dim_IntList, aten.sum.default):
        return False
    was_matmul = _MATMUL_NAME.search(str(node.meta.get("original_aten", "")))
    return bool(was_matmul or matvec_operands(node) or batched_operands(node))


class Meter:
    """An operand that the graph computes, such as a widened weight or repeated keys, counts as what it is made of."""

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Node, dict[Node, int]] = {}  # the stored tensors behind each value, with their bytes
        for node in filter(is_tensor, graph.nodes):
            own = {node: _bytes(value(node))}
            if node.op != "call_function" or is_extern(node) or kind_of(node) or not _has_only_tensors(node):
                self._sources[node] = own
                continue
            sources = {x: size for each in node.all_input_nodes for x, size in self._sources.get(each, {}).items()}
            selects = is_view(node) or is_reduction(node) or is_call(node, *_GATHERS)
            self._sources[node] = own if selects and own[node] < sum(sources.values()) else sources

    def work(self, calls: Sequence[Node]) -> Work | None:
        """Returns the work of one call, or of the two matmuls of an attention, whose logits need not be stored."""
        if not calls:
            return None
        works = [self._of(call) for call in calls]
        moved = sum(work.bytes for work in works)
        if len(calls) == 2 and (operands := batched_operands(calls[1])):
            moved -= _bytes(value(calls[0])) + self._stored(operands[0])
        return Work(max(moved, 0), sum(work.flops for work in works), works[0].dtype)

    def _of(self, node: Node) -> Work:
        if is_spelled_out(node):
            product = first_input(node)
            terms = math.prod(map(number, value(product).shape))
            stored = sum(self._sources[product].values()) if self._sources[product].keys() != {product} else 0
            return Work(stored + _bytes(value(node)), 2 * terms, value(product).dtype)
        nodes = named_arguments(node)
        given = sized(nodes)
        results = [x for x in tree_leaves(sized(node)) if isinstance(x, Tensor)]
        results = results[:1] if wrapped_op(node) else results  # The others are the arguments that it wrote to.
        count = _attention if kind_of(node) == ATTENTION else _matmul
        flops, dtype, shares = count(node, given, results)
        read = {
            operand: self._stored(operand) * shares.get(name, 1)
            for name, argument in nodes.items()
            for operand in filter(is_tensor, tree_leaves(argument))
        }
        return Work(round(sum(read.values())) + sum(map(_bytes, results)), round(flops), dtype)

    def _stored(self, operand: Node) -> int:
        return min(_bytes(value(operand)), sum(self._sources[operand].values()))


# The arithmetic, its dtype, and the share that is read of each argument that is not read whole.
_Counted = tuple[float, torch.dtype, dict[str, float]]


def _matmul(node: Node, given: dict[str, Any], results: list[Tensor]) -> _Counted:
    if operator_of(node):
        rows = _tensors(given.get("a", given.get("x")))
        weights = _tensors([x for name, x in given.items() if _WEIGHT_NAME.fullmatch(name)])
    else:
        operands = _tensors(given)[bool(re.search(r"\.[a-z_]*add", op_name(node))) :]  # addmm takes its bias first.
        matrices = [x for x in operands if x.ndim >= 2]
        operands = matrices if len(matrices) >= 2 else operands
        rows, weights = operands[:1], operands[1:2]
    if not rows or not weights or not rows[0].ndim:
        return 0, torch.float32, {}
    gather, offs = given.get("gather"), given.get("offs")
    flops, shares = 0.0, {}
    for a, b in zip(rows * len(weights), weights, strict=False):
        k = a.shape[-1]
        m = len(gather) if isinstance(gather, Tensor) else math.prod(a.shape[:-1])
        if b.ndim >= 2 and (b.is_floating_point() or b.dtype == a.dtype) and k in b.shape[-2:]:
            n = b.shape[-1] if b.shape[-2] == k else b.shape[-2]
        elif b.ndim >= 2 and results and results[0].ndim:  # A packed weight's shape does not say.
            n = results[0].shape[-1] * (2 if given.get("gated") else 1) // len(weights)
        else:
            n = 1
        if isinstance(offs, Tensor) and a.ndim == 3:  # Each group has its own columns.
            m = a.shape[1]
        elif isinstance(offs, Tensor) and b.ndim >= 3 and m < len(offs):  # Each row needs one group at most.
            stacks = (name for name, x in given.items() if isinstance(x, Tensor) and x.ndim > 1 and len(x) == len(offs))
            shares = dict.fromkeys(stacks, m / len(offs))
        flops += 2 * m * n * k * (2 if a.dtype == torch.float4_e2m1fn_x2 else 1)
    return flops, given.get("quantized") or rows[0].dtype, shares


def _attention(node: Node, given: dict[str, Any], results: list[Tensor]) -> _Counted:
    """A cache counts as full, and a mask as dropping nothing."""
    unnamed = [x for x in _tensors(given) if x.ndim >= 3]
    if not unnamed:
        return 0, torch.float32, {}
    cache = ("k_cache", "v_cache") if "k_cache" in given else ("k", "v") if "k" in given else ("key", "value")
    q, k = given.get("q", given.get("query")), given.get(cache[0])
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and min(q.ndim, k.ndim) >= 3):
        q, k = unnamed[0], unnamed[min(1, len(unnamed) - 1)]
    name = op_name(node)
    has_heads_first = operator_of(node) or "scaled_dot_product" in name or name.startswith("flex_attention")
    queries, keys = (x.shape[-2] if has_heads_first else max(x.shape[-3:-1]) for x in (q, k))
    held = keys * len(k)
    if isinstance(pages := given.get("page_table"), Tensor):
        keys *= pages.shape[1]
    seen: float = keys - (min(queries, keys) - 1) / 2 if given.get("causal") or given.get("is_causal") else keys
    if isinstance(window := given.get("window"), int) and window > 0:
        seen, keys = min(seen, window), min(keys, window + queries - 1)
    flops = 4 * q.numel() * seen * (_BACKWARD_FLOPS if "backward" in name else 1)
    if isinstance(k_rope := given.get("k_rope"), Tensor):  # The latent is both the keys and the values.
        cache, weight = ("k", "k_rope"), given["weight"]
        flops = 2 * math.prod(q.shape[:3]) * seen * (2 * k.shape[3] + k_rope.shape[3])
        flops += 0 if weight is None else 2 * len(q) * queries * weight.numel()
    return flops, q.dtype, dict.fromkeys(cache, min(1, keys * len(q) / max(held, 1)))


def _tensors(argument: Any) -> list[Tensor]:
    return [x for x in tree_leaves(argument) if isinstance(x, Tensor)]


def _has_only_tensors(node: Node) -> bool:
    """Returns whether none of its inputs is a call with several results."""
    return not any(isinstance(each.meta.get("val"), (list, tuple, dict)) for each in node.all_input_nodes)


def _bytes(tensor: Tensor) -> int:
    """A dimension that is broadcast takes no memory."""
    strides = tensor.stride() if tensor.layout == torch.strided else [1] * tensor.ndim
    sizes = (number(size) for size, stride in zip(tensor.shape, strides, strict=True) if number(stride))
    return math.prod(sizes) * tensor.itemsize
