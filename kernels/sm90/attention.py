"""Launches `attention` on Hopper."""

import torch

from cutlass_ops.kernels.common.attention.arguments import (
    DropoutArgs,
    Features,
    PrefillArguments,
    Work,
    partial_row_bytes,
)
from cutlass_ops.kernels.common.attention.request import AttentionRequest, broadcast_view, refuse_wide_heads, view
from cutlass_ops.kernels.runtime.layout import ceil_div, has_aligned_rows
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.prefill import config
from cutlass_ops.kernels.sm90.prefill.config import TILE_ROWS

_GROUP_BYTES = 16 * 2**20  # of K and V in use at once; each half of the L2 may hold a copy
_FEWEST_SPLIT_TILES = 2
_COMBINING_TILES = 5  # Attending to this many takes as long as combining splits does.


def describe(target: Target, head_size: int, bias: torch.dtype | None, narrow_values: int | None = None) -> str:
    refuse_wide_heads(head_size)
    features = Features(torch.bfloat16, torch.bfloat16, head_size, mask=bias, narrow_values=narrow_values)
    return config.choose(features, bias is not None).name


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
    refuse_wide_heads(head_size)
    if saves_copy or bias is not None:
        return None
    if not (causal or dropout) and (head_size <= 64 or length < 2048):
        return "cuDNN is as fast with no mask, where the heads are narrow or the keys few"
    if queries * (heads // kv_heads) <= 32 and batch * heads > target.sm_count:
        return f"so few queries leave most of our tile of {TILE_ROWS} empty"
    if dropout and 2 * batch * heads * ceil_div(queries, TILE_ROWS) < target.sm_count and length >= 4 * queries:
        return "so few queries do not fill the card, and with dropout our kernel does not split the keys"
    return None


def launch(plan: Plan, request: AttentionRequest) -> None:
    (batch, heads, queries, head_size), bias, capacity = request.q.shape, request.mask, request.capacity
    refuse_wide_heads(head_size)
    if request.out.numel() == 0 or capacity == 0:
        request.write_no_keys(plan)
        return
    bias_view, planned = broadcast_view(bias), request.is_mask_worth_planning
    staged = bias is not None and bias_view.stride3 == 1 and has_aligned_rows(bias)
    spec = config.choose(request.features, staged, planned, request.seed is not None, not request.scale > 1e-30)

    kv_heads, sm_count = request.k.shape[1], plan.target.sm_count
    pack_bits = _pack_bits(heads // kv_heads, queries) if bias is None else 0
    packs, blocks = ceil_div(heads // kv_heads, 1 << pack_bits), ceil_div(queries, TILE_ROWS >> pack_bits)
    whole_tiles, reach = batch * kv_heads * packs * blocks, min(capacity, request.sizes(blocks).window + queries)
    splits = 1 if spec.dropout else _splits(sm_count, whole_tiles, ceil_div(reach, spec.tile_keys))
    work = Work(min(whole_tiles * splits, sm_count), splits)
    if splits > 1:
        units = batch * kv_heads * ceil_div(request.rows, TILE_ROWS)
        partials = plan.empty((units, splits, TILE_ROWS, partial_row_bytes(spec.features.value_size)), torch.uint8)
        work = work._replace(record_count=units, partials=partials)
    counter = plan.zeros([1], torch.int32) if whole_tiles * splits > sm_count else None
    states = None
    if planned:
        extents = (size if stride else 1 for size, stride in zip((batch, heads, blocks), bias_view[1:4], strict=True))
        states = plan.empty((*extents, ceil_div(capacity, spec.tile_keys)), torch.uint8)
    group = min(max(_GROUP_BYTES // (4 * capacity * head_size), 1) * packs, batch * kv_heads * packs)
    dropout = DropoutArgs(view(request.seed).address, *request.dropout_terms)
    with request.aligned(plan, out=8, q=16, cache=16) as request:
        rest = group, view(counter).address, broadcast_view(states), dropout, pack_bits
        plan.launch(spec, PrefillArguments(request.arguments(blocks, work), *rest))


def _pack_bits(ratio: int, queries: int) -> int:
    """Heads that share their keys also share a tile, if that leaves fewer tiles."""
    return min(range(4), key=lambda bits: ceil_div(ratio, 1 << bits) * ceil_div(queries, TILE_ROWS >> bits))


def _splits(sm_count: int, work_tiles: int, key_tiles: int) -> int:
    """Returns into how many parts to cut the keys, so that few queries fill the card."""
    each = max(ceil_div(key_tiles, max(sm_count // work_tiles, 1)), _FEWEST_SPLIT_TILES)
    return ceil_div(key_tiles, each) if key_tiles - each >= _COMBINING_TILES else 1
