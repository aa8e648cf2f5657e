"""The attention function of `attn_implementation="cutlass_ops"`."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import cutlass_ops
from cutlass_ops.hf.masks import check_model
from cutlass_ops.kernels.runtime.limits import MAX_WIDE_HEAD_SIZE
from cutlass_ops.ops.checks import HALF
from cutlass_ops.ops.decode_attention import MAX_QUERIES

# A model hands all of its keyword arguments down. These, like its flags, are meant for other layers.
FOR_OTHER_LAYERS = (
    "cache_position",
    "encoder_hidden_states",
    "image_grid_thw",
    "image_sizes",
    "labels",
    "logits_to_keep",
    "max_length_k",
    "max_length_q",
    "mm_token_type_ids",
    "num_items_in_batch",
    "output_hidden_states",
    "past_key_values",
    "position_embeddings",
    "position_ids",
    "second_per_grid_ts",
    "seq_idx",
    "shift_labels",
    "token_type_ids",
    "tokenizer",
    "video_grid_thw",
)
_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k"  # of the sequences that are packed into one row


class PagedCall(NamedTuple):
    """A layer's call in continuous batching. The tensors are the new tokens alone, as `[1, H, T, D]`."""

    module: Any
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    is_plain: bool  # causal, with no mask, bias or dropout


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    output_attentions: bool | None = False,
    paged_batch: Callable[[PagedCall], Tensor] | None = None,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output as `[B, Q, Hq, D]`, and the softmax's weights if they are asked for.

    As with SDPA, the mask alone holds the window, so `sliding_window` is not read. Without a mask, a causal layer's
    queries are the first tokens, or its one query is the last. `s_aux` is a sink for each head, and `indices` lists the
    keys that a sparse attention has selected for each query. In continuous batching, `paged_batch` has the cache.
    """
    check_model(type(module).__module__)
    if query.shape[0] == 1 and all(others.get(name) is not None for name in _BOUNDS):
        bounds = [cast(Tensor, others.pop(name)) for name in _BOUNDS]
        is_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        attention_mask = _packed(attention_mask, is_causal, query.shape[2], key.shape[2], *bounds)
    for name, given in others.items():
        if given is not None and not isinstance(given, bool) and name not in FOR_OTHER_LAYERS:
            raise ValueError(f'attn_implementation="cutlass_ops" does not take {name}; use "sdpa" or "eager"')
    if paged_batch is not None:
        is_plain = (
            bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
            and (attention_mask is None or attention_mask.numel() == 0)
            and not (dropout or output_attentions or position_bias is not None or indices is not None)
        )
        return paged_batch(PagedCall(module, query, key, value, scaling, softcap, s_aux, is_plain)), None

    mask, queries = attention_mask, query.shape[2]
    causal = False
    if mask is None and queries > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if causal and queries < key.shape[2] and not output_attentions:  # The rest of a static cache is still empty.
        key, value = key[:, :, :queries], value[:, :, :queries]
        position_bias = None if position_bias is None else position_bias[..., :queries]

    is_decode, extras = queries <= MAX_QUERIES, (mask, s_aux, position_bias)
    fits = ops_take(query, key, value, *extras) if is_decode else prefill_takes(query, key, value, *extras)
    on_ops = fits and not dropout and not output_attentions
    on_sdpa = not on_ops and softcap is None and s_aux is None and not output_attentions

    takes_flag = on_sdpa or (on_ops and queries == key.shape[2])
    if causal and not (takes_flag and position_bias is None and indices is None):
        mask, causal = query.new_ones(1, 1, queries, key.shape[2], dtype=torch.bool).tril(), False
    if indices is not None:
        mask = _selected(mask, indices, key.shape[2])
    if position_bias is not None:
        mask = position_bias if mask is None else _masked(position_bias, mask)

    if on_sdpa:
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, causal)
    weights = None
    if not on_ops:
        out, weights = _written_out(query, key, value, mask, scaling, softcap, s_aux, dropout)
    elif is_decode:
        out = cast(
            Tensor,
            cutlass_ops.decode_attention(
                query, key, value, mask=mask, scale=scaling, causal=causal, softcap=softcap, sinks=s_aux
            ),
        )
    else:
        out = prefill(query, key, value, s_aux, bias=mask, scale=scaling, causal=causal, softcap=softcap)
    return out.transpose(1, 2).contiguous(), weights if output_attentions else None


def ops_take(q: Tensor, k: Tensor, v: Tensor, *extras: Tensor | None) -> bool:
    """Whether the call is of a kind that our ops serve. They check it themselves."""
    given = [tensor for tensor in (q, k, v, *extras) if tensor is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        return False
    return (
        q.dtype in HALF
        and q.dtype == k.dtype == v.dtype
        and all(tensor.dtype in (q.dtype, torch.float32, torch.bool) for tensor in given)
        and k.shape == v.shape
        and q.shape[0] == k.shape[0]
        and q.shape[3] % 8 == 0
        and q.shape[3] <= MAX_WIDE_HEAD_SIZE
    )


def prefill_takes(q: Tensor, k: Tensor, v: Tensor, *extras: Tensor | None) -> bool:
    """As `ops_take`, for `attention`, whose values may be narrower than its keys."""
    fits = v.dtype == k.dtype and v.shape[:3] == k.shape[:3] and v.shape[3] % 8 == 0 and v.shape[3] <= k.shape[3]
    return fits and ops_take(q, k, k, v, *extras)


def _packed(mask: Tensor | None, causal: bool, queries: int, keys: int, q_bounds: Tensor, k_bounds: Tensor) -> Tensor:
    """Narrows the mask so that a query sees only the keys of its own sequence."""
    query, key = (torch.arange(count, device=q_bounds.device) for count in (queries, keys))
    q_sequence, k_sequence = torch.bucketize(query, q_bounds, right=True), torch.bucketize(key, k_bounds, right=True)
    is_own = (q_sequence[:, None] == k_sequence)[None, None]
    if mask is None:
        return is_own.tril() if causal and queries > 1 else is_own
    return mask & is_own if mask.dtype == torch.bool else _masked(mask, is_own)


def _selected(mask: Tensor | None, indices: Tensor, keys: int) -> Tensor:
    """Narrows the mask to the keys in `indices`, `[B, Q, top]`, where -1 stands for none.

    Some releases of transformers have done so already, and others leave it to the attention.
    """
    slots = indices.long().where((indices >= 0) & (indices < keys), keys)
    chosen = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool).scatter_(-1, slots, True)[..., :keys]
    if chosen.ndim == 3:
        chosen = chosen[:, None]
    if mask is None:
        return chosen
    return mask & chosen if mask.dtype == torch.bool else _masked(mask, chosen)


def _masked(logits: Tensor, mask: Tensor) -> Tensor:
    # Not -inf: a row of padding, which sees no key, would turn into NaN.
    return torch.where(mask, logits, torch.finfo(logits.dtype).min) if mask.dtype == torch.bool else logits + mask


def prefill(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
    """Returns `attention` with these options, and with a sink for each head, which that op does not take."""
    result = cutlass_ops.attention(q, k, v, return_lse=sinks is not None, **options)
    if sinks is None:
        return cast(Tensor, result)
    # A sink only joins the softmax's denominator, of which the keys keep this share.
    out, lse = result
    return (out * torch.sigmoid(lse - sinks[:, None]).unsqueeze(-1)).to(q.dtype)


def _written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the weights by matmul, softmax, matmul, for what neither our ops nor SDPA can do."""
    k, v = (cache.repeat_interleave(q.shape[1] // cache.shape[1], dim=1) for cache in (k, v))
    logits = (q @ k.mT).float() * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if mask is not None:
        logits = _masked(logits, mask)
    weights = logits.softmax(-1)
    if sinks is not None:
        weights = weights * torch.sigmoid(logits.logsumexp(-1, keepdim=True) - sinks[:, None, None])
    weights = F.dropout(weights.to(v.dtype), dropout)
    return weights @ v, weights
