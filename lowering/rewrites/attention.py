"""Every fused form of SDPA that may have more query tokens than a decode step becomes `attention`."""

from functools import partial

import torch
from torch._inductor import config, inductor_prims
from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import aten, hints, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.masks import recover_mask
from cutlass_ops.lowering.patterns.repeat_kv import undo_repeat_kv
from cutlass_ops.lowering.patterns.sdpa import AttentionCall, build_result, is_decode, is_fused_sdpa
from cutlass_ops.ops import attention


def is_candidate(node: Node) -> bool:
    return is_fused_sdpa(node) and not is_decode(node)


def rewrite(node: Node) -> Rewrite | Skip:
    call = AttentionCall.of(node)
    if reason := call.why_unsupported(takes_narrow_values=True) or _why_dropout_stays(call.dropout_p):
        return Skip(reason)
    assert call.output is not None
    q = value(call.query)
    if call.causal_from_first_key and not known(value(call.key).shape[2] >= q.shape[2]):
        return Skip("is_causal counts from the first key, and there may be fewer keys than queries")

    keys, values = undo_repeat_kv(call.key, call.value)
    mask = None if call.bias is None else recover_mask(call.bias, node)
    if mask is not None and value(mask).dtype not in (torch.bool, q.dtype, torch.float32):
        return Skip(f"the mask is {value(mask).dtype}, not the query's dtype or fp32")
    batch, heads, queries, head_size = hints(q.shape)
    _, kv_heads, length, _ = hints(value(keys).shape)
    if reason := routing.why_stock_is_better(
        "attention",
        q.device,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        length=queries if call.causal_from_first_key else length,
        head_size=head_size,
        bias=None if mask is None else value(mask).dtype,
        causal=call.is_causal,
        dropout=call.dropout_p != 0,
        saves_copy=keys is not call.key,
    ):
        return Skip(reason)
    return Rewrite(call.output, partial(_build, call, keys, values, mask, call.output), call.folded(keys, mask))


def _why_dropout_stays(p: object) -> str | None:
    if p == 0:
        return None
    if not isinstance(p, (int, float)) or not 0 < p <= 1:
        return "dropout_p is not a constant from 0 to 1"
    if config.fallback_random:
        return "dropout is on, and fallback_random asks for the random numbers of eager mode"
    if routing.is_inside_autograd_function():
        return "dropout is on inside an autograd function, such as a checkpoint, whose backward may draw it again"
    if settings.route() != "always":  # No guard keeps a checkpoint from reusing a graph that was compiled outside it.
        return "dropout is on, and a checkpoint that reused this graph would draw it again on stock's kernel"
    return None


def _build(call: AttentionCall, keys: Node, values: Node, mask: Node | None, output: Node, graph: Builder) -> Node:
    if call.causal_from_first_key:
        # No query sees a key past the last query's index. Without those, the first key and the last count alike.
        queries = graph.size(call.query, 2)
        keys, values = (graph.call(aten.slice.Tensor, x, 2, 0, queries) for x in (keys, values))
        if mask is not None and value(mask).ndim and not known(value(mask).shape[-1] == 1):
            mask = graph.call(aten.slice.Tensor, mask, value(mask).ndim - 1, 0, queries)
    # The op by which Inductor seeds its own random numbers.
    seed = graph.call(inductor_prims.seeds, 1, value(call.query).device) if call.dropout_p else None
    options = dict(bias=mask, scale=call.scale, causal=call.is_causal, dropout_p=call.dropout_p, seed=seed)
    return build_result(graph, graph.call(attention.OP, call.query, keys, values, **options), output)
