"""`decode_attention` and `attention`, against cuDNN and PyTorch's flash kernel.

The baselines get the form that suits them best: a dense cache in the query's dtype, cut to the window, with no
repeated heads, and a mask that is already additive.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_ops
from cutlass_ops.bench import reference
from cutlass_ops.bench.baselines import FLASHINFER, Adapter, Calls, flashinfer
from cutlass_ops.bench.cases import FLOOR, Suite, Target
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import KernelCase, Problem

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FP8_SCALE = 0.5  # A power of two, so that the baselines' cache holds the very same values.
_TOLERANCE = 2**-7  # The softmax's weights and the result are each rounded to 8 bits or more.


@dataclass(frozen=True)
class Decode(KernelCase):
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    queries: int = 1
    dtype: str = "bf16"
    fp8_cache: bool = False
    page: int | None = None
    window: int | None = None  # for one query only
    mask_keeps: float | None = None  # the share of the cache, from its start

    @property
    def bytes_read(self) -> int:
        keys = min(self.window or self.length, int(self.length * (self.mask_keeps or 1)))
        return 2 * self.batch * self.kv_heads * keys * self.head_size * (1 if self.fp8_cache else 2)

    def optional_baselines(self) -> dict[str, Adapter]:
        return {FLASHINFER: flashinfer.decode_attention} if self.queries == 1 else {}

    def problem(self, make: Inputs) -> Problem:
        q, k, v = _qkv(self, self.queries, make.device)
        options: dict[str, Any] = {}
        stored, mask = (k, v), None
        if self.fp8_cache:
            stored = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
            k, v = (cache.to(q.dtype).mul_(_FP8_SCALE) for cache in stored)
            options["k_scale"] = options["v_scale"] = torch.full((), _FP8_SCALE, device=make.device)
        if self.mask_keeps:
            slots = torch.arange(self.length, device=make.device)
            options["mask"] = mask = (slots < self.length * self.mask_keeps).repeat(self.batch, 1, 1, 1)
        if self.window:
            k, v = (cache[:, :, -self.window :].contiguous() for cache in (k, v))
            options["window"] = self.window
        if self.page:
            stored = _paged(*stored, self.page, options)

        dense = make.rotation(k, v, nbytes=self.bytes_read)
        caches = dense if stored[0] is k else make.rotation(*stored, nbytes=self.bytes_read)
        attend, bias = partial(cutlass_ops.decode_attention, q), _additive(mask, q)
        return Problem(
            [partial(attend, *cache, **options) for cache in caches],
            _baselines(q, dense, bias),
            partial(reference.attention, q, k, v, bias),
            _TOLERANCE,
            self.bytes_read,
            {"dense": [partial(attend, *cache, mask=mask) for cache in dense]} if self.page or self.window else {},
        )


@dataclass(frozen=True)
class Fmha(KernelCase):
    batch: int
    length: int
    heads: int = 32
    kv_heads: int | None = None  # as many as `heads`
    head_size: int = 128
    queries: int | None = None  # as many as `length`
    dtype: str = "bf16"
    causal: bool = False
    bias: bool = False  # random, `[1, heads, queries, length]`
    dropout: float = 0.0
    padding: float | None = None  # a causal bool mask, in which this share of the queries is left padding
    page: int | None = None

    label = "fmha"

    def optional_baselines(self) -> dict[str, Adapter]:
        return {} if self.bias or self.dropout else {FLASHINFER: flashinfer.attention}

    def problem(self, make: Inputs) -> Problem:
        queries, p = self.queries or self.length, self.dropout
        q, k, v = _qkv(self, queries, make.device)
        slot, query = torch.arange(self.length, device=q.device), torch.arange(queries, device=q.device)[:, None]
        bias = q.new_empty(1, self.heads, queries, self.length).normal_() if self.bias else None
        if self.padding is not None:  # The prompt fills the start of the cache. A padding token sees itself alone.
            bias = ((slot <= query) & (slot >= self.padding * queries) | (slot == query)).repeat(self.batch, 1, 1, 1)
        seed = torch.tensor([1234], device=q.device) if p else None
        options: dict[str, Any] = dict(bias=bias, causal=self.causal, dropout_p=p, seed=seed)
        stored = _paged(k, v, self.page, options) if self.page else (k, v)

        mask = _additive((slot <= query + self.length - queries)[None, None] if self.causal else bias, q)
        is_causal = self.causal and queries == self.length  # SDPA's counts from the first key.
        return Problem(
            [partial(_attention, q, *cache, **options) for cache in make.rotation(*stored)],
            _baselines(q, make.rotation(k, v), None if is_causal else mask, is_causal=is_causal, dropout_p=p),
            partial(reference.attention, q, k, v, mask, p, seed),
            _TOLERANCE,
            floor_bytes=None,
            deterministic=partial(replace(self, dropout=0.0).problem, Inputs(make.device)) if p else None,
        )


class LongPrefix(Fmha):
    label = "prefix"
    counted = (FLASHINFER,)


def _qkv(case: Decode | Fmha, queries: int, device: str) -> list[Tensor]:
    sizes = (case.heads, queries), *[(case.kv_heads or case.heads, case.length)] * 2
    return [torch.randn(case.batch, *size, case.head_size, device=device, dtype=_DTYPES[case.dtype]) for size in sizes]


def _additive(mask: Tensor | None, q: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)


def _paged(k: Tensor, v: Tensor, page: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Returns the caches as pages in a random order, and adds their table and lengths to `options`."""
    table = torch.randperm(len(k) * k.shape[2] // page, device=k.device)
    options["page_table"] = table.view(len(k), -1).int()
    options["seqlens"] = torch.full((len(k),), k.shape[2], dtype=torch.int32, device=k.device)
    pages = (cache.view(torch.uint8).unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1) for cache in (k, v))
    k, v = (each[table.argsort()].contiguous().view(k.dtype) for each in pages)
    return k, v


