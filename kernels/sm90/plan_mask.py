"""Launches `plan_mask` on Hopper."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import AttentionArguments, Features, Sizes, Work
from cutlass_ops.kernels.common.attention.decode_host import HALF_TILE_KEYS, with_plan
from cutlass_ops.kernels.common.attention.request import broadcast_view
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.decode.config import PlanSpec


def launch(plan: Plan, out: Tensor, mask: Tensor, causal: bool) -> None:
    batch, _, queries, keys = mask.shape
    if mask.numel():
        sizes = Sizes(batch, 1, 1, queries, 1, keys, window=keys + queries, lookahead=0 if causal else queries)
        arguments = AttentionArguments(sizes, with_plan(Work(plan_heads=1), out, batch), mask=broadcast_view(mask))
        plan.launch(PlanSpec(Features(torch.bfloat16, torch.bfloat16, 0, mask=mask.dtype), HALF_TILE_KEYS), arguments)


def describe(target: Target) -> str:
    return PlanSpec.name
