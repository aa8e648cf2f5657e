"""FlashAttention 2's `flash_attn_with_kvcache`."""

import math

import torch
from torch import Tensor

from cutlass_ops.compat.kvcache import checks
from cutlass_ops.compat.kvcache.append import append
from cutlass_ops.compat.kvcache.attend import attend
from cutlass_ops.compat.kvcache.rotary import rotate
from cutlass_ops.compat.scalars import as_flag, as_integer, as_number, as_pair


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` into the caches, then attends to them. Query `i` sits at position `length - Q + i`.

    The result is contiguous, shaped like `q`, and has no gradient. A row with no live key gives 0, and +inf as its
    log-sum-exp. A new token whose place is outside the cache is not written.

    Args:
        q: `[B, Q, Hq, D]`, bf16 or fp16, with `D` a multiple of 8 up to 256.
        k_cache: `[at least B, S, Hkv, D]`, or pages `[P, page, Hkv, D]` of any size; of q's dtype.
        v_cache: like `k_cache`.
        k: `[B, new, Hkv, D]`, written from slot `cache_seqlens` on.
        v: like `k`.
        rotary_cos: `[at least S, R / 2]`; the first `R` values of each head of `q` and `k` are rotated. Keys take
            positions from `cache_seqlens` on. So do queries, if causal or windowed; else all take `cache_seqlens`.
        rotary_sin: like `rotary_cos`.
        cache_seqlens: one integer or integers `[B]`: the slots in use before this call. By default, all.
        cache_batch_idx: integers `[B]`, each sequence's row of a dense cache.
        cache_leftpad: integers `[B]`, each sequence's first slot in a dense cache. `cache_seqlens` counts the padding.
        block_table: integers `[B, pages]`.
        softmax_scale: multiplies the logits; `D ** -0.5` by default.
        causal: hide the keys after a query's own.
        window_size: how many keys a query sees before its own and after it; a negative number sets no limit.
        softcap: if above 0, logits become `softcap * tanh(logit / softcap)`.
        rotary_interleaved: rotate neighbouring values together, rather than those `R / 2` apart.
        alibi_slopes: float32 `[Hq]` or `[B, Hq]`; a logit loses its slope times the distance from query to key.
        num_splits: cut each sequence into this many parts; 0 leaves it to the kernel.
        return_softmax_lse: also return the natural log of the softmax's denominator, fp32 `[B, Hq, Q]`. If causal
            with no left window, ALiBi enters it as the slope times each key's index.
    """
    capacity = checks.checked_capacity(q, k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table)
    batch, queries = q.shape[:2]
    if isinstance(cache_seqlens, Tensor):
        if cache_seqlens.ndim == 0:
            cache_seqlens = cache_seqlens.to(q.device).expand(batch)
    elif cache_seqlens is not None:
        cache_seqlens = as_integer("cache_seqlens", cache_seqlens, "an integer, a tensor or None")
    softmax_scale = None if softmax_scale is None else as_number("softmax_scale", softmax_scale)
    softcap, num_splits = as_number("softcap", softcap), as_integer("num_splits", num_splits)
    rotary_interleaved = as_flag("rotary_interleaved", rotary_interleaved)
    return_softmax_lse = as_flag("return_softmax_lse", return_softmax_lse)
    # A window that spans the cache counts as none, which shows in the rotary positions and in ALiBi's log-sum-exp.
    left, right = (-1 if size >= capacity else size for size in as_pair("window_size", window_size))
    if as_flag("causal", causal):
        right = 0
    checks.check_new_tokens(q, k_cache, k, v, cache_seqlens, capacity)
    checks.check_rotary(q, k, rotary_cos, rotary_sin, capacity)
    checks.check_options(batch, q, softmax_scale, softcap, alibi_slopes, num_splits)

    with torch.no_grad():
        lengths = cache_seqlens
        if not isinstance(lengths, Tensor):
            lengths = q.new_full((batch,), capacity if lengths is None else lengths, dtype=torch.int32)
        if k is not None and v is not None:
            first = lengths[:, None].long()
            positions = first + torch.arange(k.shape[1], device=q.device)
            if rotary_cos is not None and rotary_sin is not None:
                in_order = left >= 0 or right >= 0
                places = first + torch.arange(queries, device=q.device) if in_order else first
                q = rotate(q, rotary_cos, rotary_sin, places, rotary_interleaved)
                k = rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            append(k_cache, v_cache, k, v, positions, cache_batch_idx, block_table)
            lengths = lengths.clamp(max=capacity) + k.shape[1]
        out, lse = attend(
            q, k_cache, v_cache, lengths, cache_batch_idx, cache_leftpad, block_table, alibi_slopes, softmax_scale,
            left, right, softcap, num_splits, return_softmax_lse,
        )  # fmt: skip
        if return_softmax_lse and alibi_slopes is not None and left < 0 and right == 0:
            # Here FlashAttention adds slope × key index, which is our bias plus slope × the query's own index.
            padding = 0 if cache_leftpad is None else cache_leftpad.clamp(0, capacity)
            own = (lengths.clamp(0, capacity) - padding)[:, None, None] + torch.arange(-queries, 0, device=q.device)
            lse = lse + alibi_slopes[..., None] * own
    return (out, lse.where(lse != -math.inf, math.inf)) if return_softmax_lse else out
