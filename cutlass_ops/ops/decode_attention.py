"""`decode_attention`: a few new tokens attend to a dense or paged KV cache."""

import math

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.ops import library
from cutlass_ops.ops.checks import (
    FLOATS,
    FP8,
    HALF,
    INDICES,
    check_are_tensors,
    check_tensor,
    refuse_shape,
    refuse_type,
)

MAX_QUERIES = 16
MAX_HEAD_SIZE = 256
MAX_SPLITS = 256


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the last `Q` tokens of each sequence. Query `i` sits at position `length - Q + i`.

    A row with no live key gives 0, and -inf as its log-sum-exp. Slots that no query of a KV head sees may
    hold anything, NaN included.

    Args:
        q: `[B, Hq, Q, D]`, bf16 or fp16, with `Q` at most 16 and `D` a multiple of 8 up to 256.
        k: `[B, Hkv, S, D]`, or pages `[P, Hkv, page, D]`; of q's dtype or FP8, with any outer strides.
        v: like `k`.
        seqlens: integers `[B]`, the keys in use, the new tokens included. Clamped to the cache's capacity.
        mask: bool or additive, broadcast to `[B, Hq, Q, S]`. Only False and -inf drop a key.
        page_table: integers `[B, pages]`; needs `seqlens`. A page number outside the pool reads as zeros.
        scale: multiplies the logits; `D ** -0.5` by default.
        window: how many keys a query sees, counting back from and including its own.
        causal: hide the keys after a query's own. By default, on if `seqlens` or `window` is given.
        softcap: logits become `softcap * tanh(logit / softcap)`, before the mask is added.
        sinks: `[Hq]`, one more logit for each head that counts in the softmax's denominator only.
        k_scale: float32, one value or `[Hkv]`; multiplies `k`.
        v_scale: likewise for `v`.
        num_splits: cut each sequence into this many parts, so that its bits do not depend on the rest of
            the batch. By default the batch's work is shared evenly over the chip.
        return_lse: also return the natural log of the softmax's denominator, fp32 `[B, Hq, Q]`.
    """
    check_are_tensors(
        {"q": q, "k": k, "v": v},
        dict(seqlens=seqlens, mask=mask, page_table=page_table, sinks=sinks, k_scale=k_scale, v_scale=v_scale),
    )
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None and not isinstance(number, (int, float)):
            refuse_type(name, number, "a number or None")
    for name, count in (("window", window), ("num_splits", num_splits)):
        if count is not None and (isinstance(count, bool) or not isinstance(count, (int, torch.SymInt))):
            refuse_type(name, count, "an integer or None")
    if causal is not None and not isinstance(causal, bool):
        refuse_type("causal", causal, "True, False or None")
    if not isinstance(return_lse, bool):
        refuse_type("return_lse", return_lse, "True or False")
    out, lse = OP(
        q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale, num_splits,
        return_lse,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def run_into(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
) -> None:
    """Writes the result to `out`, dense with D innermost, and to a contiguous `lse`. The arguments are checked."""
    if scale is None:
        scale = q.shape[3] ** -0.5
    if causal is None:
        causal = seqlens is not None or window is not None
    arguments = (q, k, v, seqlens, mask, page_table, scale, window, causal, softcap, sinks, k_scale, v_scale)
    kernel = dispatch.kernel_for("decode_attention", out.device)
    if kernel is None:
        result, log_sum = reference(*arguments)
        out.copy_(result)
        if lse is not None:
            lse.copy_(log_sum)
    else:
        kernel(out, lse, *arguments, num_splits)


def reference(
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
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp in plain PyTorch, in fp32. It is what runs on a CPU."""
    keys, values = _dense_cache(k, page_table, k_scale), _dense_cache(v, page_table, v_scale)
    batch, heads, queries, head_size = q.shape
    kv_heads, capacity = keys.shape[1:3]
    rows = (batch, kv_heads, heads // kv_heads * queries)
    shape = (batch, heads, queries, capacity)

    slot = torch.arange(capacity, device=q.device)
    length = capacity if seqlens is None else seqlens.clamp(0, capacity).view(batch, 1, 1, 1)
    position = length - queries + torch.arange(queries, device=q.device).view(queries, 1)
    live = slot < length
    if causal:
        live = live & (slot <= position)
    if window is not None:
        live = live & (position - slot < window)
    if mask is not None:
        live = live & (mask if mask.dtype == torch.bool else mask != -math.inf)
    live = live.expand(shape)

    with torch.autocast(q.device.type, enabled=False):
        logits = (q.float().reshape(*rows, head_size) @ keys.mT).view(shape) * scale
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        if mask is not None and mask.dtype != torch.bool:
            logits = logits + mask
        sink = logits.new_full((heads,), -math.inf) if sinks is None else sinks.float()
        logits = torch.cat([logits.where(live, -math.inf), sink.view(heads, 1, 1).expand(*shape[:3], 1)], dim=-1)
        lse = logits.logsumexp(-1)
        weights = logits.softmax(-1)[..., :-1].where(lse[..., None] != -math.inf, 0)
        # An unused slot may hold NaN, and 0 × NaN is NaN.
        values = values.where(live.reshape(*rows, capacity).any(2)[..., None], 0)
        return (weights.reshape(*rows, capacity) @ values).view(q.shape), lse


def _dense_cache(cache: Tensor, page_table: Tensor | None, scale: Tensor | None) -> Tensor:
    """K or V as fp32 `[B, Hkv, S, D]`."""
    if page_table is None:
        dense = cache.float()
    else:
        in_pool = (page_table >= 0) & (page_table < len(cache))
        pages = cache.new_zeros((*page_table.shape, *cache.shape[1:]), dtype=torch.float32)
        if len(cache):
            pages = cache[page_table.where(in_pool, 0)].float().where(in_pool[..., None, None, None], pages)
        dense = pages.transpose(1, 2).flatten(2, 3)
    return dense if scale is None else dense * scale.reshape(scale.numel(), 1, 1)


def _checked_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    causal: bool | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Checks the arguments and returns the outputs, unwritten. This is also the op's fake."""
    device = q.device
    check_tensor("q", q, HALF, device)
    check_tensor("k", k, (q.dtype, *FP8), device)
    check_tensor("v", v, (k.dtype,), device)
    if q.ndim != 4 or q.shape[2] > MAX_QUERIES:
        refuse_shape("q", q, f"[B, Hq, Q, D] with Q at most {MAX_QUERIES}")
    batch, heads, queries, head_size = q.shape
    if head_size % 8 != 0 or not 0 < head_size <= MAX_HEAD_SIZE:
        refuse_shape("q", q, f"[B, Hq, Q, D] with D a multiple of 8 from 8 to {MAX_HEAD_SIZE}")
    if k.ndim != 4 or k.shape[3] != head_size or (page_table is None and k.shape[0] != batch):
        refuse_shape("k", k, f"[B, Hkv, S, D] with B = {batch} and D = {head_size}, or pages with a page_table")
    _, kv_heads, capacity, _ = k.shape
    if kv_heads == 0 or heads % kv_heads != 0:
        refuse_shape("k", k, f"[B, Hkv, S, D] with Hkv a divisor of q's {heads} heads")
    if v.shape != k.shape:
        refuse_shape("v", v, f"{list(k.shape)}, as k")
    if seqlens is not None:
        check_tensor("seqlens", seqlens, INDICES, device)
        if seqlens.shape != (batch,):
            refuse_shape("seqlens", seqlens, f"[B] = [{batch}]")
    if page_table is not None:
        check_tensor("page_table", page_table, INDICES, device)
        if seqlens is None:
            raise ValueError("seqlens is None; it must be given with a page_table")
        if page_table.ndim != 2 or page_table.shape[0] != batch:
            refuse_shape("page_table", page_table, f"[B, pages] with B = {batch}")
        if int(capacity).bit_count() != 1:
            refuse_shape("k", k, "[P, Hkv, page, D] with the page size a power of two")
        capacity = capacity * page_table.shape[1]
    if mask is not None:
        check_tensor("mask", mask, (torch.bool, *FLOATS), device)
        full = (batch, heads, queries, capacity)
        if mask.ndim > 4 or any(size != 1 and size != to for size, to in zip(mask.shape[::-1], full[::-1])):  # noqa: B905
            refuse_shape("mask", mask, f"broadcastable to [B, Hq, Q, S] = {list(full)}")
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, device)
        if sinks.shape != (heads,):
            refuse_shape("sinks", sinks, f"[Hq] = [{heads}]")
    for name, factor in (("k_scale", k_scale), ("v_scale", v_scale)):
        if factor is not None:
            check_tensor(name, factor, (torch.float32,), device)
            if factor.shape != (kv_heads,) and factor.numel() != 1:
                refuse_shape(name, factor, f"one value or [Hkv] = [{kv_heads}]")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None")
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; it must be at least 1 (the query's own token), or None")
    if num_splits is not None and not 1 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits}; it must be from 1 to {MAX_SPLITS}, or None")
    lse_shape = (batch, heads, queries) if return_lse else (0,)
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32)


def _run(*args: object) -> tuple[Tensor, Tensor]:
    out, lse = _checked_outputs(*args)  # type: ignore[arg-type]
    run_into(out, lse if lse.ndim == 3 else None, *args[:14])  # type: ignore[arg-type]
    return out, lse


# The second output is the log-sum-exp, and is empty unless asked for.
OP = library.define(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor? seqlens=None, Tensor? mask=None,"
    " Tensor? page_table=None, float? scale=None, SymInt? window=None, bool? causal=None, float? softcap=None,"
    " Tensor? sinks=None, Tensor? k_scale=None, Tensor? v_scale=None, int? num_splits=None,"
    " bool return_lse=False) -> (Tensor, Tensor)",
    _run,
    _checked_outputs,
)
