"""`dual_mm` against the two matmuls and the gate of a SwiGLU, compiled by stock torch.compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.compiled import compiled
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.bench.rivals import inductor, quack
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE, QUACK, Adapter
from cutlass_ops.ops.dual_mm import reference
from cutlass_ops.tuning.timing import rotated


@dataclass(frozen=True)
class Dual(KernelCase):
    m: int
    n: int  # of one side
    k: int
    mode: str  # "bf16", or FP8's accumulation: "fast" or "exact"

    label = "dual"

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        if self.mode != "bf16":
            return {MAX_AUTOTUNE: inductor.max_autotune(_fp8_pair)}
        tuned = inductor.max_autotune(lambda a, b0, b1, fast_accum: _bf16_pair(a, b0, b1))
        return {MAX_AUTOTUNE: tuned, QUACK: quack.dual_mm}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        m, n, k = self.m, self.n, self.k
        a = operands.activations(m, k, self.mode, device)
        gate, up = (operands.weight(k, n, self.mode, device) for _ in range(2))
        pairs = list(zip(*(rotated(b, copies(2 * b.nbytes)) for b in (gate, up)), strict=True))
        shapes = {} if self.mode == "bf16" else {"scale_a": (m, 1), "scale_b0": (1, n), "scale_b1": (1, n)}
        scales: dict[str, Any] = {name: operands.scales(shape, k, device) for name, shape in shapes.items()}
        fast = self.mode == "fast"
        stock = partial(compiled(_fp8_pair), **scales, fast_accum=fast) if scales else compiled(_bf16_pair)
        return Contest(
            ours=[partial(cutlass_ops.dual_mm, a, *pair, **scales, fast_accum=fast) for pair in pairs],
            rivals={"compiled": [partial(stock, a, *pair) for pair in pairs]},
            expected=partial(reference, a, gate, up, **scales, out_dtype=torch.float32),
            tolerance=2 * operands.tolerance(self.mode, k),  # The gate multiplies two sums.
            floor_bytes=operands.floor_bytes(a, 2 * gate.nbytes, n),
        )


def _bf16_pair(a: Tensor, b0: Tensor, b1: Tensor) -> Tensor:
    return F.silu(a @ b0) * (a @ b1)


def _fp8_pair(
    a: Tensor, b0: Tensor, b1: Tensor, scale_a: Tensor, scale_b0: Tensor, scale_b1: Tensor, fast_accum: bool
) -> Tensor:
    gate = torch._scaled_mm(a, b0, scale_a, scale_b0, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)
    up = torch._scaled_mm(a, b1, scale_a, scale_b1, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)
    return F.silu(gate) * up


SUITE = Suite(
    "dual",
    "dual_mm against a compiled SwiGLU pair",
    run_contests,
    [Dual(m, *operands.MLP, mode) for mode in ("fast", "exact", "bf16") for m in operands.MLP_ROWS],
    [
        Target("FP8, fast", lambda case: case.mode == "fast", 1.15),
        Target("FP8, exact", lambda case: case.mode == "exact", 1.15),
        Target("bf16", lambda case: case.mode == "bf16"),
    ],
)
