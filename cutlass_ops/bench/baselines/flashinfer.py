"""FlashInfer's attention and norm, on the arguments of our calls. In all of them, every sequence has one length.

An attention call is planned once, as a server does for all the layers of a step, and only its `run` is timed.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.baselines import Baseline, Calls
from cutlass_ops.bench.reference import EPS

_PAGE = 16  # Its batched decoding takes only pages, and shares out a long sequence by them.
_WORKSPACE_BYTES = 2**28


def decode_attention(ours: Calls) -> Baseline:
    """A dense cache is cut to the keys that count, since a mask here keeps a prefix, and put into pages."""
    import flashinfer

    (q, k, _), options = ours[0].args, ours[0].keywords
    batch, heads, _, head_size = q.shape
    caches = [call.args[1:] for call in ours]
    if (table := options.get("page_table")) is not None:
        length = int(options["seqlens"][0])
    else:
        end = int(options["mask"][0].sum()) if "mask" in options else k.shape[2]
        length = min(options.get("window", end), end)
        caches = [tuple(_in_pages(each[:, :, end - length : end]) for each in cache) for cache in caches]
        table = torch.arange(len(caches[0][0]), dtype=torch.int32, device=q.device).view(batch, -1)
    page = caches[0][0].shape[2]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(q), "HND", use_tensor_cores=True)
    sizes = heads, k.shape[1], head_size, page
    wrapper.plan(*_page_lists(table, length, page), *sizes, q_data_type=q.dtype, kv_data_type=k.dtype)
    scales = {name: float(options[name]) for name in ("k_scale", "v_scale") if name in options}
    return Baseline(
        [partial(wrapper.run, q[:, :, 0], cache, **scales) for cache in caches], lambda out: out[:, :, None]
    )


def attention(ours: Calls) -> Baseline:
    """With no dropout, and no bias but a bool mask. Its causal mask ends at the last key, as ours does."""
    import flashinfer

    (q, k, _), options = ours[0].args, ours[0].keywords
    batch, heads, queries, head_size = q.shape
    starts, sizes = _starts(batch, queries, q.device), (heads, k.shape[1], head_size)
    mask = None if options["bias"] is None else options["bias"].flatten()
    common = dict(custom_mask=mask, causal=options["causal"], q_data_type=q.dtype)
    rows = _by_token(q)
    if (table := options.get("page_table")) is not None:
        wrapper, page = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(q), "HND"), k.shape[2]
        wrapper.plan(starts, *_page_lists(table, int(options["seqlens"][0]), page), *sizes, page, **common)
        calls = [partial(wrapper.run, rows, call.args[1:]) for call in ours]
    else:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(q), "NHD")
        wrapper.plan(starts, _starts(batch, k.shape[2], q.device), *sizes, **common)
        calls = [partial(wrapper.run, rows, *map(_by_token, call.args[1:])) for call in ours]
    return Baseline(calls, lambda out: out.unflatten(0, (batch, queries)).transpose(1, 2))


def latent_attention(ours: Calls) -> Baseline:
    """A dense cache is viewed as pages."""
    import flashinfer

    (q, q_rope, latent, _), options = ours[0].args, ours[0].keywords
    (batch, heads, _, width), table = q.shape, options.get("page_table")
    page = _PAGE if table is None else latent.shape[2]
    if table is None:
        table = torch.arange(batch * latent.shape[2] // page, dtype=torch.int32, device=q.device).view(batch, -1)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_workspace(q))
    starts, pages, _ = _page_lists(table, int(options["seqlens"][0]), page)
    sizes = heads, width, q_rope.shape[3], page
    lists = _starts(batch, 1, q.device), starts, pages, options["seqlens"]
    wrapper.plan(*lists, *sizes, causal=False, sm_scale=options["scale"], q_data_type=q.dtype, kv_data_type=q.dtype)
    caches = [[each.view(-1, page, each.shape[3]) for each in call.args[2:]] for call in ours]
    calls = [partial(wrapper.run, q[:, :, 0], q_rope[:, :, 0], *cache) for cache in caches]
    return Baseline(calls, lambda out: out[:, :, None])


def rms_norm(ours: Calls) -> Baseline:
    import flashinfer

    return Baseline([partial(flashinfer.rmsnorm, *call.args, eps=EPS) for call in ours])


def _workspace(like: Tensor) -> Tensor:
    return like.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)


def _starts(batch: int, each: int, device: torch.device) -> Tensor:
    return each * torch.arange(batch + 1, dtype=torch.int32, device=device)


def _page_lists(table: Tensor, length: int, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start in the list, the list, and how full each one's last page is."""
    pages = math.ceil(length / page)
    last = table.new_full((len(table),), length - (pages - 1) * page)
    return _starts(len(table), pages, table.device), table[:, :pages].flatten(), last


def _in_pages(cache: Tensor) -> Tensor:
    whole = F.pad(cache.view(torch.uint8), (0, 0, 0, -cache.shape[2] % _PAGE))
    return whole.unflatten(2, (-1, _PAGE)).transpose(1, 2).flatten(0, 1).contiguous().view(cache.dtype)


def _by_token(tensor: Tensor) -> Tensor:
    """`[B, H, S, D]` as `[B * S, H, D]`."""
    return tensor.transpose(1, 2).flatten(0, 1).contiguous()
