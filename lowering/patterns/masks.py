"""Attention masks: the user's own behind the one that SDPA prepared, SDPA's causal one, and spelled-out ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch.fx import Node

from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, constant_of, first_input, is_call, prims, same_shape, value

# What SDPA puts for False when it calls cuDNN, and the same rounded to bf16.
_CUDNN_FILLS = (-65504.0, -65536.0)

# A finite value under this, such as `finfo.min`, swallows any logit that is added to it in fp32.
FAR_BELOW = -1e30
# A key of an additive mask's meta: the same with its weightless keys dropped, so that the layers share it.
_WITH_DROPPED_KEYS = "cutlass_ops_with_dropped_keys"


@dataclass(frozen=True)
class Fill:
    """A logit stays where `condition` equals `keeps`, and becomes `number` elsewhere."""

    condition: Node
    keeps: bool
    number: float


def recover_mask(bias: Node, attention: Node) -> Node:
    """Returns the bool mask that the additive `bias` was made of, or else the bias, unpadded and unexpanded."""
    bias = _unexpanded(_unpadded(_unexpanded(bias)))
    if not is_call(bias, aten.where.self):
        return bias
    condition, kept, dropped = bias.args
    assert isinstance(condition, Node)
    fill = constant_of(dropped)
    drops_key = fill == -math.inf or (fill in _CUDNN_FILLS and _is_made_for_cudnn(bias, attention))
    if constant_of(kept) == 0 and drops_key and value(condition).device == value(bias).device:
        return _unexpanded(condition)
    return bias


def is_part_of_sdpa(node: Node) -> bool:
    """Returns whether the node was traced inside a call of `F.scaled_dot_product_attention`."""
    calls = node.meta.get("source_fn_stack")
    return bool(calls) and getattr(calls[-1][1], "__name__", None) == "scaled_dot_product_attention"  # type: ignore[index]


def build_causal_from_first_key(graph: Builder, query: Node, keys: Node, mask: Node | None) -> Node:
    """Returns `mask`, narrowed so that query `i` sees the keys from 0 to `i`."""
    device = value(query).device

    def count(tensor: Node) -> Node:
        length = graph.size(tensor, 2)
        return graph.call(
            prims.iota.default, length, start=0, step=1, dtype=torch.int64, device=device, requires_grad=False
        )

    causal = graph.call(aten.le.Tensor, count(keys), graph.call(aten.unsqueeze.default, count(query), 1))
    if mask is None:
        return causal
    if value(mask).dtype == torch.bool:
        return graph.call(aten.logical_and.default, causal, mask)
    never = graph.call(aten.full.default, [], -math.inf, dtype=value(mask).dtype, device=device)
    return graph.call(aten.where.self, causal, mask, never)


def drops_only(masks: Sequence[Node | Fill]) -> bool:
    """Returns whether the masks amount to a bool mask."""
    return all(isinstance(mask, Fill) and mask.number == -math.inf for mask in masks)


def build_one_mask(graph: Builder, masks: Sequence[Node | Fill]) -> Node:
    """Returns the mask that does what these do in turn. A node among them is added to the logits."""
    if drops_only(masks):
        kept = [_build_kept(graph, mask) for mask in masks if isinstance(mask, Fill)]
        return reduce(partial(graph.call, aten.logical_and.default), kept)
    bias = None
    for mask in masks:
        if isinstance(mask, Fill):
            options = dict(dtype=torch.float32, device=value(mask.condition).device)
            zero, fill = (graph.call(aten.full.default, [], number, **options) for number in (0.0, mask.number))
            bias = graph.call(aten.where.self, _build_kept(graph, mask), bias or zero, fill)
        elif bias is None:
            bias = _unexpanded(mask)
        else:
            bias = graph.call(aten.add.Tensor, graph.cast(bias, torch.float32), _unexpanded(mask))
    assert bias is not None
    if _WITH_DROPPED_KEYS not in bias.meta:
        bias.meta[_WITH_DROPPED_KEYS] = _build_with_dropped_keys(graph, bias)
    return bias.meta[_WITH_DROPPED_KEYS]


def _build_kept(graph: Builder, fill: Fill) -> Node:
    condition = _unexpanded(fill.condition)
    return condition if fill.keeps else graph.call(aten.logical_not.default, condition)


def _build_with_dropped_keys(graph: Builder, bias: Node) -> Node:
    """Returns the bias with -inf for each key that has no weight, so that its tile need not be read.

    A row that is all `finfo.min` stays so, and still attends to every key.
    """
    given = value(bias)
    if torch.finfo(given.dtype).min > FAR_BELOW:
        return bias
    gap = graph.call(aten.sub.Tensor, bias, graph.call(aten.amax.default, bias, [-1], True))
    never = graph.call(aten.full.default, [], -math.inf, dtype=given.dtype, device=given.device)
    return graph.call(aten.where.self, graph.call(aten.lt.Scalar, gap, FAR_BELOW), never, bias)


def _is_made_for_cudnn(bias: Node, attention: Node) -> bool:
    # In fp16 the fill is also `finfo.min`, which stays additive where the user wrote it.
    is_users_own = is_part_of_sdpa(attention) and not is_part_of_sdpa(bias)
    return attention.target is aten._scaled_dot_product_cudnn_attention.default and not is_users_own


def _unexpanded(mask: Node) -> Node:
    while is_call(mask, aten.expand.default):
        mask = first_input(mask)
    return mask


def _unpadded(mask: Node) -> Node:
    """Returns the mask before the efficient kernel padded it to aligned rows and sliced it back."""
    if not is_call(mask, aten.slice.Tensor) or not is_call(mask.args[0], aten.constant_pad_nd.default):
        return mask
    cut, padding = arguments(mask), arguments(first_input(mask))
    source = padding["self"]
    pads_the_end = len(padding["pad"]) == 2 and padding["pad"][0] == 0
    keeps_the_start = cut["start"] in (0, None) and cut["step"] == 1
    return source if pads_the_end and keeps_the_start and same_shape(value(source).shape, value(mask).shape) else mask
