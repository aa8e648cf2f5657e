"""The argument checks that both attention ops make."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from cutlass_ops.ops.checks import HALF, INDICES, check_tensor, refuse_shape

MAX_HEAD_SIZE = 256


def checked_capacity(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None,
    page_table: Tensor | None,
    cache_dtypes: Collection[torch.dtype],
) -> int:
    """Returns S, the most keys that a sequence can have."""
    device = q.device
    check_tensor("q", q, HALF, device)
    check_tensor("k", k, cache_dtypes, device)
    check_tensor("v", v, (k.dtype,), device)
    if q.ndim != 4:
        refuse_shape("q", q, "[B, Hq, Q, D]")
    batch, heads, _, head_size = q.shape
    if head_size % 8 != 0 or not 0 < head_size <= MAX_HEAD_SIZE:
        refuse_shape("q", q, f"[B, Hq, Q, D] with D a multiple of 8 from 8 to {MAX_HEAD_SIZE}")
    if k.ndim != 4 or k.shape[3] != head_size or (page_table is None and k.shape[0] != batch):
        refuse_shape("k", k, f"[B, Hkv, S, D] with B = {batch} and D = {head_size}, or pages with a page_table")
    _, kv_heads, slots, _ = k.shape
    if kv_heads == 0 or heads % kv_heads != 0:
        refuse_shape("k", k, f"[B, Hkv, S, D] with Hkv a divisor of q's {heads} heads")
    if v.shape != k.shape:
        refuse_shape("v", v, f"{list(k.shape)}, as k")
    if seqlens is not None:
        check_tensor("seqlens", seqlens, INDICES, device)
        if seqlens.shape != (batch,):
            refuse_shape("seqlens", seqlens, f"[B] = [{batch}]")
    if page_table is None:
        return slots
    check_tensor("page_table", page_table, INDICES, device)
    if seqlens is None:
        raise ValueError("seqlens is None; it must be given with a page_table")
    if page_table.ndim != 2 or page_table.shape[0] != batch:
        refuse_shape("page_table", page_table, f"[B, pages] with B = {batch}")
    if int(slots).bit_count() != 1:
        refuse_shape("k", k, "[P, Hkv, page, D] with the page size a power of two")
    return slots * page_table.shape[1]


def check_mask(name: str, mask: Tensor, dtypes: Collection[torch.dtype], q: Tensor, capacity: int) -> None:
    check_tensor(name, mask, dtypes, q.device)
    full = (*q.shape[:3], capacity)
    if mask.ndim > 4 or any(size != 1 and size != to for size, to in zip(mask.shape[::-1], full[::-1])):  # noqa: B905
        refuse_shape(name, mask, f"broadcastable to [B, Hq, Q, S] = {list(full)}")


def check_scale_and_window(scale: float | None, window: int | None) -> None:
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; it must be at least 1 (the query's own token), or None")
