"""Launches `latent_attention` in Triton, on any card: decode attention, between the up-projection's two halves."""

from dataclasses import replace

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.kernels.portable import decode_attention
from cutlass_ops.kernels.portable.attend import config as rules
from cutlass_ops.kernels.portable.attend.config import Config
from cutlass_ops.kernels.portable.attend.projection import project
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, rows: int) -> str:
    config = rules.for_latent(target, rows)
    return f"portable_latent_{config.rows}x{config.keys}"


def loses_to_stock(target: Target, rows: int) -> str | None:
    """Stock writes and reads keys and values for every head, which are several times the size of the cache."""
    return None


def launch(plan: Plan, request: AttentionRequest, config: Config | None = None) -> None:
    if request.out.numel() == 0:
        return
    assert request.latent is not None
    config = config or rules.for_latent(plan.target, request.rows)
    weight, scale = request.latent.weight, request.latent.weight_scale
    if weight is None:
        decode_attention.launch(plan, request, config)
        return
    with request.aligned(plan, out=16, q=16, cache=16) as request:
        q, out = (plan.empty((*request.q.shape[:3], request.k.shape[3]), request.q.dtype) for _ in range(2))
        project(plan, request.q, weight, scale, q, to_latent=True)
        decode_attention.launch(plan, replace(request, q=q, out=out), config)
        project(plan, out, weight, scale, request.out, to_latent=False)
