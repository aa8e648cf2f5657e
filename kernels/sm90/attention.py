"""Launches `attention` on Hopper."""

import functools
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention import prefill_host
from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.common.attention.views import ABSENT, broadcast_view, view
from cutlass_ops.kernels.runtime import compiler, layout
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, gpu_target
from cutlass_ops.kernels.sm90.prefill import config
from cutlass_ops.kernels.sm90.prefill.config import TILE_ROWS, PrefillSpec

_GROUP_BYTES = 16 * 2**20  # of K and V in use at once; each half of the L2 may hold a copy


def describe(target: Target, head_size: int, bias: torch.dtype | None) -> str:
    return config.choose(Features(torch.bfloat16, torch.bfloat16, head_size, mask=bias), bias is not None).name


def loses_to_stock(
    target: Target,
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    length: int,
    head_size: int,
    bias: torch.dtype | None,
    causal: bool,
    dropout: bool,
    saves_copy: bool,
) -> str | None:
    if saves_copy or bias is not None:
        return None
    if not (causal or dropout) and (head_size <= 64 or length < 2048):
        return "cuDNN is as fast with no mask, where the heads are narrow or the keys few"
    if queries <= 32 and batch * heads > target.sm_count:
        return f"so few queries leave most of our tile of {TILE_ROWS} empty"
    if 2 * batch * heads * ceil_div(queries, TILE_ROWS) < target.sm_count and length >= 4 * queries:
        return "so few queries do not fill the card, and our kernel does not split the keys"
    return None


def launch(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seqlens: Tensor | None,
    page_table: Tensor | None,
    scale: float,
    window: int | None,
    causal: bool,
    dropout_p: float,
    seed: Tensor | None,
) -> None:
    batch, heads, queries, head_size = q.shape
    pool_pages, kv_heads, page_size, _ = k.shape
    capacity = page_size if page_table is None else page_size * page_table.shape[1]
    if out.numel() == 0 or capacity == 0:
        prefill_host.write_no_keys(out, lse)
        return
    result = out if layout.has_aligned_rows(out, 8) else torch.empty_like(out, memory_format=torch.contiguous_format)
    q, k, v = map(layout.with_aligned_rows, (q, k, v))
    dtypes = [None if tensor is None else tensor.dtype for tensor in (seqlens, bias, page_table)]
    bias_view = ABSENT if bias is None else broadcast_view(bias)
    staged = bias is not None and bias_view[4] == 1 and layout.has_aligned_rows(bias)
    planned = bias is not None and prefill_host.is_worth_planning(bias.dtype, bias_view[2], bias_view[3])
    spec = _spec((q.dtype, q.dtype, head_size, *dtypes), staged, planned, seed is not None, not scale > 1e-30)

    ratio, blocks, device = heads // kv_heads, ceil_div(queries, TILE_ROWS), out.device
    items = batch * heads * blocks
    ctas = min(items, gpu_target(device.index).sm_count)
    counter = torch.zeros(1, dtype=torch.int32, device=device) if items > ctas else None
    states = None
    if planned:
        extents = (size if stride else 1 for size, stride in zip((batch, heads, blocks), bias_view[1:4], strict=True))
        states = torch.empty(*extents, ceil_div(capacity, spec.tile_keys), dtype=torch.uint8, device=device)
    window = capacity + queries if window is None else min(window, capacity + queries)
    lookahead, page_shift = 0 if causal else queries, page_size.bit_length() - 1
    attention = (  # as in AttentionArguments
        (batch, kv_heads, ratio, queries, blocks, capacity, window, lookahead, page_shift, pool_pages),
        (ctas, 0, 0, 0, 0, 0, 0, 0, 0), float(scale), 0.0,
        view(q), view(k), view(v), view(result), view(lse), view(seqlens), bias_view, view(page_table),
        ABSENT, ABSENT, ABSENT, 0,
    )  # fmt: skip
    group = min(max(_GROUP_BYTES // (4 * capacity * head_size), 1) * ratio, batch * heads)
    scratch = view(counter)[0], ABSENT if states is None else broadcast_view(states)
    dropping = view(seed)[0], *prefill_host.dropout_terms(dropout_p)
    compiler.launch(spec, out.get_device(), (attention, group, *scratch, dropping))
    if result is not out:
        out.copy_(result)


@functools.cache
def _spec(features: tuple[Any, ...], *options: bool) -> PrefillSpec:
    return config.choose(Features(*features), *options)
