"""`scaled_mm` in int8, against `torch._int_mm` and its scales, compiled by stock torch.compile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import operands
from cutlass_ops.bench.cases import FLOOR, Suite, Target
from cutlass_ops.bench.compiled import compiled
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.bench.rivals import inductor
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE, Adapter
from cutlass_ops.ops.scaled_mm import reference
from cutlass_ops.tuning.timing import rotated


@dataclass(frozen=True)
class Int8(KernelCase):
    m: int
    n: int
    k: int
    zero_points: bool = False

    label = "int8"

    @property
    def has_rival(self) -> bool:
        return self.m > 16  # `torch._int_mm` refuses fewer rows.

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {MAX_AUTOTUNE: inductor.max_autotune(_scaled_int_mm)} if self.has_rival else {}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        m, n, k = self.m, self.n, self.k
        integers = partial(torch.randint, -128, 128, dtype=torch.int8, device=device)
        a, b = integers((m, k)), integers((n, k)).T
        scale_a, scale_b = (operands.scales(shape, k, device) / 64 for shape in ((m, 1), (1, n)))
        zeros: dict[str, Any] = {}
        if self.zero_points:
            zeros = {"azp": integers((m, 1)).int(), "azp_adj": b.sum(0, keepdim=True, dtype=torch.int32)}
        inputs = [(a, weight, scale_a, scale_b) for weight in rotated(b, copies(b.nbytes))]
        stock = compiled(_scaled_int_mm)
        return Contest(
            ours=[partial(cutlass_ops.scaled_mm, *each, **zeros) for each in inputs],
            rivals={"compiled": [partial(stock, *each, **zeros) for each in inputs]} if self.has_rival else {},
            expected=partial(reference, *inputs[0], None, None, None, torch.float32, None, **zeros),
            tolerance=2**-8,
            floor_bytes=operands.floor_bytes(a, b.nbytes, n),
        )


def _scaled_int_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, azp: Tensor | None = None, azp_adj: Tensor | None = None
) -> Tensor:
    sums = torch._int_mm(a, b)
    if azp is not None and azp_adj is not None:
        sums = sums - azp * azp_adj
    return (sums * scale_a * scale_b).bfloat16()


SUITE = Suite(
    "int8",
    "scaled_mm in int8 against a compiled torch._int_mm with its scales",
    run_contests,
    [Int8(m, *operands.MLP, zero_points) for zero_points in (False, True) for m in operands.MLP_ROWS],
    [
        Target("symmetric", lambda case: case.has_rival and not case.zero_points, 1.4),
        Target("with zero points", lambda case: case.has_rival and case.zero_points),
        Target("M = 1, over a bare read", lambda case: not case.has_rival, versus=FLOOR),
    ],
)
