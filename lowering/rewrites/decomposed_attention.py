"""Attention written as matmul, softmax, matmul, with a few query tokens, becomes `decode_attention`."""

import operator
from functools import partial

from torch import Tensor
from torch._inductor import config
from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder, fake_result
from cutlass_ops.lowering.nodes import aten, can_run_as_one, hint, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.decomposed_attention import SAME_ORDER, DecomposedAttention, reads_softmax
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_limited_epilogue
from cutlass_ops.lowering.patterns.masks import build_one_mask, drops_only, is_part_of_sdpa
from cutlass_ops.lowering.patterns.repeat_kv import undo_repeat_kv
from cutlass_ops.lowering.patterns.sdpa import why_operands_are_unsupported
from cutlass_ops.lowering.rewrites.decode_attention import why_stock_is_better
from cutlass_ops.ops import decode_attention
from cutlass_ops.ops.decode_attention import MAX_QUERIES


def is_candidate(node: Node) -> bool:
    return reads_softmax(node) and not is_part_of_sdpa(node)


def rewrite(node: Node) -> Rewrite | Skip:
    call = DecomposedAttention.of(node)
    if call is None:
        return Skip(
            "it follows a softmax, but not one of q @ k.mT on [batch, heads, tokens, head size]"
            " with only a constant scale, a softcap, masks and sinks, in that order"
        )
    q, logits = value(call.query), call.logits
    if not known(q.shape[2] <= MAX_QUERIES):
        return Skip(f"attention that is spelled out is taken only with at most {MAX_QUERIES} query tokens")
    if known(q.shape[2] == 0):
        return Skip("there are no queries")
    if (steps := call.steps(node)) is None:
        return Skip("a gradient is needed, or something else reads the attention's logits or probabilities")
    if reason := why_operands_are_unsupported(q, _in_order(call.key, call), value(call.value), call.scale):
        return Skip(reason)
    if any(value(operand).device != q.device for operand in call.operands):
        return Skip("the operands are on different devices")
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts asks for the roundings of the logits and the probabilities")
    ending = match_limited_epilogue(node, None, q.dtype, lambda longer: not longer.folded)
    if ending is None:
        return Skip(f"the result is read in {value(node).dtype}, not in the query's dtype")
    if not can_run_as_one([*steps, ending.last]):
        return Skip("something is written, or the stream changes, between the two matmuls")

    keys, values = call.key, call.value
    if call.key_order == SAME_ORDER:
        keys, values = undo_repeat_kv(keys, values)
    saves_copy = keys is not call.key
    if reason := why_stock_is_better(q, value(values), masked=bool(logits.masks), saves_copy=saves_copy):
        return Skip(reason)
    if settings.route() != "always" and not all(
        known(x.stride(3) == 1) for x in (_in_order(keys, call), value(values))
    ):
        return Skip("the keys or the values are not contiguous within a head, so they would be copied")
    is_cached = hint(value(values).shape[2]) > hint(q.shape[2])
    if is_cached and (reason := routing.why_operand_would_be_stored(node, keys, values)):
        return Skip(reason)
    is_folded = {
        "softmax": True,
        "repeat_kv": saves_copy,
        "bool mask" if drops_only(logits.masks) else "additive mask": logits.masks,
        "softcap": logits.softcap,
        "sinks": logits.sinks,
    }
    folded = tuple(name for name in is_folded if is_folded[name])
    return Rewrite(ending.last, partial(_build, node, call, keys, values, ending), folded)


def _in_order(keys: Node, call: DecomposedAttention) -> Tensor:
    return fake_result(aten.permute.default, (keys, call.key_order), {})


def _build(node: Node, call: DecomposedAttention, keys: Node, values: Node, ending: Epilogue, graph: Builder) -> Node:
    query, logits = call.query, call.logits
    if call.key_order != SAME_ORDER:
        keys = graph.call(aten.permute.default, keys, list(call.key_order))
    attention = graph.call(
        decode_attention.OP,
        query,
        keys,
        values,
        # Ahead of every later attention, which may share it.
        mask=build_one_mask(graph.at(node), logits.masks) if logits.masks else None,
        scale=call.scale,
        softcap=logits.softcap,
        sinks=logits.sinks and graph.reshape(logits.sinks, [-1]),
        nan_if_masked=not call.is_safe,
    )
    result = graph.call(operator.getitem, attention, 0)
    return ending.build_shape(graph, graph.reshape(result, [-1, graph.size(query, 2), graph.size(query, 3)]))
