"""The argument checks that the attention ops share."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime.limits import MAX_WIDE_HEAD_SIZE
from cutlass_ops.ops.checks import HALF, INDICES, check_are_tensors, check_tensor, refuse_shape


def checked_capacity(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None,
    page_table: Tensor | None,
    cache_dtypes: Collection[torch.dtype],
    takes_narrow_values: bool = False,
) -> int:
    """Returns S, the most keys that a sequence can have."""
    device = q.device
    check_query("q", q, MAX_WIDE_HEAD_SIZE)
    check_tensor("k", k, cache_dtypes, device)
    check_tensor("v", v, (k.dtype,), device)
    batch, heads, _, head_size = q.shape
    if k.ndim != 4 or k.shape[3] != head_size or (page_table is None and k.shape[0] != batch):
        refuse_shape("k", k, f"[B, Hkv, S, D] with B = {batch} and D = {head_size}, or pages with a page_table")
    kv_heads = k.shape[1]
    if kv_heads == 0 or heads % kv_heads != 0:
        refuse_shape("k", k, f"[B, Hkv, S, D] with Hkv a divisor of q's {heads} heads")
    if takes_narrow_values:
        if v.ndim != 4 or v.shape[:3] != k.shape[:3] or v.shape[3] % 8 != 0 or not 0 < v.shape[3] <= head_size:
            refuse_shape("v", v, f"{list(k.shape)}, as k, or narrower by a multiple of 8")
    elif v.shape != k.shape:
        refuse_shape("v", v, f"{list(k.shape)}, as k")
    return checked_lengths(q, k, seqlens, page_table)


def check_query(name: str, q: Tensor, max_size: int) -> None:
    check_tensor(name, q, HALF, q.device)
    if q.ndim != 4:
        refuse_shape(name, q, "[B, Hq, Q, D]")
    if q.shape[3] % 8 != 0 or not 0 < q.shape[3] <= max_size:
        refuse_shape(name, q, f"[B, Hq, Q, D] with D a multiple of 8 from 8 to {max_size}")


def checked_lengths(q: Tensor, k: Tensor, seqlens: Tensor | None, page_table: Tensor | None) -> int:
    """The part of `checked_capacity` that follows the checks of q, k and v."""
    device, batch, slots = q.device, q.shape[0], k.shape[2]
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


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None")


def check_scale_and_window(scale: float | None, window: int | None) -> None:
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; it must be at least 1 (the query's own token), or None")


def check_offsets(name: str, offsets: Tensor, device: torch.device) -> None:
    check_are_tensors({name: offsets}, {})
    check_tensor(name, offsets, INDICES, device)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        refuse_shape(name, offsets, "[B + 1]")


def check_packed(
    q: Tensor,
    cu_seqlens: Tensor,
    page_table: Tensor | None,
    bias: Tensor | None,
    dropout_p: float,
    window: int | None,
    causal: bool,
) -> None:
    check_offsets("cu_seqlens", cu_seqlens, q.device)
    if q.ndim != 4 or q.shape[0] != 1:
        refuse_shape("q", q, "[1, Hq, T, D] with cu_seqlens")
    if page_table is None:
        raise ValueError("page_table is None; it must be given with cu_seqlens")
    if bias is not None:
        raise ValueError("bias was given with cu_seqlens; it must be None")
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}; it must be 0 with cu_seqlens")
    if window is not None and not causal:
        raise ValueError(f"window is {window}; it must be None with cu_seqlens, unless causal")
