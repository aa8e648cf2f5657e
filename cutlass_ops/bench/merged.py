"""`merged_mm` on an attention layer's q, k and v, against a call for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.ops.merged_mm import reference
from cutlass_ops.tuning.timing import rotated


@dataclass(frozen=True)
class Merged(KernelCase):
    m: int
    n: int  # of q
    kv: int  # N of k, and of v
    k: int
    mode: str  # "bf16", or FP8's accumulation: "fast" or "exact"

    label = "merged"

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        widths, k, fast = (self.n, self.kv, self.kv), self.k, self.mode == "fast"
        a = operands.activations(self.m, k, self.mode, device)
        weights = [operands.weight(k, n, self.mode, device) for n in widths]
        nbytes = sum(b.nbytes for b in weights)
        triples = list(zip(*(rotated(b, copies(nbytes)) for b in weights), strict=True))
        scales: dict[str, Any] = {}
        stock: Callable[..., Tensor] = torch.mm
        single: Callable[..., Tensor] = cutlass_ops.mm
        if self.mode != "bf16":
            scales["scale_a"] = operands.scales((self.m, 1), k, device)
            scales["scales_b"] = [operands.scales((1, n), k, device) for n in widths]
            stock = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
            single = partial(cutlass_ops.scaled_mm, fast_accum=fast)
        return Contest(
            ours=[partial(cutlass_ops.merged_mm, a, bs, **scales, fast_accum=fast) for bs in triples],
            rivals={"torch": [partial(_one_by_one, stock, a, bs, **scales) for bs in triples]},
            baselines={"separate": [partial(_one_by_one, single, a, bs, **scales) for bs in triples]},
            expected=partial(reference, a, weights, **scales, out_dtype=torch.float32),
            tolerance=operands.tolerance(self.mode, k),
            floor_bytes=operands.floor_bytes(a, nbytes, sum(widths)),
            comparable=lambda result: torch.cat(result, 1) if isinstance(result, list) else result,
        )


def _one_by_one(
    matmul: Callable[..., Tensor],
    a: Tensor,
    bs: Sequence[Tensor],
    scale_a: Tensor | None = None,
    scales_b: Sequence[Tensor] = (),
) -> list[Tensor]:
    if scale_a is None:
        return [matmul(a, b) for b in bs]
    return [matmul(a, b, scale_a, scale_b) for b, scale_b in zip(bs, scales_b, strict=True)]


LLAMA, QWEN = (4096, 1024, 4096), (4096, 512, 2048)

SUITE = Suite(
    "merged",
    "merged_mm against three calls of torch._scaled_mm or torch.mm",
    run_contests,
    [Merged(m, *shape, mode) for mode in ("fast", "bf16") for shape in (LLAMA, QWEN) for m in (1, 16, 256, 2048)],
    [
        Target("FP8", lambda case: case.mode != "bf16"),
        Target("bf16", lambda case: case.mode == "bf16"),
        Target("all, over three calls of ours", lambda case: True, versus="separate"),
    ],
)
