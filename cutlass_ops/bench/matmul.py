"""`scaled_mm` against `torch._scaled_mm`, with the same scales and the same accumulation mode."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.bench.rivals import inductor
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE, Adapter
from cutlass_ops.ops.scaled_mm import reference
from cutlass_ops.tuning.timing import rotated


@dataclass(frozen=True)
class Matmul(KernelCase):
    m: int
    n: int
    k: int
    accum: str  # "fast" or "exact"
    scales: str = "row"  # or "tensor"

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {MAX_AUTOTUNE: inductor.max_autotune(stock_scaled_mm)}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        m, n, k, fast = self.m, self.n, self.k, self.accum == "fast"
        a, b = operands.activations(m, k, self.accum, device), operands.weight(k, n, self.accum, device)
        shapes = ((m, 1), (1, n)) if self.scales == "row" else ((), ())
        scale_a, scale_b = (operands.scales(shape, k, device) for shape in shapes)
        inputs = [(a, weight, scale_a, scale_b) for weight in rotated(b, copies(b.nbytes))]
        stock = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
        return Contest(
            ours=[partial(cutlass_ops.scaled_mm, *each, fast_accum=fast) for each in inputs],
            rivals={"torch": [partial(stock, *each) for each in inputs]},
            expected=partial(reference, *inputs[0], None, None, None, torch.float32, None),
            tolerance=operands.tolerance(self.accum, k),
            floor_bytes=operands.floor_bytes(a, b.nbytes, n),
        )


def stock_scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast_accum: bool = False) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)


# N×K of Llama-3-8B's four projections, and of Llama-3-70B's square ones.
WEIGHTS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (8192, 8192))
ROWS = (1, 16, 64, 256, 1024, 8192)

SUITE = Suite(
    "matmul",
    "scaled_mm against torch._scaled_mm, rowwise",
    run_contests,
    [Matmul(m, n, k, accum) for accum in ("fast", "exact") for n, k in WEIGHTS for m in ROWS],
    [
        Target("M ≤ 64, fast", lambda case: case.m <= 64 and case.accum == "fast", 1.35),
        Target("M ≤ 64, exact", lambda case: case.m <= 64 and case.accum == "exact", 1.5),
        Target("M ≥ 256, fast", lambda case: case.m >= 256 and case.accum == "fast", 1.03),
        Target("M ≥ 256, exact", lambda case: case.m >= 256 and case.accum == "exact", 1.07),
    ],
)
