"""The arguments that every attention kernel is given."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import Sizes, Strided
from cutlass_ops.kernels.common.attention.request import AttentionRequest, Latent, broadcast_view
from cutlass_ops.kernels.portable.program import null, strided
from cutlass_ops.kernels.runtime.plan import Plan


class Problem(NamedTuple):
    sizes: Sizes
    head_size: Any
    value_size: Any
    scale: Any
    q: Strided
    k: Strided
    v: Strided
    seqlens: Strided
    mask: Strided
    page_table: Strided


class Rope(NamedTuple):
    """The further columns of q and K in latent attention."""

    size: Any
    q: Strided
    k: Strided


class Outputs(NamedTuple):
    out: Strided
    lse: Strided
    sinks: Strided
    v_scale: Strided
    masked_row: Any = 0.0  # what a row with no live key and no sink gives


def problem_of(request: AttentionRequest, row_blocks: int) -> Problem:
    q, k, v = map(strided, (request.q, request.k, request.v))
    return Problem(
        request.sizes(row_blocks), request.q.shape[3], request.v.shape[3], float(request.scale), q, k, v,
        strided(request.seqlens, torch.int32), broadcast(request.mask), strided(request.page_table, torch.int32),
    )  # fmt: skip


def rope_of(plan: Plan, latent: Latent | None) -> Rope:
    if latent is None:
        return Rope(0, strided(None), strided(None))
    q, k = (strided(plan.with_aligned_rows(each)) for each in (latent.q_rope, latent.k_rope))
    return Rope(latent.q_rope.shape[3], q, k)


def outputs_of(request: AttentionRequest) -> Outputs:
    masked_row = math.nan if request.nan_if_masked else 0.0
    return Outputs(
        strided(request.out), strided(request.lse), strided(request.sinks), per_head(request.v_scale), masked_row
    )


def broadcast(mask: Tensor | None) -> Strided:
    return Strided(null(torch.bool)) if mask is None else broadcast_view(mask)


def per_head(scale: Tensor | None) -> Strided:
    return strided(scale) if scale is None or scale.numel() > 1 else Strided(scale)
