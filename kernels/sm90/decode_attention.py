"""Launches `decode_attention` on Hopper."""

import torch

from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.attention.request import AttentionRequest, refuse_wide_heads
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.decode import config


def describe(target: Target, heads: int, kv_heads: int, queries: int, head_size: int) -> str:
    refuse_wide_heads(head_size)
    return config.choose(Features(torch.bfloat16, torch.bfloat16, head_size), heads // kv_heads * queries, 16).name


def loses_to_stock(
    target: Target,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    length: int,
    head_size: int,
    masked: bool,
    saves_copy: bool,
) -> str | None:
    refuse_wide_heads(head_size)
    if saves_copy:
        return None
    if masked and length <= 1024 and 16 <= 4 * batch * kv_heads * length * head_size / 2**20 <= 128:
        return "with so short a cache, looking for the tiles that the mask drops costs more than it is likely to save"
    if batch * kv_heads <= 2 and heads // kv_heads * queries >= 64 and length > 1024:
        return "with so many rows on so few KV heads, combining the splits costs more than they save"
    return None


def launch(plan: Plan, request: AttentionRequest) -> None:
    refuse_wide_heads(request.q.shape[3])
    decode_host.launch(plan, request, config.choose)