def _attention(*qkv: Tensor, **options: Any) -> Tensor:
    """Calls the op behind `cutlass_ops.attention`, which takes the seed that the reference is given."""
    return torch.ops.cutlass_ops.attention(*qkv, **options)[0]


def _baselines(q: Tensor, caches: list[tuple[Tensor, ...]], bias: Tensor | None, **options: Any) -> dict[str, Calls]:
    def sdpa(backend: SDPBackend, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.shape[1] != k.shape[1], **options)

    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION} | ({"flash": SDPBackend.FLASH_ATTENTION} if bias is None else {})
    return {name: [partial(sdpa, backend, *cache) for cache in caches] for name, backend in backends.items()}


def _vary(cases: list[Any], name: str, *values: object) -> list[Any]:
    return [replace(case, **{name: value}) for value in values for case in cases]


_SMALL = [Decode(1, 1024), Decode(1, 8192)]
_LARGE = [Decode(1, 131072), Decode(8, 8192), Decode(32, 2048), Decode(64, 8192), Decode(256, 1024)]
_ONE_OF_EACH = [Decode(1, 8192), Decode(32, 2048)]
_PAGED = _vary(_SMALL + _LARGE, "page", 16) + _vary(_ONE_OF_EACH, "page", 64, 256)
_WINDOWED = [Decode(1, 32768, window=4096), Decode(16, 8192, window=4096)]
_NARROW_FP8 = [replace(case, head_size=64, fp8_cache=True) for case in _LARGE]

DECODE = Suite(
    "attention",
    "decode_attention against the faster of cuDNN and flash; by default bf16, 32 heads on 8, head size 128",
    [
        Target("KV of at most 32 MiB", _SMALL, 1.25),
        Target("larger", _LARGE, 1.0),
        Target("larger, the mask keeps a quarter", _vary(_LARGE, "mask_keeps", 0.25), 3.5),
        Target("larger, FP8 cache, over their bf16", _vary(_LARGE, "fp8_cache", True), 1.8),
        Target("pages of 16 or more, over ours dense", _PAGED, 1 / 1.05, versus="dense"),
        Target("pages of 1, over ours dense", _vary(_ONE_OF_EACH, "page", 1), versus="dense"),
        Target("a window, over ours on a cache of its size", _WINDOWED, 1 / 1.05, versus="dense"),
        Target("other head sizes", _vary(_ONE_OF_EACH, "head_size", 64, 96, 192, 256)),
        Target("larger, heads of 64 in FP8, over a bare read", _NARROW_FP8, 0.92, versus=FLOOR),
        Target("other GQA ratios", _vary(_ONE_OF_EACH, "heads", 8, 56, 64, 128)),
        Target("fp16", _vary(_ONE_OF_EACH, "dtype", "fp16")),
    ],
)

_CAUSAL_GQA = Fmha(1, 0, kv_heads=8, causal=True)
_HEAD_SIZES = [
    *_vary([Fmha(2, 2048, causal=True)], "head_size", 64, 96, 192, 256),
    *_vary([Fmha(2, 2048)], "head_size", 64, 256),
    Fmha(2, 2048, head_size=64, bias=True),
]
_SHORT = [
    *_vary([_CAUSAL_GQA], "length", 32, 128), Fmha(16, 32, causal=True), Fmha(16, 128), Fmha(8, 512),
    Fmha(8, 512, heads=12, head_size=64), Fmha(1, 8192, kv_heads=8, queries=32),
]  # fmt: skip
_PADDED = [Fmha(1, 8192, kv_heads=8, queries=2048), Fmha(4, 512, kv_heads=8), Fmha(4, 128, kv_heads=8)]
_PREFIX = Fmha(2, 4096, kv_heads=8, queries=512, causal=True)
_LONG_PREFIXES = _vary([LongPrefix(1, length, kv_heads=8) for length in (8192, 32768)], "queries", 17, 64, 256)

FMHA = Suite(
    "fmha",
    "attention against the faster of cuDNN and flash; by default bf16, 32 heads, head size 128",
    [
        Target("plain, over cuDNN", [Fmha(4, 4096)], 0.95, versus="cudnn"),
        Target("causal, over cuDNN", [Fmha(4, 4096, causal=True)], 0.95, versus="cudnn"),
        Target("a bias, over cuDNN", [Fmha(4, 4096, bias=True)], 1.5, versus="cudnn"),
        Target("a bias and dropout, over cuDNN", [Fmha(4, 4096, bias=True, dropout=0.1)], 1.5, versus="cudnn"),
        Target("other head sizes", _HEAD_SIZES),
        Target("GQA, causal", _vary([_CAUSAL_GQA], "length", 512, 2048, 8192)),
        Target("few queries", _SHORT),
        Target("17 to 256 queries on a long prefix", _LONG_PREFIXES, 1.1),
        Target("a padded causal mask", _vary(_PADDED, "padding", 0.125)),
        Target("a cached prefix, dense and paged", _vary([_PREFIX], "page", None, 16, 256)),
        Target("dropout without a bias", [Fmha(2, 2048, causal=True, dropout=0.1)]),
    ],
)
