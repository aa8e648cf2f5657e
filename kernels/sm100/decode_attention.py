"""Launches `decode_attention` on Blackwell, with every argument that it has on Hopper."""

from functools import partial

import torch

from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.attention.request import AttentionRequest, refuse_wide_heads
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90 import decode_attention as hopper
from cutlass_ops.kernels.sm100.decode import config
from cutlass_ops.kernels.sm100.decode.config import DecodeSpec


def describe(target: Target, heads: int, kv_heads: int, queries: int, head_size: int) -> str:
    return _in_bf16(target, head_size, heads // kv_heads * queries).name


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
    """Nothing has been timed on Blackwell. Hopper's rules concern the plan and the combining, which are the same."""
    if not saves_copy and heads // kv_heads * queries > 2 * _in_bf16(target, head_size, config.UNIT_ROWS[-1]).rows:
        return "with so many rows on each KV head, the kernel would read the cache more than twice"
    return hopper.loses_to_stock(target, batch, heads, kv_heads, queries, length, head_size, masked, saves_copy)


def launch(plan: Plan, request: AttentionRequest) -> None:
    refuse_wide_heads(request.q.shape[3])
    decode_host.launch(plan, request, partial(config.choose, arch=plan.target.arch))


def _in_bf16(target: Target, head_size: int, rows: int) -> DecodeSpec:
    refuse_wide_heads(head_size)
    return config.choose(Features(torch.bfloat16, torch.bfloat16, head_size), rows, 16, target.arch)
