"""A router: from logits to scores, the choice among them, perhaps by groups, and the weights of the chosen."""

from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from cutlass_ops.kernels.common.router import Rule
from cutlass_ops.lowering.nodes import (
    CAST,
    RESHAPES,
    arguments,
    aten,
    constant_of,
    first_input,
    is_call,
    is_output,
    is_tensor,
    only_user,
    same_shape,
    value,
)
from cutlass_ops.lowering.patterns.elements import Element, Tracer
from cutlass_ops.lowering.patterns.softmax import before_shift, softmax_input
from cutlass_ops.lowering.patterns.steps import MatchedNodes, is_float_cast

_MAX_STEPS = 8  # of a normalization


@dataclass(frozen=True)
class Router:
    logits: Node
    bias: Node | None
    rule: Rule
    weights: Node

    @staticmethod
    def of(topk: Node, ids: Node) -> "Router | None":
        """`topk` takes the largest of each row of a matrix, and `ids` are its indices."""
        given = arguments(topk)
        ranked, rule = _before_groups(given["self"], Rule(given["k"]))
        values = [user for user in topk.users if user is not ids and user.users]
        gathers = [
            user for user in ids.users if is_call(user, aten.gather.default) and user.args[1:3] in ((1, ids), (-1, ids))
        ]
        if len(values) + len(gathers) != 1:
            return None
        scores, bias = first_input(gathers[0]) if gathers else ranked, None
        if scores is not ranked:
            if not is_call(ranked, aten.add.Tensor) or scores not in ranked.args or arguments(ranked)["alpha"] != 1:
                return None
            bias = next((x for x in ranked.all_input_nodes if x is not scores), None)
            if not is_tensor(bias) or not _is_bias(bias, scores):
                return None
        logits, scoring = _before_scoring(scores)
        # A dropped expert's value is the fill, and its score is not. They are chosen only if too few are left.
        is_never_dropped = rule.kept_groups * value(scores).shape[1] // rule.groups >= rule.choices
        if values and rule.groups > 1 and not (is_never_dropped and scoring != "none" and rule.dropped_score <= 0):
            return None
        rule = replace(rule, scoring=scoring, scores_dtype=value(scores).dtype)
        return Router(logits, bias, *_weights((values or gathers)[0], rule))


def _is_bias(bias: Node, scores: Node) -> bool:
    tensor, experts = value(bias), value(scores).shape[1]
    fits = same_shape(tensor.shape, [experts]) or same_shape(tensor.shape, [1, experts])
    return fits and tensor.device == value(scores).device and tensor.dtype in (value(scores).dtype, torch.float32)


def _before_scoring(scores: Node) -> tuple[Node, str]:
    node = first_input(scores) if is_float_cast(scores) and value(first_input(scores)).itemsize == 4 else scores
    shifted = softmax_input(node) if is_call(node, aten.div.Tensor) and value(node).itemsize == 4 else None
    if logits := MatchedNodes().operand(shifted and before_shift(shifted)):
        return logits, "softmax"
    if is_call(node, aten.sigmoid.default) and (logits := MatchedNodes().operand(first_input(node))):
        return logits, "sigmoid"
    return scores, "none"


