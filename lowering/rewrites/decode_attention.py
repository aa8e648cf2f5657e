"""Every fused form of SDPA with a few query tokens becomes `decode_attention`."""

from functools import partial

from torch import Tensor
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import hints, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.masks import build_causal_from_first_key, recover_mask
from cutlass_ops.lowering.patterns.repeat_kv import undo_repeat_kv
from cutlass_ops.lowering.patterns.sdpa import AttentionCall, build_result, is_decode, is_fused_sdpa
from cutlass_ops.ops import decode_attention


def is_candidate(node: Node) -> bool:
    return is_fused_sdpa(node) and is_decode(node)


def rewrite(node: Node) -> Rewrite | Skip:
    call = AttentionCall.of(node)
    if call.dropout_p != 0:
        return Skip("dropout is on")
    if reason := call.why_unsupported():
        return Skip(reason)
    assert call.output is not None

    keys, values = undo_repeat_kv(call.key, call.value)
    mask = None if call.bias is None else recover_mask(call.bias, node)
    masked = mask is not None or call.causal_from_first_key
    if reason := why_stock_is_better(value(call.query), value(values), masked, saves_copy=keys is not call.key):
        return Skip(reason)
    return Rewrite(call.output, partial(_build, call, keys, values, mask, call.output), call.folded(keys, mask))


def why_stock_is_better(q: Tensor, v: Tensor, masked: bool, saves_copy: bool) -> str | None:
    batch, heads, queries, head_size = hints(q.shape)
    _, kv_heads, length, _ = hints(v.shape)
    return routing.why_stock_is_better(
        "decode_attention",
        q.device,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        length=length,
        head_size=head_size,
        masked=masked,
        saves_copy=saves_copy,
    )


def _build(call: AttentionCall, keys: Node, values: Node, mask: Node | None, output: Node, graph: Builder) -> Node:
    if call.causal_from_first_key:
        mask = build_causal_from_first_key(graph, call.query, keys, mask)
    attention = graph.call(
        decode_attention.OP, call.query, keys, values, mask=mask, scale=call.scale, causal=call.causal_from_last_key
    )
    return build_result(graph, attention, output)
