"""Launches `latent_attention` on Hopper. The up-projection's two halves are the Triton kernels of every card.

So is the attention of many heads, where arithmetic is the limit and Triton's WGMMA is the faster.
"""

from dataclasses import replace

import torch

from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.kernels.portable import latent_attention as portable
from cutlass_ops.kernels.portable.attend.projection import between_projections
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.decode import config


def describe(target: Target, rows: int) -> str:
    if rows > config.LATENT_ROWS:
        return portable.describe(target, rows)
    return config.choose(Features(torch.bfloat16, torch.bfloat16, 512, rope=64), rows, 16).name


def loses_to_stock(target: Target, rows: int) -> str | None:
    return None


def launch(plan: Plan, request: AttentionRequest) -> None:
    if request.rows > config.LATENT_ROWS or request.out.numel() == 0:
        portable.launch(plan, request)
        return
    with between_projections(plan, request) as request:
        assert request.latent is not None
        latent = request.latent._replace(q_rope=plan.with_aligned_rows(request.latent.q_rope, 4))
        on_rope = replace(request, v=plan.with_aligned_rows(latent.k_rope), latent=latent)
        decode_host.launch(plan, on_rope, config.choose)
