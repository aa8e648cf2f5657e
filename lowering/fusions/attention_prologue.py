"""The heads' norms, the rotary embedding and the cache's write go into the decode attention that follows them."""

from functools import partial
from typing import Any

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.kernels.common.attention.append import HEAD_MULTIPLE, MAX_RATIO
from cutlass_ops.kernels.runtime.limits import MAX_HEAD_SIZE
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.lowerings.extern import OUTPUT_ORDER
from cutlass_ops.lowering.nodes import (
    FOLDED,
    arguments,
    aten,
    can_run_as_one,
    is_call,
    known,
    only_user,
    value,
)
from cutlass_ops.lowering.outcome import Fusion, Skip
from cutlass_ops.lowering.patterns.cache_write import BATCH, CacheWrite
from cutlass_ops.lowering.patterns.elements import Element, build_view
from cutlass_ops.lowering.patterns.memory import is_in_memory
from cutlass_ops.lowering.patterns.rotary import HEAD, Heads, match_heads
from cutlass_ops.ops import decode_attention, fused_decode_attention


def fuse(node: Node) -> Fusion | Skip | None:
    if not is_call(node, decode_attention.OP):
        return None
    given = arguments(node)
    q, cache = value(given["q"]), value(given["k"])
    if not routing.fuses_layers(q.device) or not known(q.shape[2] == 1) or given["page_table"]:
        return None
    keys, values = CacheWrite.before(given["k"]), CacheWrite.before(given["v"])
    if keys is None or values is None:
        return None
    if reason := routing.why_disabled("attention_prologue"):
        return Skip(reason)
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    result = only_user(node)
    if given["return_lse"] or result is None or result.args[1:] != (0,):
        return Skip("the log-sum-exp is read")
    is_like = keys.is_saturated == values.is_saturated and (keys.is_saturated or cache.dtype == q.dtype)
    if not is_like or given["k_scale"] or given["v_scale"]:
        return Skip("the cache is scaled, or quantized by more than a clamp and a cast to e4m3")
    heads, kv_heads, size = q.shape[1], cache.shape[1], q.shape[3]
    if not all(isinstance(x, int) for x in (heads, kv_heads, size)) or size % HEAD_MULTIPLE:
        return Skip(f"the heads' number or size is dynamic, or the size is no multiple of {HEAD_MULTIPLE}")
    if size > MAX_HEAD_SIZE:
        return Skip(f"the head size is above {MAX_HEAD_SIZE}")
    if not 0 < heads <= MAX_RATIO * kv_heads:
        return Skip(f"a KV head has more than {MAX_RATIO} query heads")
    if keys.position != values.position:
        return Skip("the key and the value may go to different slots")
    if not (keys.is_in_place_for(node) and values.is_in_place_for(node)) or keys.cache is values.cache:
        return Skip("a cache is not an input that is written in place, or something else reads it")
    if not all(_has_aligned_heads(value(given[name])) for name in "kv"):
        return Skip("a cache's heads are not contiguous and aligned")

    query = match_heads([Element.of(given["q"], (BATCH, HEAD, 0, column)) for column in range(size)], node)
    key, new_value = match_heads(keys.head, keys.reader), match_heads(values.head, values.reader)
    if query is None or key is None or new_value is None or query.rotary != key.rotary or new_value.rotary:
        return Skip("the query and the key do not have the same rotary embedding")
    normed_query, normed_key = query.with_norm(node), key.with_norm(keys.reader)
    if normed_query and normed_key and _norm_kind(normed_query) == _norm_kind(normed_key):
        query, key = normed_query, normed_key
    for each in (query, key, new_value):
        if value(each.source.node).dtype != q.dtype or not is_in_memory(
            each.source.node, each.nodes | {keys.node, values.node, node, *keys.saturation, *values.saturation}
        ):
            return Skip("Inductor computes the query, the key or the value, in a kernel that writes the cache too")
    if not can_run_as_one([node, keys.node, values.node, *query.nodes, *key.nodes, *new_value.nodes]):
        return Skip("a tensor is written, or the stream changes, between its steps")
    folded = (
        *node.meta.get(FOLDED, ()),
        *["head norms"] * bool(key.norm),
        *["rotary"] * bool(key.rotary),
        "cache write",
    )
    return Fusion([result], partial(_build, node, (query, key, new_value), (keys, values)), folded)


def _has_aligned_heads(cache: Any) -> bool:
    *outer, inner = cache.stride()
    return known(inner == 1) and all(known(x * cache.itemsize % 16 == 0) for x in (*outer, cache.storage_offset()))


def _norm_kind(heads: Heads) -> tuple[object, ...] | None:
    norm = heads.norm
    return (norm.eps, norm.adds_one, value(norm.weight).dtype) if norm else None


def _build(node: Node, heads: tuple[Heads, ...], writes: tuple[CacheWrite, ...], graph: Builder) -> list[Node]:
    graph, given, (query, key, _), position = graph.at(node), arguments(node), heads, writes[0].position
    caches = [write.build_cache(graph) for write in writes]
    batch = {BATCH: graph.size(caches[0], 0)}
    counts = value(given["q"]).shape[1], *[value(caches[0]).shape[1]] * 2
    new = [each.source.build(graph, {**batch, HEAD: count}) for each, count in zip(heads, counts, strict=True)]
    options = {name: given[name] for name in fused_decode_attention.OF_ATTENTION}
    if query.norm and key.norm:
        options |= {"q_weight": query.norm.weight, "k_weight": key.norm.weight}
        options |= {"eps": key.norm.eps, "adds_one": key.norm.adds_one}
    if rotary := key.rotary:
        options |= {"cos": rotary.cos.build(graph, batch), "sin": rotary.sin.build(graph, batch)}
        options |= {"rotary": rotary.columns, "interleaved": rotary.interleaved}
    call = graph.call(
        fused_decode_attention.OP,
        *(graph.call(aten.unsqueeze.default, each, 2) for each in new),
        *caches,
        build_view(graph, *position.element[:2], batch),
        position_offset=position.offset,
        wraps=position.wraps,
        **options,
    )
    if OUTPUT_ORDER in node.meta:
        call.meta[OUTPUT_ORDER] = node.meta[OUTPUT_ORDER]
    for write in writes:  # Only its sizes may still be read.
        node.graph.erase_node(next(user for user in write.node.users if user.target is aten.copy_.default))
        write.node.replace_all_uses_with(write.cache, lambda user: user.target is aten.sym_size.int)
    return [call]
