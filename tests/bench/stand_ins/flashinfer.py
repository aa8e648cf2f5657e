"""FlashInfer 0.6 on a CPU. As there, a run must match its plan, whose dtype is float16 unless it is told."""

import itertools

import torch
import torch.nn.functional as F


def rmsnorm(input, weight, eps=1e-6):
    return F.rms_norm(input, weight.shape, weight, eps)


def _spans(indptr):
    assert indptr.dtype == torch.int32
    return [slice(*ends) for ends in itertools.pairwise(indptr.tolist())]


class _Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD"):
        assert float_workspace_buffer.dtype == torch.uint8
        self.layout = kv_layout

    def _plan(self, qo_indptr, sizes, custom_mask=None, causal=False, q_data_type=torch.float16, kv_data_type=None):
        self.queries, self.sizes, self.mask, self.causal = _spans(qo_indptr), sizes, custom_mask, causal
        self.dtypes = q_data_type, kv_data_type or q_data_type

    def _by_token(self, cache):
        assert (cache.dtype, cache.is_contiguous()) == (self.dtypes[1], True)
        return (cache if self.layout == "NHD" else cache.transpose(-3, -2)).float()

    def _attend(self, q, keys, values):
        assert (q.dtype, (q.shape[1], *keys[0].shape[1:])) == (self.dtypes[0], self.sizes)
        masks = [None] * len(keys) if self.mask is None else self.mask.chunk(len(keys))
        outs = []
        for span, k, v, mask in zip(self.queries, keys, values, masks, strict=True):
            keeps = torch.ones(len(q[span]), len(k), dtype=torch.bool)
            if mask is not None:
                keeps &= mask.view_as(keeps)
            elif self.causal:
                keeps = keeps.tril(len(k) - len(keeps))
            qkv = (each.transpose(0, 1) for each in (q[span].float(), k, v))
            outs.append(F.scaled_dot_product_attention(*qkv, keeps, enable_gqa=True).transpose(0, 1))
        return torch.cat(outs).to(q.dtype)


class BatchPrefillWithRaggedKVCacheWrapper(_Wrapper):
    def plan(self, qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, **options):
        self._plan(qo_indptr, (num_qo_heads, num_kv_heads, head_dim_qk), **options)
        self.keys = _spans(kv_indptr)

    def run(self, q, k, v):
        return self._attend(q, *([self._by_token(cache)[span] for span in self.keys] for cache in (k, v)))


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def plan(self, qo_indptr, indptr, indices, last_page_len, heads, kv_heads, head_dim_qk, page_size, **options):
        self._plan(qo_indptr, (heads, kv_heads, head_dim_qk), **options)
        assert indices.dtype == last_page_len.dtype == torch.int32
        assert 1 <= last_page_len.min() <= last_page_len.max() <= page_size
        self.page = page_size
        self.pages = [(indices[span], last) for span, last in zip(_spans(indptr), last_page_len, strict=True)]

    def run(self, q, paged_kv_cache, *, k_scale=1.0, v_scale=1.0):
        assert (type(paged_kv_cache), type(k_scale), type(v_scale)) == (tuple, float, float)
        k, v = map(self._by_token, paged_kv_cache)
        assert k.shape[1] == self.page
        return self._attend(q, self._sequences(k * k_scale), self._sequences(v * v_scale))

    def _sequences(self, cache):
        return [cache[pages].flatten(0, 1)[: (len(pages) - 1) * self.page + last] for pages, last in self.pages]


class BatchDecodeWithPagedKVCacheWrapper(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(self, float_workspace_buffer, kv_layout="NHD", *, use_tensor_cores=False):
        super().__init__(float_workspace_buffer, kv_layout)

    def plan(self, indptr, *rest, **options):
        super().plan(torch.arange(len(indptr), dtype=torch.int32), indptr, *rest, **options)
