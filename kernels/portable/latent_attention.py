"""Launches `latent_attention` in Triton, on any card: decode attention, between the up-projection's two halves."""

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.kernels.portable import decode_attention
from cutlass_ops.kernels.portable.attend import config as rules
from cutlass_ops.kernels.portable.attend.config import Config
from cutlass_ops.kernels.portable.attend.projection import between_projections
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
    with between_projections(plan, request) as request:
        decode_attention.launch(plan, request, config or rules.for_latent(plan.target, request.rows))
