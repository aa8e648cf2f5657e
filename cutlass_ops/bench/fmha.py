"""`attention` against cuDNN and PyTorch's flash kernel.

The rivals get a dense cache with no repeated heads, and a mask that is already additive.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from cutlass_ops.bench.attention import DTYPES, paged, sdpa
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Calls, Contest, KernelCase, run_contests
from cutlass_ops.bench.rivals import flashinfer
from cutlass_ops.bench.rivals.entry import FLASHINFER, Adapter
from cutlass_ops.ops import attention
from cutlass_ops.ops.attend.dropout import draw_seed
from cutlass_ops.ops.attend.reference import keys_in_reach
from cutlass_ops.tuning.timing import rotated

_SCORES_A_SLICE = 2**26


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

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {} if self.bias or self.dropout else {FLASHINFER: flashinfer.attention}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        random = partial(torch.randn, device=device, dtype=DTYPES[self.dtype])
        queries = self.queries or self.length
        q = random(self.batch, self.heads, queries, self.head_size)
        k, v = (random(self.batch, self.kv_heads or self.heads, self.length, self.head_size) for _ in "kv")
        bias = random(1, self.heads, queries, self.length) if self.bias else self._padding_mask(queries, device)
        seed = draw_seed(q.device) if self.dropout else None

        def calls(function: Callable[..., Any], keys: Tensor, values: Tensor, **keywords: Any) -> Calls:
            count = copies(keys.nbytes + values.nbytes)
            caches = zip(rotated(keys, count), rotated(values, count), strict=True)
            return [partial(function, q, *cache, **keywords) for cache in caches]

        stored = k, v
        options: dict[str, Any] = dict(bias=bias, causal=self.causal, dropout_p=self.dropout, seed=seed)
        if self.page:
            table = torch.randperm(self.batch * self.length // self.page, device=device)
            stored = paged(k, self.page, table), paged(v, self.page, table)
            options["page_table"] = table.view(self.batch, -1).int()
            options["seqlens"] = torch.full((self.batch,), self.length, dtype=torch.int32, device=device)

        is_causal = self.causal and queries == self.length  # SDPA's counts from the first key.
        mask = keys_in_reach(q, self.length, None, None, True) if self.causal and not is_causal else bias
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
        backends = {"cudnn": SDPBackend.CUDNN_ATTENTION}
        if mask is None:  # The flash kernel takes none.
            backends["flash"] = SDPBackend.FLASH_ATTENTION
        dense = calls(sdpa, k, v, bias=mask, is_causal=is_causal, dropout_p=self.dropout)

        without_dropout = dataclasses.replace(self, dropout=0.0)
        return Contest(
            ours=calls(_ours, *stored, **options),
            rivals={name: [partial(call, backend=backend) for call in dense] for name, backend in backends.items()},
            expected=partial(self._expected, q, k, v, bias, seed),
            tolerance=2**-7,  # The softmax's weights and the result are each rounded to 8 bits or more.
            floor_bytes=None,
            judge_of_rivals=partial(without_dropout.contest, device, lambda nbytes: 1) if self.dropout else None,
        )

    def _padding_mask(self, queries: int, device: str) -> Tensor | None:
        """The prompt fills the start of the cache. A padding token sees itself alone, so that no row is empty."""
        if self.padding is None:
            return None
        slot, query = torch.arange(self.length, device=device), torch.arange(queries, device=device)[:, None]
        return ((slot <= query) & (slot >= self.padding * queries) | (slot == query)).repeat(self.batch, 1, 1, 1)

    def _expected(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, seed: Tensor | None) -> Tensor:
        """The reference holds all its scores at once, so it takes a few heads at a time."""
        group = self.heads // k.shape[1]
        step = max(1, _SCORES_A_SLICE // (group * q.shape[2] * self.length))
        full_bias = None if bias is None else bias.expand(*q.shape[:3], self.length)
        out = torch.empty_like(q, dtype=torch.float32)
        for b, head in itertools.product(range(self.batch), range(0, k.shape[1], step)):
            of_kv = slice(b, b + 1), slice(head, head + step)
            of_q = slice(b, b + 1), slice(head * group, (head + step) * group)
            out[of_q], _ = attention.reference(
                q[of_q], k[of_kv], v[of_kv], None if full_bias is None else full_bias[of_q], None, None,
                self.head_size**-0.5, None, self.causal, self.dropout, seed, origin=(b, head * group),
            )  # fmt: skip
        return out


def _ours(*qkv: Tensor, **options: Any) -> Tensor:
    """The op behind `cutlass_ops.attention`, which takes the seed that the reference is given."""
    return attention.OP(*qkv, **options)[0]


PLAIN = Fmha(4, 4096)
CAUSAL = Fmha(4, 4096, causal=True)
BIAS = Fmha(4, 4096, bias=True)
BIAS_AND_DROPOUT = Fmha(4, 4096, bias=True, dropout=0.1)

HEAD_SIZES = [
    *(Fmha(2, 2048, head_size=size, causal=True) for size in (64, 96, 192, 256)),
    *(Fmha(2, 2048, head_size=size) for size in (64, 256)),
    Fmha(2, 2048, head_size=64, bias=True),
]
GROUPED = [Fmha(1, length, kv_heads=8, causal=True) for length in (512, 2048, 8192)]
SHORT = [
    Fmha(1, 32, kv_heads=8, causal=True),
    Fmha(1, 128, kv_heads=8, causal=True),
    Fmha(16, 32, causal=True),
    Fmha(16, 128),
    Fmha(8, 512),
    Fmha(8, 512, heads=12, head_size=64),
    Fmha(1, 8192, kv_heads=8, queries=32),
]
MASKED = [
    Fmha(1, 8192, kv_heads=8, queries=2048, padding=0.125),
    Fmha(4, 512, kv_heads=8, padding=0.125),
    Fmha(4, 128, kv_heads=8, padding=0.125),
]
PREFIX = [Fmha(2, 4096, kv_heads=8, queries=512, causal=True, page=page) for page in (None, 16, 256)]
DROPOUT = [Fmha(2, 2048, causal=True, dropout=0.1)]

SUITE = Suite(
    "fmha",
    "attention against the faster of cuDNN and flash; by default bf16, 32 heads, head size 128",
    run_contests,
    [PLAIN, CAUSAL, BIAS, BIAS_AND_DROPOUT, *HEAD_SIZES, *GROUPED, *SHORT, *MASKED, *PREFIX, *DROPOUT],
    [
        Target("plain, over cuDNN", PLAIN.__eq__, 0.95, versus="cudnn"),
        Target("causal, over cuDNN", CAUSAL.__eq__, 0.95, versus="cudnn"),
        Target("a bias, over cuDNN", BIAS.__eq__, 1.5, versus="cudnn"),
        Target("a bias and dropout, over cuDNN", BIAS_AND_DROPOUT.__eq__, 1.5, versus="cudnn"),
        Target("other head sizes", HEAD_SIZES.__contains__),
        Target("GQA, causal", GROUPED.__contains__),
        Target("few queries", SHORT.__contains__),
        Target("a padded causal mask", MASKED.__contains__),
        Target("a cached prefix, dense and paged", PREFIX.__contains__),
        Target("dropout without a bias", DROPOUT.__contains__),
    ],
)
