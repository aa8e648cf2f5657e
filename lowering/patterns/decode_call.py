"""Attention with a few queries in one form, whether it is our op, a fused SDPA or spelled out."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.lowerings.extern import OUTPUT_ORDER
from cutlass_ops.lowering.nodes import FOLDED, arguments, aten, first_input, is_call, known, only_user, value
from cutlass_ops.lowering.patterns.decomposed_attention import SAME_ORDER, DecomposedAttention, reads_softmax
from cutlass_ops.lowering.patterns.epilogue import match_limited_epilogue
from cutlass_ops.lowering.patterns.masks import (
    build_causal_from_first_key,
    build_one_mask,
    drops_only,
    is_part_of_sdpa,
    recover_mask,
)
from cutlass_ops.lowering.patterns.sdpa import AttentionCall, build_result, is_decode, is_fused_sdpa, only_output
from cutlass_ops.ops import decode_attention
from cutlass_ops.ops.checks import FLOATS
from cutlass_ops.ops.decode_attention import MAX_QUERIES


@dataclass(frozen=True)
class DecodeCall:
    """`query`, `key` and `value` are `[B, H, tokens, width]`. The values may be narrower than the keys."""

    query: Node
    key: Node
    value: Node
    scale: float | None
    last: Node  # holds the result
    folded: tuple[str, ...]
    extras: tuple[str, ...]  # the names of what it has beyond lengths, a mask and causality
    # Given a tensor with as many tokens as the keys, returns those three as our ops take them.
    build_options: Callable[[Builder, Node], dict[str, Any]]
    build_last: Callable[[Builder, Node], Node]  # from a call of an op of ours

    @staticmethod
    def of(node: Node) -> "DecodeCall | None":
        if is_call(node, decode_attention.OP):
            return _of_our_op(node)
        if is_fused_sdpa(node):
            return _of_sdpa(node) if is_decode(node) else None
        return _of_spelled_out(node) if reads_softmax(node) else None


def _of_our_op(node: Node) -> DecodeCall | None:
    """The op takes no narrower values, so they come padded, and the result is cut again."""
    given, last = arguments(node), only_output(node)
    values = given["v"]
    if last and is_call(values, aten.constant_pad_nd.default):
        padding, cut, values = list(values.args[1]), only_user(last), first_input(values)
        is_cut = cut and is_call(cut, aten.slice.Tensor) and cut.args[1:] == (3, 0, value(values).shape[3])
        last = cut if is_cut and len(padding) == 2 and padding[0] == 0 <= padding[1] else None
    if last is None:
        return None
    # The cut leaves gaps, which a copy closes. One query's result needs none.
    turned = only_user(last) if known(value(last).shape[2] == 1) else None
    is_turned = turned and is_call(turned, aten.permute.default) and turned.args[1] == [0, 2, 1, 3]
    copy = only_user(turned) if turned and is_turned else None
    copy = copy if is_call(copy, aten.clone.default) else None

    def build_last(graph: Builder, attention: Node) -> Node:
        if OUTPUT_ORDER in node.meta:
            attention.meta[OUTPUT_ORDER] = node.meta[OUTPUT_ORDER]
        result = graph.call(operator.getitem, attention, 0)
        return graph.call(aten.permute.default, result, [0, 2, 1, 3]) if copy else result

    extras = "page_table", "window", "softcap", "sinks", "k_scale", "v_scale", "mask_plan"
    options = {name: given[name] for name in ("seqlens", "mask", "causal", "num_splits", "nan_if_masked")}
    return DecodeCall(
        given["q"], given["k"], values, given["scale"], copy or last, node.meta.get(FOLDED, ()),
        tuple(name for name in extras if given[name] is not None), lambda *_: options, build_last,
    )  # fmt: skip


def _of_sdpa(node: Node) -> DecodeCall | None:
    call = AttentionCall.of(node)
    if (output := call.output) is None or value(call.query).ndim != 4:
        return None
    if call.bias and (value(call.bias).dtype not in FLOATS or value(call.bias).device != value(call.query).device):
        return None
    mask = call.bias and recover_mask(call.bias, node)

    def build_options(graph: Builder, keys: Node) -> dict[str, Any]:
        whole = build_causal_from_first_key(graph, call.query, keys, mask) if call.causal_from_first_key else mask
        return {"mask": whole, "causal": call.causal_from_last_key}

    return DecodeCall(
        call.query, call.key, call.value, call.scale, output, call.folded(call.key, mask),
        ("dropout",) if call.dropout_p != 0 else (), build_options,
        lambda graph, attention: build_result(graph, attention, output),
    )  # fmt: skip


def _of_spelled_out(node: Node) -> DecodeCall | None:
    call = DecomposedAttention.of(node)
    if call is None or call.key_order != SAME_ORDER or config.emulate_precision_casts or call.steps(node) is None:
        return None
    q, logits = value(call.query), call.logits
    ending = match_limited_epilogue(node, None, q.dtype, lambda longer: not longer.folded)
    if (
        ending is None
        or not known(q.shape[2] <= MAX_QUERIES)
        or any(value(x).device != q.device for x in call.operands)
    ):
        return None
    # SDPA's math backend has made its bool mask additive.
    masks = logits.masks
    recovered = recover_mask(masks[0], node) if len(masks) == 1 and isinstance(masks[0], Node) else None
    kept = recovered if recovered and value(recovered).dtype not in FLOATS else None

    def build_options(graph: Builder, keys: Node) -> dict[str, Any]:
        mask = kept or (build_one_mask(graph.at(node), masks) if masks else None)
        return {"mask": mask, "nan_if_masked": not call.is_safe}

    def build_last(graph: Builder, attention: Node) -> Node:
        result = graph.call(operator.getitem, attention, 0)
        return ending.build_shape(graph, graph.reshape(result, [-1, *graph.sizes(result)[2:]]))

    folded: tuple[str, ...] = () if is_part_of_sdpa(node) else ("softmax",)
    folded += ("bool mask" if kept or drops_only(masks) else "additive mask",) if masks else ()
    extras = tuple(name for name in ("softcap", "sinks") if getattr(logits, name) is not None)
    return DecodeCall(
        call.query, call.key, call.value, call.scale, ending.last, folded, extras, build_options,
        build_last,
    )  # fmt: skip
