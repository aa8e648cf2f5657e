"""Launches `route_tokens` on Hopper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.router import RouteRequest, Rule
from cutlass_ops.kernels.gemm.arguments import ABSENT, View, view_of
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target

MAX_WARPS = 16
_MIN_WARPS = 4


class RouteArguments(NamedTuple):
    tokens: Any = 0
    warps: Any = 0
    logits: View = ABSENT
    bias: View = ABSENT
    weights: Any = 0  # This and the rest are the addresses of the contiguous outputs.
    ids: Any = 0
    offsets: Any = 0
    sorted_ids: Any = 0
    order: Any = 0
    sorted_tokens: Any = 0
    places: Any = 0


@dataclass(frozen=True)
class RouteSpec:
    rule: Rule
    experts: int
    logits: torch.dtype
    bias: torch.dtype | None
    weights: torch.dtype

    arch = "sm_90a"
    name = "sm90_route"

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.router.kernel import Router

        return Router(self), RouteArguments()


def launch(plan: Plan, request: RouteRequest) -> None:
    logits, bias, (tokens, experts) = request.logits, request.bias, request.logits.shape
    if tokens == 0:
        plan.call(Tensor.zero_, request.routes.offsets)
        return
    spec = RouteSpec(
        request.rule, experts, logits.dtype, None if bias is None else bias.dtype, request.routes.weights.dtype
    )
    warps = min(max(tokens, _MIN_WARPS), MAX_WARPS)
    plan.launch(spec, RouteArguments(tokens, warps, view_of(logits), view_of(bias), *request.routes))


def describe(target: Target) -> str:
    return RouteSpec.name
