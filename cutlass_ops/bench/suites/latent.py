"""`latent_attention` at DeepSeek-V3's widths, against the same product as two batched matmuls and a softmax."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench.baselines import FLASHINFER, Adapter, flashinfer
from cutlass_ops.bench.cases import FLOOR, Suite, Target
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import KernelCase, Problem

_LATENT, _ROPE = 512, 64
_SCALE = (_LATENT + _ROPE) ** -0.5
_TOLERANCE = 2**-7  # The softmax's weights and the result are each rounded to 8 bits.


@dataclass(frozen=True)
class Latent(KernelCase):
    batch: int
    length: int
    heads: int = 16
    page: int | None = None

    @property
    def bytes_read(self) -> int:
        return 2 * self.batch * self.length * (_LATENT + _ROPE)

    def optional_baselines(self) -> dict[str, Adapter]:
        return {FLASHINFER: flashinfer.latent_attention}

    def problem(self, make: Inputs) -> Problem:
        q, cache = (
            torch.randn(self.batch, *size, _LATENT + _ROPE, device=make.device, dtype=torch.bfloat16)
            for size in ((self.heads, 1), (1, self.length))
        )
        stored = cache
        options: dict[str, Any] = {"seqlens": torch.full((self.batch,), self.length, device=make.device).int()}
        if self.page:
            table = torch.randperm(self.batch * self.length // self.page, device=make.device)
            stored = cache.view(-1, 1, self.page, _LATENT + _ROPE)[table.argsort()]
            options["page_table"] = table.view(self.batch, -1).int()
        attend = partial(cutlass_ops.latent_attention, *q.split(_LATENT, -1), scale=_SCALE, **options)
        return Problem(
            [partial(attend, *each.split(_LATENT, -1)) for (each,) in make.rotation(stored)],
            {"matmuls": [partial(_by_matmuls, q, each) for (each,) in make.rotation(cache)]},
            lambda: _by_matmuls(q.float(), cache.float()),
            _TOLERANCE,
            self.bytes_read,
        )


def _by_matmuls(q: Tensor, cache: Tensor) -> Tensor:
    weights = (q[:, :, 0] @ cache[:, 0].mT * _SCALE).softmax(-1)
    return (weights @ cache[:, 0, :, :_LATENT])[:, :, None]


_BATCH = [Latent(64, 4096), Latent(64, 4096, page=64)]
SUITE = Suite(
    "latent",
    "latent_attention against two batched matmuls and a softmax; bf16, keys of 512 + 64, by default 16 heads",
    [
        Target("dense and paged", _BATCH),
        Target("16 heads, over a bare read", _BATCH, 2.8 / 3.1, versus=FLOOR),  # in TB/s on an H100
        Target("16 heads, over FlashInfer", _BATCH, 1.0, versus=FLASHINFER),
        Target("one sequence", [Latent(1, 2048), Latent(1, 32768)]),
        Target("more heads", [Latent(64, 4096, heads) for heads in (32, 64, 128)]),
    ],
)
