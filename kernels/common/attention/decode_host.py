"""The host's side of a decode kernel: its arguments, its share of the chip and its scratch memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import (
    COMBINED_COLUMNS,
    COMBINED_SPLITS,
    PLAN_ENTRY_BYTES,
    RECORD_BYTES,
    SECTOR_BYTES,
    Features,
    Work,
    partial_row_bytes,
)
from cutlass_ops.kernels.common.attention.request import AttentionRequest, broadcast_view
from cutlass_ops.kernels.runtime import compiler, tuned
from cutlass_ops.kernels.runtime.layout import COUNTER_BYTES, ceil_div, has_aligned_rows, round_up
from cutlass_ops.kernels.runtime.plan import Plan

HALF_TILE_KEYS = 64  # of a bf16 or fp16 cache, on Hopper
_UNSPLIT_TILES = 2  # Reading this many takes less than combining would.
_TILES_A_SPLIT = 3  # with a new token to write; fewer splits combine sooner
_TILES_FOR_TWO_CTAS = 16  # per SM; with fewer, the added splits cost more to combine than a second CTA hides
_TILES_TO_BE_ALONE = 4  # per SM; with fewer, an early start is worth more than an even spread
_IDLE_SHARE = 1 / 32  # of the CTAs, given up so that equal units get whole ones, and none changes its unit midway
_MOST_COMBINING_LOADS = 4  # one after another, by the last CTA; with more, the combine kernel is faster
_SHARED_PER_SM = 228 * 1024  # on Hopper and on Blackwell


class Spec(compiler.KernelSpec, Protocol):
    @property
    def features(self) -> Features: ...

    @property
    def rows(self) -> int: ...

    @property
    def tile_keys(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    @property
    def ctas_per_sm(self) -> int: ...

    @property
    def combines(self) -> bool:
        """Whether the last CTA on a unit can combine its splits."""


def launch(plan: Plan, request: AttentionRequest, choose: Callable[[Features, int, int], Spec]) -> None:
    """Launches the spec that `choose` returns for the features, a KV head's rows, and the bytes of one copy."""
    q, k, capacity = request.q, request.k, request.capacity
    (batch, _, queries, head_size), kv_heads = q.shape, k.shape[1]
    if request.out.numel() == 0:
        return
    if capacity == 0:  # There is nothing of these to read.
        request = replace(request, k=k[:, :, :0], v=request.v[:, :, :0], mask=None, page_table=None)
    is_aligned = has_aligned_rows(k) and has_aligned_rows(request.v) and head_size * k.itemsize % 16 == 0
    copy_bytes = 16 if is_aligned or request.append else 8

    features, mask = request.features, broadcast_view(request.mask)
    features = replace(features, mask_by_key=features.mask == torch.bool and not (mask.stride1 or mask.stride2))
    spec = choose(features, request.rows, copy_bytes)
    row_blocks = ceil_div(request.rows, spec.rows)
    reach = capacity if features.mask else min(capacity, request.sizes(row_blocks).window + queries - 1)
    splits = tuned.pick_splits(
        plan.target, request.num_splits, batch * kv_heads * row_blocks, reach,
        kernel="cute_decode", q=q.shape, kv_heads=kv_heads, features=replace(spec.features, append=None),
    )  # fmt: skip
    work = _share_out(plan, spec, request, kv_heads * row_blocks, kv_heads if mask.stride1 else 1, reach, splits)
    with request.aligned(plan, out=8, q=4, cache=copy_bytes) as request:
        plan.launch(spec, request.arguments(row_blocks, work))


def plan_bytes(lists: int, keys: int, tile_keys: int) -> int:
    """Returns the size of a mask's plan: room for each list's count, and then the entries. It may be symbolic."""
    return lists * (1 + (keys + tile_keys - 1) // tile_keys) * PLAN_ENTRY_BYTES


def with_plan(work: Work, mask_plan: Tensor, lists: int) -> Work:
    return work._replace(plan_counts=mask_plan, plan_entries=mask_plan[lists * PLAN_ENTRY_BYTES :])


def _share_out(
    plan: Plan, spec: Spec, request: AttentionRequest, units_each: int, plan_heads: int, keys: int, splits: int | None
) -> Work:
    """Shares the keys out over the chip, and allocates the scratch memory for that."""
    batch, head_size = request.q.shape[0], spec.features.head_size
    units, tiles = batch * units_each, max(1, ceil_div(keys, spec.tile_keys))
    splits = splits or int(tiles <= _UNSPLIT_TILES)
    sm_count = plan.target.sm_count
    ctas_per_sm = spec.ctas_per_sm if splits or units * tiles >= _TILES_FOR_TWO_CTAS * sm_count else 1
    most_splits = ceil_div(tiles, _TILES_A_SPLIT if spec.features.append else 2 if spec.features.rope else 1)
    ctas = min(sm_count * ctas_per_sm, units * (splits or most_splits))
    if not splits and ctas % units <= _IDLE_SHARE * ctas:
        ctas -= ctas % units
    records, slots = (min(units, ctas), 2 * ctas) if splits == 0 else (0, 0) if splits == 1 else (units, units * splits)
    rounds = ceil_div(splits or min(ceil_div(ctas, units_each), tiles), COMBINED_SPLITS)
    loads = ceil_div(request.rows * ceil_div(head_size, COMBINED_COLUMNS), 4) * rounds
    combines = records > 0 and spec.combines and loads <= _MOST_COMBINING_LOADS

    is_planned = request.mask_plan is not None
    lists = 0 if spec.features.mask is None else batch * plan_heads
    partials = round_up(units * COUNTER_BYTES if combines else records * RECORD_BYTES, SECTOR_BYTES)
    own_plan = round_up(partials + slots * spec.rows * partial_row_bytes(head_size), PLAN_ENTRY_BYTES)
    scratch = plan.empty([own_plan + (0 if is_planned else plan_bytes(lists, keys, spec.tile_keys))], torch.uint8)
    # CTAs that start while the last kernel's are leaving may land two to an SM, unless two do not fit.
    is_alone = ctas <= sm_count and (units * tiles >= _TILES_TO_BE_ALONE * sm_count or bool(spec.features.append))
    work = Work(
        ctas, splits, 0 if combines else records, scratch, scratch[partials:], plan_heads,
        shared_bytes=max(spec.shared_bytes, is_alone * _SHARED_PER_SM // 2), counters=scratch if combines else 0,
        is_planned=int(is_planned),
    )  # fmt: skip
    return with_plan(work, scratch[own_plan:] if request.mask_plan is None else request.mask_plan, lists)
