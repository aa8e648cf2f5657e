"""Every fused form of SDPA with a few query tokens becomes `decode_attention`."""

import math
import operator
from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.lowerings.extern import OUTPUT_ORDER
from cutlass_ops.lowering.lowerings.in_order import IN_ORDER
from cutlass_ops.lowering.nodes import arguments, aten, hint, hints, is_call, is_contiguous, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.masks import build_causal_from_first_key, recover_mask
from cutlass_ops.lowering.patterns.repeat_kv import undo_repeat_kv
from cutlass_ops.ops import decode_attention
from cutlass_ops.ops.attend.checks import MAX_HEAD_SIZE
from cutlass_ops.ops.checks import FLOATS, HALF
from cutlass_ops.ops.decode_attention import MAX_QUERIES

_GPU_FLASH = aten._scaled_dot_product_flash_attention.default
_FUSED_FORMS = (
    _GPU_FLASH,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)


@dataclass(frozen=True)
class AttentionCall:
    """The fused forms in one."""

    query: Node
    key: Node
    value: Node
    bias: Node | None
    dropout_p: float
    scale: float | None
    causal_from_last_key: bool  # as our op's `causal`
    causal_from_first_key: bool

    @staticmethod
    def of(node: Node) -> "AttentionCall":
        given = arguments(node)
        query, key = given["query"], given["key"]
        # SDPA's is_causal counts from the first key, but that of the GPU's flash op from the last.
        from_last = node.target is _GPU_FLASH or known(value(query).shape[-2] == value(key).shape[-2])
        return AttentionCall(
            query,
            key,
            given["value"],
            given.get("attn_bias", given.get("attn_mask")),
            given["dropout_p"],
            given["scale"],
            causal_from_last_key=given["is_causal"] and from_last,
            causal_from_first_key=given["is_causal"] and not from_last,
        )


def is_candidate(node: Node) -> bool:
    return is_call(node, *_FUSED_FORMS)


def rewrite(node: Node) -> Rewrite | Skip:
    call = AttentionCall.of(node)
    q, k, v = value(call.query), value(call.key), value(call.value)
    if q.ndim != 4:
        return Skip("the query is not [batch, heads, tokens, head size]")
    batch, heads, queries, head_size = hints(q.shape)
    if queries > MAX_QUERIES:
        return Skip(f"more than {MAX_QUERIES} query tokens")
    if not known(q.shape[2] <= MAX_QUERIES):
        return Skip(f"the number of query tokens is dynamic, and may be more than {MAX_QUERIES}")
    if call.dropout_p != 0:
        return Skip("dropout is on")
    output = _only_output(node)
    if output is None:
        return Skip("a gradient is needed, or something else reads the log-sum-exp")
    if q.dtype not in HALF or k.dtype != q.dtype or v.dtype != q.dtype:
        return Skip(f"the inputs are {q.dtype}, not bf16 or fp16")
    if head_size % 8 != 0 or not 0 < head_size <= MAX_HEAD_SIZE:
        return Skip(f"the head size is {head_size}, not a multiple of 8 up to {MAX_HEAD_SIZE}")
    if hints(k.shape) != hints(v.shape):
        return Skip("the keys and the values differ in shape")
    if hint(k.shape[0]) != batch or hint(k.shape[1]) == 0 or heads % hint(k.shape[1]) != 0:
        return Skip("the keys' batch or heads do not match the query's")
    if call.scale is not None and not (isinstance(call.scale, (int, float)) and math.isfinite(call.scale)):
        return Skip("the scale is not a finite constant")
    if call.bias is not None and (value(call.bias).dtype not in FLOATS or value(call.bias).device != q.device):
        return Skip("the mask is not bf16, fp16 or fp32 on the query's device")

    keys, values = undo_repeat_kv(call.key, call.value)
    mask = None if call.bias is None else recover_mask(call.bias, node)
    _, kv_heads, length, _ = hints(value(keys).shape)
    if reason := routing.why_stock_is_better(
        "decode_attention",
        q.device,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        length=length,
        head_size=head_size,
        masked=mask is not None or call.causal_from_first_key,
        saves_copy=keys is not call.key,
    ):
        return Skip(reason)
    folded = {
        "repeat_kv": keys is not call.key,
        "bool mask": mask is not None and value(mask).dtype not in FLOATS,
        "additive mask": mask is not None and value(mask).dtype in FLOATS,
        "is_causal": call.causal_from_first_key or call.causal_from_last_key,
    }
    build = partial(_build, call, keys, values, mask, output)
    return Rewrite(output, build, tuple(name for name, is_folded in folded.items() if is_folded))


def _only_output(node: Node) -> Node | None:
    """The node that takes the attention's result, if nothing reads the op's other outputs."""
    read = [user for user in node.users if user.users or user.target is not operator.getitem]
    return read[0] if len(read) == 1 and read[0].target is operator.getitem and read[0].args[1] == 0 else None


def _build(call: AttentionCall, keys: Node, values: Node, mask: Node | None, output: Node, graph: Builder) -> Node:
    if call.causal_from_first_key:
        mask = build_causal_from_first_key(graph, call.query, keys, mask)
    attention = graph.call(
        decode_attention.OP, call.query, keys, values, mask=mask, scale=call.scale, causal=call.causal_from_last_key
    )
    result = graph.call(operator.getitem, attention, 0)
    if is_contiguous(value(output)):
        return result
    # What follows was traced for SDPA's layout, in which the usual transpose and reshape cost nothing.
    strides = hints(value(output).stride())
    order = attention.meta[OUTPUT_ORDER] = [*sorted(range(3), key=lambda dim: -strides[dim]), 3]
    return graph.call(IN_ORDER, result, order)
