"""`decode_attention` against cuDNN and PyTorch's flash kernel.

The rivals get the form that suits them best: a dense cache in the query's dtype, cut to the window, with no
repeated heads, and a mask that is already additive.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_ops
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Calls, Contest, KernelCase, run_contests
from cutlass_ops.bench.rivals import flashinfer
from cutlass_ops.bench.rivals.entry import FLASHINFER, Adapter
from cutlass_ops.ops.decode_attention import reference
from cutlass_ops.tuning.timing import rotated

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FP8_SCALE = 0.5  # A power of two, so that the rivals' cache holds the very same values.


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

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {FLASHINFER: flashinfer.decode_attention} if self.queries == 1 else {}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        random = partial(torch.randn, device=device, dtype=DTYPES[self.dtype])
        q = random(self.batch, self.heads, self.queries, self.head_size)
        k, v = (random(self.batch, self.kv_heads, self.length, self.head_size) for _ in "kv")
        stored = k, v
        options: dict[str, Any] = {}
        mask = bias = None
        if self.fp8_cache:
            stored = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
            k, v = (cache.to(q.dtype).mul_(_FP8_SCALE) for cache in stored)
            options["k_scale"] = options["v_scale"] = torch.full((), _FP8_SCALE, device=device)
        if self.mask_keeps:
            mask = (torch.arange(self.length, device=device) < self.length * self.mask_keeps).repeat(
                self.batch, 1, 1, 1
            )
            bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
            options["mask"] = mask
        if self.window:
            k, v = (cache[:, :, -self.window :].contiguous() for cache in (k, v))
            options["window"] = self.window
        if self.page:
            table = torch.randperm(self.batch * self.length // self.page, device=device)
            stored = paged(stored[0], self.page, table), paged(stored[1], self.page, table)
            options["page_table"] = table.view(self.batch, -1).int()
            options["seqlens"] = torch.full((self.batch,), self.length, dtype=torch.int32, device=device)

        def rotation(keys: Tensor, values: Tensor) -> list[tuple[Tensor, Tensor]]:
            count = copies(self.bytes_read)
            return list(zip(rotated(keys, count), rotated(values, count), strict=True))

        def calls(function: Callable[..., Any], caches: list[tuple[Tensor, Tensor]], **keywords: Any) -> Calls:
            return [partial(function, q, *cache, **keywords) for cache in caches]

        dense = rotation(k, v)
        backends = {"cudnn": SDPBackend.CUDNN_ATTENTION}
        if mask is None:  # The flash kernel takes none.
            backends["flash"] = SDPBackend.FLASH_ATTENTION
        plain = (None, mask, None, self.head_size**-0.5, None, False, None, None, None, None)
        has_baseline = self.page or self.window
        return Contest(
            ours=calls(cutlass_ops.decode_attention, dense if stored[0] is k else rotation(*stored), **options),
            rivals={name: calls(sdpa, dense, bias=bias, backend=backend) for name, backend in backends.items()},
            expected=lambda: reference(q, k, v, *plain)[0],
            tolerance=2**-7,  # The softmax's weights and the result are each rounded to 8 bits or more.
            floor_bytes=self.bytes_read,
            baselines={"dense": calls(cutlass_ops.decode_attention, dense, mask=mask)} if has_baseline else {},
        )


def paged(cache: Tensor, page: int, table: Tensor) -> Tensor:
    pages = cache.view(torch.uint8).unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1)
    return pages[table.argsort()].contiguous().view(cache.dtype)


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, backend: SDPBackend, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.shape[1] != k.shape[1], **options)


def _vary(cases: list[Decode], *changes: dict[str, Any]) -> list[Decode]:
    return [dataclasses.replace(case, **change) for change in changes for case in cases]


SMALL = [Decode(1, 1024), Decode(1, 8192)]
LARGE = [Decode(1, 131072), Decode(8, 8192), Decode(32, 2048), Decode(64, 8192), Decode(256, 1024)]
_ONE_OF_EACH = [Decode(1, 8192), Decode(32, 2048)]

MASKED = _vary(LARGE, {"mask_keeps": 0.25})
FP8_CACHE = _vary(LARGE, {"fp8_cache": True})
PAGED = _vary(SMALL + LARGE, {"page": 16}) + _vary(_ONE_OF_EACH, {"page": 64}, {"page": 256})
TOKEN_PAGES = _vary(_ONE_OF_EACH, {"page": 1})
WINDOWED = _vary([Decode(1, 32768), Decode(16, 8192)], {"window": 4096})
HEAD_SIZES = _vary(_ONE_OF_EACH, *({"head_size": size} for size in (64, 96, 192, 256)))
RATIOS = _vary(_ONE_OF_EACH, {"heads": 8}, {"heads": 56}, {"heads": 64}, {"heads": 128})
FP16 = _vary(_ONE_OF_EACH, {"dtype": "fp16"})

SUITE = Suite(
    "attention",
    "decode_attention against the faster of cuDNN and flash; by default bf16, 32 heads on 8, head size 128",
    run_contests,
    SMALL + LARGE + MASKED + FP8_CACHE + PAGED + TOKEN_PAGES + WINDOWED + HEAD_SIZES + RATIOS + FP16,
    [
        Target("KV of at most 32 MiB", SMALL.__contains__, 1.25),
        Target("larger", LARGE.__contains__, 1.0),
        Target("larger, the mask keeps a quarter", MASKED.__contains__, 3.5),
        Target("larger, FP8 cache, over their bf16", FP8_CACHE.__contains__, 1.8),
        Target("pages of 16 or more, over ours dense", PAGED.__contains__, 1 / 1.05, versus="dense"),
        Target("pages of 1, over ours dense", TOKEN_PAGES.__contains__, versus="dense"),
        Target("a window, over ours on a cache of its size", WINDOWED.__contains__, 1 / 1.05, versus="dense"),
        Target("other head sizes", HEAD_SIZES.__contains__),
        Target("other GQA ratios", RATIOS.__contains__),
        Target("fp16", FP16.__contains__),
    ],
)
