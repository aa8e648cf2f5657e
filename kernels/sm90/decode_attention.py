"""Launches `decode_attention` on Hopper."""

import functools
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.decode import config
from cutlass_ops.kernels.sm90.decode.config import DecodeSpec


def describe(target: Target, heads: int, kv_heads: int, queries: int, head_size: int) -> str:
    return _spec((torch.bfloat16, torch.bfloat16, head_size), heads // kv_heads * queries, 16).name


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
    if saves_copy:
        return None
    if masked and length <= 1024 and 16 <= 4 * batch * kv_heads * length * head_size / 2**20 <= 128:
        return "with so short a cache, looking for the tiles that the mask drops costs more than it is likely to save"
    if batch * kv_heads <= 2 and heads // kv_heads * queries >= 64 and length > 1024:
        return "with so many rows on so few KV heads, combining the splits costs more than they save"
    return None


def launch(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None,
    mask: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    num_splits: int | None,
    nan_if_masked: bool = False,
) -> None:
    decode_host.launch(
        _spec, out, lse, q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale,
        num_splits, nan_if_masked,
    )  # fmt: skip


@functools.cache
def _spec(features: tuple[Any, ...], rows: int, copy_bytes: int) -> DecodeSpec:
    return config.choose(Features(*features), rows, copy_bytes)