def _before_groups(masked: Node, rule: Rule) -> tuple[Node, Rule]:
    """Reads `where(is in one of the best groups, scores, fill)`. Without that, the scores are `masked` itself."""
    if not is_call(masked, aten.where.self) or value(masked).dtype != torch.float32:
        return masked, rule
    mask, scores, fill = (arguments(masked)[name] for name in ("condition", "self", "other"))
    if is_call(mask, aten.bitwise_not.default, aten.logical_not.default):
        mask, scores, fill = first_input(mask), fill, scores
    dropped, experts = constant_of(fill), value(masked).shape[1]
    if dropped is None or not is_call(mask, CAST) or value(scores).dtype != torch.float32:
        return masked, rule
    tracer = Tracer()
    flags = [tracer.origin(Element.of(first_input(mask), ("token", expert))) for expert in range(experts)]
    scatter = flags[0].node
    if (index := _marked(scatter)) is None or not is_output(index, 1, aten.topk.default):
        return masked, rule
    best = arguments(first_input(index))
    grouped, terms = _group_totals(best["self"])
    if grouped is None or first_input(grouped) is not scores or not _takes_best(best, 2):
        return masked, rule
    tokens, groups, size = value(grouped).shape
    fits = same_shape(value(scores).shape, value(masked).shape) and same_shape(value(scatter).shape, (tokens, groups))
    if not fits or not isinstance(size, int) or not same_shape([groups * size], [experts]):
        return masked, rule
    if any(flag[:2] != Element.of(scatter, ("token", expert // size))[:2] for expert, flag in enumerate(flags)):
        return masked, rule
    return scores, replace(rule, groups=groups, kept_groups=best["k"], group_terms=terms, dropped_score=float(dropped))


def _marked(marks: Node) -> Node | None:
    """Returns the `index` of `zeros.scatter(1, index, 1)`. Of one column, Inductor has made a comparison."""
    if is_call(marks, aten.scatter.value):
        given = arguments(marks)
        is_plain = constant_of(given["self"]) == 0 and given["value"] == 1 and given["dim"] in (1, -1)
        return given["index"] if is_plain else None
    choice = first_input(marks) if is_call(marks, CAST) else marks
    if not is_call(choice, aten.where.self) or list(map(constant_of, choice.args[1:])) != [1, 0]:
        return None
    if not is_call(equal := first_input(choice), aten.eq.Tensor) or len(equal.all_input_nodes) != 2:
        return None
    spread, row = equal.all_input_nodes
    if not is_call(spread, aten.expand.default) or not is_call(row, *RESHAPES):
        return None
    index, places = first_input(spread), first_input(row)
    if not is_call(places, torch.ops.prims.iota.default) or (places.kwargs["start"], places.kwargs["step"]) != (0, 1):
        return None
    fits = same_shape(value(row).shape, (1, value(marks).shape[-1])) and same_shape(value(index).shape[1:], [1])
    return index if fits else None


def _group_totals(totals: Node) -> tuple[Node | None, int]:
    """Returns the `[tokens, groups, size]` reshape whose best few these add up, and how many that is."""
    call = first_input(totals) if is_output(totals, 0, aten.max.dim) else totals
    if not is_call(call, aten.max.dim, aten.amax.default, aten.sum.dim_IntList):
        return None, 0
    given, terms = arguments(call), 1
    grouped = given["self"]
    if given["dim"] not in (-1, 2, [-1], [2]) or given["keepdim"] or value(totals).dtype != torch.float32:
        return None, 0
    if call.target is aten.sum.dim_IntList:
        if not is_output(grouped, 0, aten.topk.default) or not _takes_best(best := arguments(first_input(grouped)), 3):
            return None, 0
        grouped, terms = best["self"], best["k"]
    return grouped if is_call(grouped, *RESHAPES) and value(grouped).ndim == 3 else None, terms


def _takes_best(topk: dict[str, object], rank: int) -> bool:
    return bool(topk["largest"]) and topk["dim"] in (-1, rank - 1) and isinstance(topk["k"], int)


def _weights(chosen: Node, rule: Rule) -> tuple[Rule, Node]:
    """Follows the chosen scores through a normalization, a constant factor and casts."""
    last = _after_casts(chosen)
    steps = {last}
    while len(steps) <= _MAX_STEPS and (users := {user for node in steps for user in node.users} - steps):
        node = min(users)
        if len(users) == 1 and (normalized := _normalization(node, last, rule)):
            rule, last = normalized, _after_casts(node)
            break
        steps.add(node)
    product = only_user(last)
    if product and is_call(product, aten.mul.Tensor) and type(factor := product.args[1]) in (int, float):
        rule, last = replace(rule, factor=float(factor)), _after_casts(product)  # type: ignore[arg-type]
    return rule, last


def _normalization(result: Node, chosen: Node, rule: Rule) -> Rule | None:
    if not is_call(result, aten.div.Tensor):
        return None
    if (shifted := softmax_input(result)) and before_shift(shifted) is chosen:
        return replace(rule, normalization="softmax")
    total, eps = result.args[1], 0.0
    if isinstance(total, Node) and is_call(total, aten.add.Tensor) and arguments(total)["alpha"] == 1:
        total, eps = total.args[:2]  # type: ignore[assignment]
    if result.args[0] is not chosen or type(eps) not in (int, float) or not is_call(total, aten.sum.dim_IntList):
        return None
    given = arguments(total)  # type: ignore[arg-type]
    is_its_sum = given["self"] is chosen and given["dim"] in ([1], [-1]) and given["keepdim"]
    return replace(rule, normalization="sum", eps=float(eps)) if is_its_sum else None


def _after_casts(node: Node) -> Node:
    while (cast := only_user(node)) and is_float_cast(cast):
        node = cast
    return node
