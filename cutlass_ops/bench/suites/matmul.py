"""`scaled_mm` against `torch._scaled_mm` in the same accumulation mode, and `mm` against cuBLAS."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import reference
from cutlass_ops.bench.baselines import QUACK, Adapter, Calls, like, max_autotune, quack
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.inputs import Inputs, floor_bytes, tolerance
from cutlass_ops.bench.kernel_case import KernelCase, Problem


@dataclass(frozen=True)
class Gemm(KernelCase):
    m: int
    n: int
    k: int

    def product(self, ours: Calls, baselines: dict[str, Calls], mode: str) -> Problem:
        """Returns the problem of calls whose positional arguments are `a`, `b` and any scales."""
        a, b, *_ = operands = ours[0].args
        expected = partial(reference.matmul, *operands)
        return Problem(ours, baselines, expected, tolerance(mode, self.k), floor_bytes(a, b.nbytes, self.n))


@dataclass(frozen=True)
class Matmul(Gemm):
    accum: str  # "fast" or "exact"
    scales: str = "row"  # or "tensor"

    def optional_baselines(self) -> dict[str, Adapter]:
        return max_autotune(stock_scaled_mm)

    def problem(self, make: Inputs) -> Problem:
        m, n, k, fast = self.m, self.n, self.k, self.accum == "fast"
        a, b = make.activations(m, k, self.accum), make.weight(k, n, self.accum)
        scales = [make.scales(k, *shape) for shape in (((m, 1), (1, n)) if self.scales == "row" else ((), ()))]
        ours = [partial(cutlass_ops.scaled_mm, a, *each, *scales, fast_accum=fast) for each in make.rotation(b)]
        stock: Any = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
        return self.product(ours, {"torch": [partial(stock, *call.args) for call in ours]}, self.accum)


@dataclass(frozen=True)
class Mm(Gemm):
    label = "mm"

    def optional_baselines(self) -> dict[str, Adapter]:
        return max_autotune(lambda a, b: a @ b) | {QUACK: quack.mm}

    def problem(self, make: Inputs) -> Problem:
        a, b = make.activations(self.m, self.k, "bf16"), make.weight(self.k, self.n, "bf16")
        ours = [partial(cutlass_ops.mm, a, *each) for each in make.rotation(b)]
        return self.product(ours, {"cublas": like(ours, torch.mm)}, "bf16")


def stock_scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool = False) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


# N×K of Llama-3-8B's four projections; and of a router, a projection of keys, and a layer of a small model.
_LLAMA, _SMALL = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)), ((128, 2048), (1024, 4096), (576, 576))
_FEW, _MANY, _MM_ROWS = (1, 16, 64), (256, 1024, 8192), (1, 16, 64, 128, 256)


def _matmuls(rows: tuple[int, ...], *modes: str) -> list[Matmul]:
    return [Matmul(m, n, k, accum) for accum in modes for n, k in (*_LLAMA, (8192, 8192)) for m in rows]


MATMUL = Suite(
    "matmul",
    "scaled_mm against torch._scaled_mm, rowwise",
    [
        Target("M ≤ 64, fast", _matmuls(_FEW, "fast"), 1.35),
        Target("M ≤ 64, exact", _matmuls(_FEW, "exact"), 1.5),
        Target("M ≥ 256, fast", _matmuls(_MANY, "fast"), 1.03),
        Target("M ≥ 256, exact", _matmuls(_MANY, "exact"), 1.07),
    ],
    _matmuls(_FEW + _MANY, "fast", "exact"),
)
MM = Suite(
    "mm",
    "mm in bf16 against cuBLAS",
    [
        *(Target(f"Llama, M = {m}", [Mm(m, *weight) for weight in _LLAMA]) for m in _MM_ROWS),
        Target("small weights", [Mm(m, *weight) for weight in _SMALL for m in _MM_ROWS]),
    ],
    [Mm(m, *weight) for weight in _LLAMA + _SMALL for m in _MM_ROWS],
)
