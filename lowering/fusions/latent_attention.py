"""Decode attention on keys and values that a matmul makes from a latent cache becomes `latent_attention`.

The matmul's weight moves to the query and the output, so the cache is read once and never expanded.
"""

import math
from collections.abc import Sequence
from functools import partial

from torch._inductor import config
from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import aten, can_run_as_one, hint, is_call, is_unchanged_at, known, same_shape, value
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.decode_call import DecodeCall
from cutlass_ops.lowering.patterns.latent import Expansion, latent_of
from cutlass_ops.lowering.patterns.matmul import Matmul
from cutlass_ops.ops import latent_attention
from cutlass_ops.ops.checks import HALF
from cutlass_ops.ops.latent_attention import MAX_LATENT_SIZE, MAX_PROJECTED_SIZE, MAX_ROPE_SIZE

UNQUANTIZED = "unquantized cache"  # Stock quantizes it for an FP8 matmul.


def fuse(node: Node) -> Fusion | Skip | None:
    if not (call := DecodeCall.of(node)) or not (expansion := Expansion.of(call.key, call.value)):
        return None
    q, length = value(call.query), value(call.key).shape[2]
    if not 0 < hint(q.shape[2]) < hint(length):  # There is no query, or no cache.
        return None
    matmul = Matmul.of(expansion.keys.product)
    if not matmul or matmul.packed or not (found := latent_of(matmul)):
        return Skip("the up-projection is not a matmul in 16 bits, or in FP8 with its input's scales computed for it")
    latent, first = found
    if matmul.bias or matmul.activation:
        return Skip("the up-projection has a bias or an activation")
    if call.extras:
        return Skip(f"the attention has {call.extras[0]}, which latent_attention does not take")
    if reason := _why_unsupported(call, expansion, matmul, latent):
        return Skip(reason)
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts asks for the rounding of the expanded keys and values")
    if not _only_lead_to(first, call.last, node) or not _is_independent(call.query, first):
        return Skip("a gradient is needed, or something else reads the expanded keys or values")
    if not can_run_as_one([*first, call.last]) or not is_unchanged_at(
        call.last, [latent, expansion.k_rope, call.query]
    ):
        return Skip("something is written, or the stream changes, between the up-projection and the attention")
    if reason := _why_no_kernel(call):
        return Skip(reason)
    folded = "up-projection", *([] if matmul.is_plain else [UNQUANTIZED]), *call.folded
    return Fusion([call.last], partial(_build, call, expansion, matmul, latent), folded)


def _why_unsupported(call: DecodeCall, expansion: Expansion, matmul: Matmul, latent: Node) -> str | None:
    q, k_rope = value(call.query), value(expansion.k_rope)
    if q.dtype not in HALF or any(value(x).dtype != q.dtype for x in (call.key, call.value, latent)):
        return "the query, the keys, the values and the cache are not all bf16, or all fp16"
    if not same_shape(q.shape[:2], value(call.key).shape[:2]):
        return "the keys' batch or heads do not match the query's"
    if not expansion.is_in_order:
        return "a head's part of the up-projection is not its keys' columns and then its values'"
    limits = (
        ("the latent", value(matmul.b).shape[0], 16, MAX_LATENT_SIZE),
        ("the keys' shared part", k_rope.shape[3], 8, MAX_ROPE_SIZE),
        ("the keys' own part", expansion.keys.width, 8, MAX_PROJECTED_SIZE),
        ("a value", expansion.values.width, 8, MAX_PROJECTED_SIZE),
    )
    for name, size, unit, most in limits:
        if not isinstance(size, int) or size % unit != 0 or not 0 < size <= most:
            return f"{name} has {size} columns, not a constant multiple of {unit} up to {most}"
    if call.scale is not None and not (isinstance(call.scale, (int, float)) and math.isfinite(call.scale)):
        return "the scale is not a finite constant"
    return None


def _only_lead_to(first: Sequence[Node], last: Node, attention: Node) -> bool:
    """Returns whether all that is computed from these nodes is gone once `last` is replaced."""
    seen, pending = {last}, list(first)
    while pending:
        if (node := pending.pop()) in seen or is_call(node, aten.sym_size.int):
            continue
        if node is not attention and (node.op == "output" or node.is_impure()):
            return False
        seen.add(node)
        pending += node.users
    return True


def _is_independent(query: Node, first: Sequence[Node]) -> bool:
    start, seen, pending = min(first), set(), [query]
    while pending:
        if (node := pending.pop()) >= start and node not in seen and not is_call(node, aten.sym_size.int):
            seen.add(node)
            pending += node.all_input_nodes
    return seen.isdisjoint(first)


def _why_no_kernel(call: DecodeCall) -> str | None:
    q, name = value(call.query), latent_attention.OPERATOR.name
    if reason := routing.why_disabled(name):
        return reason
    if settings.kernels() == "cute":  # Even where everything is routed, a forced family hands nothing to Triton.
        return dispatch.why_no_kernel(name, routing.target_for(q.device))
    return routing.why_stock_is_better(name, q.device, rows=hint(q.shape[1]) * hint(q.shape[2]))


def _build(call: DecodeCall, expansion: Expansion, matmul: Matmul, latent: Node, graph: Builder) -> list[Node]:
    k_rope, own, size = expansion.k_rope, expansion.keys.width, hint(value(call.key).shape[3])
    k = graph.reshape(latent, [*graph.sizes(k_rope)[:3], graph.size(matmul.b, 0)])
    scale = matmul.scale_b
    if scale is not None and not known(value(scale).numel() == 1):
        scale = graph.call(aten.permute.default, scale, [1, 0])
    attention = graph.call(
        latent_attention.OP,
        graph.columns(call.query, 0, own),
        graph.columns(call.query, own, size),
        k,
        k_rope,
        size**-0.5 if call.scale is None else call.scale,
        graph.call(aten.permute.default, matmul.b, [1, 0]),
        scale,
        **call.build_options(graph, k),
    )
    return [call.build_last(graph, attention)]
