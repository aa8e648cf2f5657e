"""Argument checks under FlashAttention's names. All come before the append, so a refused call changes nothing."""

import math

import torch
from torch import Tensor

from cutlass_ops.compat.kvcache import paging
from cutlass_ops.kernels.runtime.limits import MAX_HEAD_SIZE
from cutlass_ops.ops.checks import FLOATS, HALF, INDICES, check_are_tensors, check_tensor, refuse_shape
from cutlass_ops.ops.decode_attention import MAX_SPLITS


def checked_capacity(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
) -> int:
    """Returns S, the most keys that a sequence can have."""
    check_are_tensors(
        {"q": q, "k_cache": k_cache, "v_cache": v_cache},
        {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad, "block_table": block_table},
    )
    _check_caches(q, k_cache, v_cache)
    batch, (pool, slots) = q.shape[0], k_cache.shape[:2]
    for name, each in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if each is not None:
            if block_table is not None:
                raise ValueError(f"{name} was given with a block_table; it must be None")
            _check_one_each(name, each, q)
    if paging.is_needed(k_cache, cache_batch_idx, cache_leftpad, block_table):  # noqa: SIM102
        if paging.outer_strides(v_cache) != paging.outer_strides(k_cache):
            raise ValueError(
                f"v_cache has strides {v_cache.stride()}; it must be laid out as k_cache, {k_cache.stride()}, with "
                "cache_batch_idx, cache_leftpad or a page size that is no power of two"
            )
    if block_table is None:
        if cache_batch_idx is None and pool < batch:
            refuse_shape("k_cache", k_cache, f"[B, S, Hkv, D] with a row for each of q's {batch} sequences")
        return slots
    check_tensor("block_table", block_table, INDICES, q.device)
    if block_table.ndim != 2 or block_table.shape[0] != batch or block_table.shape[1] == 0:
        refuse_shape("block_table", block_table, f"[B, pages] with B = {batch}, and at least one page")
    return slots * block_table.shape[1]


def _check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    check_tensor("q", q, HALF, q.device)
    if q.ndim != 4 or q.shape[3] % 8 != 0 or not 0 < q.shape[3] <= MAX_HEAD_SIZE:
        refuse_shape("q", q, f"[B, Q, Hq, D] with D a multiple of 8 from 8 to {MAX_HEAD_SIZE}")
    heads, head_size = q.shape[2:]
    if k_cache.ndim != 4 or k_cache.numel() == 0 or k_cache.shape[3] != head_size or heads % k_cache.shape[2] != 0:
        accepted = f"[B, S, Hkv, D] or pages, not empty, with D = {head_size} and Hkv a divisor of q's {heads} heads"
        refuse_shape("k_cache", k_cache, accepted)
    if v_cache.shape != k_cache.shape:
        refuse_shape("v_cache", v_cache, f"{list(k_cache.shape)}, as k_cache")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, cache, (q.dtype,), q.device)
        if cache.stride(3) != 1:
            raise ValueError(f"{name} has strides {cache.stride()}; it must be contiguous in its last dimension")


def check_new_tokens(
    q: Tensor, k_cache: Tensor, k: Tensor | None, v: Tensor | None, cache_seqlens: int | Tensor | None, capacity: int
) -> None:
    check_are_tensors({}, {"k": k, "v": v})
    _check_both_or_neither("k", k, "v", v)
    if k is not None and v is not None:
        check_tensor("k", k, (q.dtype,), q.device)
        check_tensor("v", v, (q.dtype,), q.device)
        if k.ndim != 4 or k.shape[0] != q.shape[0] or k.shape[2:] != k_cache.shape[2:]:
            refuse_shape("k", k, f"[B, new, Hkv, D] with B = {q.shape[0]} and [Hkv, D] = {list(k_cache.shape[2:])}")
        if v.shape != k.shape:
            refuse_shape("v", v, f"{list(k.shape)}, as k")
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; it must be given with k and v")
    if isinstance(cache_seqlens, Tensor):
        _check_one_each("cache_seqlens", cache_seqlens, q)
    elif cache_seqlens is not None:
        most = capacity - (0 if k is None else k.shape[1])
        if not 0 <= cache_seqlens <= most:
            raise ValueError(f"cache_seqlens is {cache_seqlens}; it must be from 0 to {most}, for all tokens to fit")


def check_rotary(q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None, capacity: int) -> None:
    check_are_tensors({}, {"rotary_cos": cos, "rotary_sin": sin})
    _check_both_or_neither("rotary_cos", cos, "rotary_sin", sin)
    if cos is None or sin is None:
        return
    if k is None:
        raise ValueError("rotary_cos was given without k and v; it must be None")
    check_tensor("rotary_cos", cos, FLOATS, q.device)
    check_tensor("rotary_sin", sin, FLOATS, q.device)
    if cos.ndim != 2 or cos.shape[0] < capacity or not 0 < 2 * cos.shape[1] <= q.shape[3]:
        refuse_shape("rotary_cos", cos, f"[at least {capacity}, R / 2] with R from 2 to D = {q.shape[3]}")
    if sin.shape != cos.shape:
        refuse_shape("rotary_sin", sin, f"{list(cos.shape)}, as rotary_cos")


def check_options(
    batch: int, q: Tensor, scale: float | None, softcap: float, slopes: Tensor | None, num_splits: int = 0
) -> None:
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"softmax_scale is {scale}; it must be finite")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or 0 for none")
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits}; it must be from 0 to {MAX_SPLITS}")
    check_are_tensors({}, {"alibi_slopes": slopes})
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, (torch.float32,), q.device)
        heads = q.shape[-2]
        if slopes.shape != ((heads,) if slopes.ndim == 1 else (batch, heads)):
            refuse_shape("alibi_slopes", slopes, f"[Hq] or [B, Hq] = [{batch}, {heads}]")


def _check_one_each(name: str, tensor: Tensor, q: Tensor) -> None:
    check_tensor(name, tensor, INDICES, q.device)
    if tensor.shape != (q.shape[0],):
        refuse_shape(name, tensor, f"[B] = [{q.shape[0]}]")


def _check_both_or_neither(name: str, value: Tensor | None, other_name: str, other: Tensor | None) -> None:
    if (value is None) != (other is None):
        absent, given = (name, other_name) if value is None else (other_name, name)
        raise ValueError(f"{absent} is None; it must be given with {given}")
