"""`mm` in bf16 on few rows, against cuBLAS. It shows where a graph's matmuls should come to us."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import cutlass_ops
from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.bench.matmul import WEIGHTS
from cutlass_ops.bench.rivals import inductor, quack
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE, QUACK, Adapter
from cutlass_ops.tuning.timing import rotated


@dataclass(frozen=True)
class Plain(KernelCase):
    m: int
    n: int
    k: int

    label = "mm"

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {MAX_AUTOTUNE: inductor.max_autotune(lambda a, b: a @ b), QUACK: quack.mm}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        a, b = operands.activations(self.m, self.k, "bf16", device), operands.weight(self.k, self.n, "bf16", device)
        weights = rotated(b, copies(b.nbytes))
        return Contest(
            ours=[partial(cutlass_ops.mm, a, each) for each in weights],
            rivals={"cublas": [partial(torch.mm, a, each) for each in weights]},
            expected=lambda: a.float() @ b.float(),
            tolerance=operands.tolerance("bf16", self.k),
            floor_bytes=operands.floor_bytes(a, b.nbytes, self.n),
        )


# N×K. The small ones are a router, a projection of keys, and a layer of a small model.
LLAMA, SMALL = WEIGHTS[:4], ((128, 2048), (1024, 4096), (576, 576))
ROWS = (1, 16, 64, 128, 256)


def _llama_at(m: int) -> Callable[[Plain], bool]:
    return lambda case: case.m == m and (case.n, case.k) in LLAMA


SUITE = Suite(
    "mm",
    "mm in bf16 against cuBLAS",
    run_contests,
    [Plain(m, n, k) for n, k in LLAMA + SMALL for m in ROWS],
    [
        *(Target(f"Llama, M = {m}", _llama_at(m)) for m in ROWS),
        Target("small weights", lambda case: (case.n, case.k) in SMALL),
    ],
)
