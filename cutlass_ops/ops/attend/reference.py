"""Attention in plain PyTorch, in fp32: the reference of the attention ops."""

import math

import torch
from torch import Tensor

from cutlass_ops.kernels.common.attention.request import AttentionRequest
from cutlass_ops.ops.attend.dropout import dropout_factors


def dense_cache(cache: Tensor, page_table: Tensor | None, scale: Tensor | None = None) -> Tensor:
    """Returns K or V as fp32 `[B, Hkv, S, D]`."""
    if page_table is None:
        dense = cache.float()
    else:
        in_pool = (page_table >= 0) & (page_table < len(cache))
        pages = cache.new_zeros((*page_table.shape, *cache.shape[1:]), dtype=torch.float32)
        if len(cache):
            pages = cache[page_table.where(in_pool, 0)].float().where(in_pool[..., None, None, None], pages)
        dense = pages.transpose(1, 2).flatten(2, 3)
    return dense if scale is None else dense * scale.reshape(scale.numel(), 1, 1)


def keys_in_reach(q: Tensor, capacity: int, seqlens: Tensor | None, window: int | None, causal: bool) -> Tensor:
    """Returns which slots each query sees by its position alone: bool `[B or 1, 1, Q or 1, S]`."""
    batch, _, queries, _ = q.shape
    slot = torch.arange(capacity, device=q.device).view(1, 1, 1, capacity)
    length = capacity if seqlens is None else seqlens.clamp(0, capacity).view(batch, 1, 1, 1)
    position = length - queries + torch.arange(queries, device=q.device).view(queries, 1)
    live = slot < length
    if causal:
        live = live & (slot <= position)
    if window is not None:
        live = live & (slot > position - torch.sym_min(window, capacity))
    return live


def keys_left_by(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask != -math.inf


def compute(request: AttentionRequest, origin: tuple[int, int] = (0, 0)) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp.

    For a slice of a larger call with dropout, `origin` is its first sequence and query head.
    """
    q, mask, scale, softcap, sinks = request.q, request.mask, request.scale, request.softcap, request.sinks
    keys = dense_cache(request.k, request.page_table, request.k_scale)
    values = dense_cache(request.v, request.page_table, request.v_scale)
    in_reach = keys_in_reach(q, request.capacity, request.seqlens, request.window, request.causal)
    batch, heads, queries, head_size = q.shape
    kv_heads, capacity = keys.shape[1:3]
    rows = (batch, kv_heads, heads // kv_heads * queries)
    shape = (batch, heads, queries, capacity)
    live = (in_reach if mask is None else in_reach & keys_left_by(mask)).expand(shape)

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
        if request.seed is not None:
            weights = weights * dropout_factors(request.seed, shape, request.dropout_p, origin)
        # An unused slot may hold NaN, and 0 × NaN is NaN.
        values = values.where(live.reshape(*rows, capacity).any(2)[..., None], 0)
        out = (weights.reshape(*rows, capacity) @ values).view(*shape[:3], values.shape[3])
    return out.masked_fill(lse[..., None] == -math.inf, math.nan) if request.nan_if_masked else out, lse
