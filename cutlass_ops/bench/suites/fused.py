"""The ops that join matmuls: `dual_mm` against a compiled SwiGLU, and `merged_mm` against a call for each weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench import reference
from cutlass_ops.bench.baselines import QUACK, Adapter, compiled, like, max_autotune, quack
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.inputs import MLP, MLP_ROWS, Inputs, floor_bytes, tolerance
from cutlass_ops.bench.kernel_case import KernelCase, Problem
from cutlass_ops.bench.suites.matmul import Gemm, stock_scaled_mm


@dataclass(frozen=True)
class Dual(Gemm):
    mode: str

    label = "dual"

    def optional_baselines(self) -> dict[str, Adapter]:
        return max_autotune(_swiglu) | ({QUACK: quack.dual_mm} if self.mode == "bf16" else {})

    def problem(self, make: Inputs) -> Problem:
        m, n, k, mode = self.m, self.n, self.k, self.mode
        a, gate, up = make.activations(m, k, mode), make.weight(k, n, mode), make.weight(k, n, mode)
        shapes = {} if mode == "bf16" else {"scale_a": (m, 1), "scale_b0": (1, n), "scale_b1": (1, n)}
        scales: dict[str, Any] = {name: make.scales(k, *shape) for name, shape in shapes.items()}
        dual_mm = partial(cutlass_ops.dual_mm, a, **scales, fast_accum=mode == "fast")
        ours = [partial(dual_mm, *pair) for pair in make.rotation(gate, up)]

        def expected() -> Tensor:
            side = partial(reference.matmul, a, scale_a=scales.get("scale_a"))
            return F.silu(side(gate, scale_b=scales.get("scale_b0"))) * side(up, scale_b=scales.get("scale_b1"))

        baselines = {"compiled": like(ours, compiled(_swiglu))}
        # The gate multiplies two sums, and so adds their errors.
        return Problem(ours, baselines, expected, 2 * tolerance(mode, k), floor_bytes(a, 2 * gate.nbytes, n))


@dataclass(frozen=True)
class Merged(KernelCase):
    m: int
    n: int  # of q
    kv: int  # N of k, and of v
    k: int
    mode: str

    label = "merged"

    def problem(self, make: Inputs) -> Problem:
        widths, k, mode = (self.n, self.kv, self.kv), self.k, self.mode
        a, weights = make.activations(self.m, k, mode), [make.weight(k, n, mode) for n in widths]
        options: dict[str, Any] = {}
        if mode != "bf16":
            options = {"scale_a": make.scales(k, self.m, 1), "scales_b": [make.scales(k, 1, n) for n in widths]}
        stock, single = (stock_scaled_mm, cutlass_ops.scaled_mm) if options else (torch.mm, cutlass_ops.mm)
        accum: dict[str, Any] = {"fast_accum": mode == "fast"} if options else {}
        ours = [partial(cutlass_ops.merged_mm, a, bs, **options, **accum) for bs in make.rotation(*weights)]
        return Problem(
            ours,
            {"torch": like(ours, partial(_one_by_one, stock))},
            lambda: torch.cat(_one_by_one(reference.matmul, a, weights, **options), 1),
            tolerance(mode, k),
            floor_bytes(a, sum(b.nbytes for b in weights), sum(widths)),
            easier={"separate": like(ours, partial(_one_by_one, single))},
            comparable=lambda result: torch.cat(result, 1) if isinstance(result, list) else result,
        )


def _swiglu(a: Tensor, b0: Tensor, b1: Tensor, fast_accum: bool, **scales: Tensor) -> Tensor:
    if not scales:
        return F.silu(a @ b0) * (a @ b1)
    gate = stock_scaled_mm(a, b0, scales["scale_a"], scales["scale_b0"], fast_accum)
    return F.silu(gate) * stock_scaled_mm(a, b1, scales["scale_a"], scales["scale_b1"], fast_accum)


def _one_by_one(
    matmul: Any, a: Tensor, bs: Sequence[Tensor], scale_a: Any = None, scales_b: Sequence[Tensor] = (), **options: bool
) -> list[Tensor]:
    if scale_a is None:
        return [matmul(a, b) for b in bs]
    return [matmul(a, b, scale_a, scale_b, **options) for b, scale_b in zip(bs, scales_b, strict=True)]


DUAL = Suite(
    "dual",
    "dual_mm against a compiled SwiGLU pair",
    [
        Target(label, [Dual(m, *MLP, mode) for m in MLP_ROWS], goal)
        for label, mode, goal in (("FP8, fast", "fast", 1.15), ("FP8, exact", "exact", 1.15), ("bf16", "bf16", None))
    ],
)

_QKV = (4096, 1024, 4096), (4096, 512, 2048)  # of Llama-3-8B and Qwen3-30B-A3B
_FP8, _BF16 = ([Merged(m, *shape, mode) for shape in _QKV for m in (1, 16, 256, 2048)] for mode in ("fast", "bf16"))
MERGED = Suite(
    "merged",
    "merged_mm against three calls of torch._scaled_mm or torch.mm",
    [
        Target("FP8", _FP8),
        Target("bf16", _BF16),
        Target("all, over three calls of ours", _FP8 + _BF16, None, "separate"),
    ],
)
