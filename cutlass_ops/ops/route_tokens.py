"""`route_tokens`: each token's experts and weights, and the sort of all pairs by expert. Only the pass calls it."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from cutlass_ops.kernels.common.router import MAX_CHOICES, MAX_EXPERTS, MAX_GROUPS, RouteRequest, Routes, Rule
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import limits
from cutlass_ops.ops.checks import FLOATS, check_bias, check_tensor, refuse_shape
from cutlass_ops.ops.operator import Call, Launch, Operator, Output


@dataclass
class RouteTokens(Call):
    """It returns the tensors of `Routes`. The fields from `choices` on are those of `Rule`."""

    logits: Tensor
    bias: Tensor | None
    weights_dtype: torch.dtype
    choices: int
    scoring: str
    scores_dtype: torch.dtype
    groups: int
    kept_groups: int
    group_terms: int
    dropped_score: float
    normalization: str
    eps: float
    factor: float

    name = "route_tokens"
    returns = "Tensor[]"

    def check(self) -> list[Output]:
        logits = self.logits
        check_tensor("logits", logits, FLOATS, logits.device)
        if logits.ndim != 2:
            refuse_shape("logits", logits, "[tokens, experts]")
        (tokens, experts), choices = logits.shape, self.choices
        check_bias("bias", self.bias, experts, logits.device)
        if reason := why_unsupported(self._rule(), experts):
            raise ValueError(reason)
        limits.check_count("logits", tokens * choices, "pairs")
        weights, ids = (Output((tokens, choices), dtype) for dtype in (self.weights_dtype, torch.int64))
        return [weights, ids, Output((experts,), torch.int32), *[Output((tokens * choices,), torch.int64)] * 4]

    def reference(self, *outs: Tensor) -> None:
        logits, experts = self.logits.float(), self.logits.shape[1]
        scores = (
            logits.softmax(1)
            if self.scoring == "softmax"
            else logits.sigmoid()
            if self.scoring == "sigmoid"
            else logits
        )
        scores = scores.to(self.scores_dtype)
        ranked = scores if self.bias is None else scores + self.bias
        if self.groups > 1:
            grouped = ranked.unflatten(1, (self.groups, -1))
            totals = grouped.float().topk(self.group_terms).values.sum(2)
            is_kept = torch.zeros_like(totals, dtype=torch.bool).scatter(1, _best(totals, self.kept_groups), True)
            ranked = grouped.where(is_kept[..., None], self.dropped_score).flatten(1)
        ids = _best(ranked, self.choices)
        weights = scores.gather(1, ids).float()
        if self.normalization != "none":
            is_sum = self.normalization == "sum"
            weights = weights / (weights.sum(1, keepdim=True) + self.eps) if is_sum else weights.softmax(1)
        sorted_ids, order = ids.flatten().sort(stable=True)
        offsets = (sorted_ids <= torch.arange(experts, device=ids.device)[:, None]).sum(1)
        routes = Routes(weights * self.factor, ids, offsets, sorted_ids, order, order // self.choices, order.argsort())
        for out, result in zip(outs, routes, strict=True):
            out.copy_(result)

    def launch(self, kernel: Launch, plan: Plan, *outs: Tensor) -> None:
        kernel(plan, RouteRequest(Routes(*outs), self.logits, self.bias, self._rule()))

    def _rule(self) -> Rule:
        return Rule(**{field.name: getattr(self, field.name) for field in fields(Rule)})


def why_unsupported(rule: Rule, experts: int) -> str | None:
    if not 0 < rule.choices <= min(experts, MAX_CHOICES) or experts > MAX_EXPERTS:
        return f"a token picks {rule.choices} of {experts} experts; the limits are {MAX_CHOICES} and {MAX_EXPERTS}"
    if not 0 < rule.kept_groups <= rule.groups <= MAX_GROUPS or experts % rule.groups:
        return f"{rule.kept_groups} of {rule.groups} groups are kept; there must be up to {MAX_GROUPS} equal ones"
    if not 0 < rule.group_terms <= min(2, experts // rule.groups):
        return f"a group's score has {rule.group_terms} terms; it must have one or two"
    if rule.scoring not in ("none", "softmax", "sigmoid") or rule.normalization not in ("none", "sum", "softmax"):
        return f"the scoring is {rule.scoring!r} and the normalization {rule.normalization!r}; one of them is unknown"
    return None


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count]


OPERATOR = Operator(RouteTokens)
OP = OPERATOR.overload
