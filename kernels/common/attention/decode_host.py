"""The host's side of a decode kernel: its arguments, its share of the chip and its scratch memory."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.arguments import (
    PLAN_ENTRY_BYTES,
    RECORD_BYTES,
    Features,
)
from cutlass_ops.kernels.common.attention.views import ABSENT, broadcast_view, view
from cutlass_ops.kernels.runtime import compiler, layout, tuned
from cutlass_ops.kernels.runtime.layout import ceil_div, round_up
from cutlass_ops.kernels.runtime.target import gpu_target

_UNSPLIT_TILES = 2  # Reading this many takes less than combining would.
_TILES_FOR_TWO_CTAS = 16  # an SM; with fewer, the added pieces cost more to combine than a second CTA hides
_TILES_TO_BE_ALONE = 4  # an SM; with fewer, an early start is worth more than an even spread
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


def launch(
    choose: Callable[[tuple[Any, ...], int, int], Spec],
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
    """`choose` is given the fields of `Features`, the rows of a KV head, and the bytes that one copy may take."""
    batch, heads, queries, head_size = q.shape
    pool_pages, kv_heads, page_size, _ = k.shape
    capacity = page_size if page_table is None else page_size * page_table.shape[1]
    if out.numel() == 0:
        return
    if capacity == 0:  # There is nothing of these to read.
        mask = page_table = None
    result = out if layout.has_aligned_rows(out, 8) else torch.empty_like(out, memory_format=torch.contiguous_format)
    q = layout.with_aligned_rows(q, 4)
    copy_bytes = 16
    if not (layout.has_aligned_rows(k) and layout.has_aligned_rows(v) and head_size * k.element_size() % 16 == 0):
        copy_bytes, k, v = 8, layout.with_aligned_rows(k, 8), layout.with_aligned_rows(v, 8)

    ratio = heads // kv_heads
    dtypes = [None if tensor is None else tensor.dtype for tensor in (seqlens, mask, page_table, sinks)]
    mask_view = ABSENT if mask is None else broadcast_view(mask)
    mask_by_key = dtypes[1] == torch.bool and not (mask_view[2] or mask_view[3])
    spec = choose((q.dtype, k.dtype, head_size, *dtypes, softcap is not None, mask_by_key), ratio * queries, copy_bytes)
    row_blocks = ceil_div(ratio * queries, spec.rows)
    window = capacity + queries if window is None else min(window, capacity + queries)
    lookahead = 0 if causal else queries
    sizes = (
        batch,
        kv_heads,
        ratio,
        queries,
        row_blocks,
        capacity,
        window,
        lookahead,
        page_size.bit_length() - 1,
        pool_pages,
    )

    plan_heads = kv_heads if mask_view[2] else 1
    reach = capacity if mask is not None else min(capacity, window + queries - 1)
    if tuned.steers(num_splits):
        num_splits = tuned.pick_splits(
            gpu_target(out.get_device()), num_splits, batch * kv_heads * row_blocks, reach,
            kernel="cute_decode", q=q.shape, kv_heads=kv_heads, features=spec.features,
        )  # fmt: skip
    scratch, work = _share_out(spec, out.device, batch, kv_heads * row_blocks, plan_heads, reach, num_splits)
    arguments = (  # as in AttentionArguments
        sizes, work, float(scale), float(softcap or 0),
        view(q), view(k), view(v), view(result), view(lse), view(seqlens), mask_view, view(page_table),
        view(sinks), _per_head(k_scale), _per_head(v_scale), int(bool(nan_if_masked)),
    )  # fmt: skip
    compiler.launch(spec, out.get_device(), arguments)
    del scratch  # Only now may the allocator hand it to later work on this stream.
    if result is not out:
        out.copy_(result)


def _share_out(
    spec: Spec, device: torch.device, batch: int, units_each: int, plan_heads: int, keys: int, splits: int | None
) -> tuple[Tensor, tuple[int, ...]]:
    """The scratch memory, and the fields of `Work`."""
    units, tiles = batch * units_each, max(1, ceil_div(keys, spec.tile_keys))
    splits = splits or int(tiles <= _UNSPLIT_TILES)
    sm_count = gpu_target(device.index).sm_count
    ctas_per_sm = spec.ctas_per_sm if splits or units * tiles >= _TILES_FOR_TWO_CTAS * sm_count else 1
    ctas = min(sm_count * ctas_per_sm, units * (splits or tiles))
    records, slots = (ctas, 2 * ctas) if splits == 0 else (0, 0) if splits == 1 else (units, units * splits)
    lists = 0 if spec.features.mask is None else batch * plan_heads
    partials = records * RECORD_BYTES
    counts = partials + slots * spec.rows * (4 * spec.features.head_size + 16)
    entries = round_up(counts + 4 * lists, PLAN_ENTRY_BYTES)
    scratch = torch.empty(entries + lists * tiles * PLAN_ENTRY_BYTES, dtype=torch.uint8, device=device)
    base = scratch.data_ptr()
    # CTAs that start while the last kernel's are leaving may land two to an SM, unless two do not fit.
    is_alone = ctas <= sm_count and units * tiles >= _TILES_TO_BE_ALONE * sm_count
    shared = max(spec.shared_bytes, is_alone * _SHARED_PER_SM // 2)
    return scratch, (ctas, splits, records, base, base + partials, plan_heads, base + counts, base + entries, shared)


def _per_head(scale: Tensor | None) -> tuple[int, ...]:
    return ABSENT if scale is None else (scale.data_ptr(), 0 if scale.numel() == 1 else scale.stride(0), 0, 0, 0)
