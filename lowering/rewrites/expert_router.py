"""The router of a few tokens, from its logits to the sort by expert, becomes `route_tokens`."""

from dataclasses import asdict
from functools import partial

from torch._inductor import config
from torch.fx import Node

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, can_run_as_one, hint, is_call, readers_of, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.expert_matmuls import chosen_experts
from cutlass_ops.lowering.patterns.expert_replacing import replace_now
from cutlass_ops.lowering.patterns.routed_sort import RoutedSort
from cutlass_ops.lowering.patterns.router import Router
from cutlass_ops.lowering.rewrites import expert_topk
from cutlass_ops.ops import decode_attention, route_tokens
from cutlass_ops.ops.checks import FLOATS

MAX_TOKENS = 32  # One CTA routes them all, 16 at a time.


def is_candidate(node: Node) -> bool:
    if not is_call(node, aten.topk.default):
        return False
    given = arguments(node)
    scores = value(given["self"])
    if scores.device.type not in expert_topk.DEVICES or scores.dtype not in FLOATS or scores.ndim != 2:
        return False
    if not (given["largest"] and given["dim"] in (-1, 1) and isinstance(given["k"], int)):
        return False
    tokens, experts = scores.shape
    # A dynamic number of tokens stays small only in a decode step.
    is_step = isinstance(tokens, int) or node.graph.find_nodes(
        op="call_function", target=decode_attention.OP, sort=False
    )
    is_few = isinstance(experts, int) and bool(is_step) and 0 < (hint(tokens) or 0) <= MAX_TOKENS
    return is_few and routing.fuses_layers(scores.device) and chosen_experts(node) is not None


def rewrite(node: Node) -> Rewrite | Skip:
    if reason := routing.why_disabled("router"):
        return Skip(reason)
    if config.emulate_precision_casts:
        return Skip("emulate_precision_casts keeps the rounding of each step")
    ids = chosen_experts(node)
    if ids is None or (router := Router.of(node, ids)) is None:
        return Skip("the experts' weights are not the scores that they were chosen by, less a bias")
    if reason := route_tokens.why_unsupported(router.rule, value(router.logits).shape[1]):
        return Skip(reason)
    if not arguments(node)["sorted"] and any(x.op == "output" for x in (*readers_of(ids), *readers_of(router.weights))):
        return Skip("the choice is returned in the order of PyTorch's own kernel")
    if not can_run_as_one([min(router.logits.users), node, router.weights]):
        return Skip("a tensor is written, or the stream changes, between its steps")
    rule = router.rule
    steps = {rule.scoring: rule.scoring != "none", "bias": router.bias, "groups": rule.groups > 1, "top-k": True}
    steps |= {"normalization": rule.normalization != "none", "sort": True}
    return Rewrite(ids, partial(_build, node, router), tuple(filter(steps.get, steps)))


def _build(topk: Node, router: Router, graph: Builder) -> Node:
    graph = graph.at(topk)
    bias = router.bias and graph.reshape(router.bias, [-1])
    sort = RoutedSort(
        graph.call(route_tokens.OP, router.logits, bias, value(router.weights).dtype, **asdict(router.rule))
    )
    weights = sort.build(graph, "weights")
    replace_now(graph, router.weights, lambda _: weights)
    return sort.build(graph, "ids")
