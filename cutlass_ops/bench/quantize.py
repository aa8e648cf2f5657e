"""`quantize` and `rms_norm`, against the kernels that Inductor makes of the same steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.compiled import compiled
from cutlass_ops.bench.contest import Contest, KernelCase, run_contests
from cutlass_ops.bench.operands import BLOCK
from cutlass_ops.bench.rivals import flashinfer, quack
from cutlass_ops.bench.rivals.entry import FLASHINFER, QUACK, Adapter
from cutlass_ops.ops.quantize import reference
from cutlass_ops.ops.rms_norm import EPS, normalized
from cutlass_ops.tuning.timing import rotated

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


@dataclass(frozen=True)
class Quantize(KernelCase):
    m: int
    k: int
    granularity: str
    norm: bool = False

    label = "quantize"

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        inputs, weight = _inputs(self.m, self.k, device, copies)
        options: dict[str, Any] = dict(granularity=self.granularity, norm_weight=weight if self.norm else None)
        stock = compiled(_quantize)
        return Contest(
            ours=[partial(cutlass_ops.quantize, x, **options) for x in inputs],
            rivals={"compiled": [partial(stock, x, **options) for x in inputs]},
            expected=lambda: _dequantize(reference(inputs[0], _FP8, **options)),
            tolerance=2**-6,  # A few values of a row lie so near a tie that they round the other way.
            floor_bytes=3 * self.m * self.k,
            comparable=_dequantize,
        )


@dataclass(frozen=True)
class Norm(KernelCase):
    m: int
    k: int

    label = "rms_norm"

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {FLASHINFER: flashinfer.rms_norm, QUACK: quack.rms_norm}

    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        inputs, weight = _inputs(self.m, self.k, device, copies)
        stock = compiled(_norm)
        return Contest(
            ours=[partial(cutlass_ops.rms_norm, x, weight) for x in inputs],
            rivals={"compiled": [partial(stock, x, weight) for x in inputs]},
            expected=partial(normalized, inputs[0], weight, EPS),
            tolerance=2**-8,
            floor_bytes=4 * self.m * self.k,
        )


def _inputs(m: int, k: int, device: str, copies: Callable[[int], int]) -> tuple[list[Tensor], Tensor]:
    x = (torch.randn(m, k, device=device) * (1 + torch.rand(m, 1, device=device))).bfloat16()
    return rotated(x, copies(x.nbytes)), (0.5 + torch.rand(k, device=device)).bfloat16()


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    """As transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _quantize(x: Tensor, granularity: str, norm_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    wide = (x if norm_weight is None else _norm(x, norm_weight)).float()
    if granularity == "block":
        wide = wide.unflatten(-1, (-1, BLOCK))
    scale = (wide.abs().amax() if granularity == "tensor" else wide.abs().amax(-1, keepdim=True)) / _LARGEST
    q = (wide / scale).clamp(-_LARGEST, _LARGEST).to(_FP8)
    return (q.flatten(1), scale.flatten(1)) if granularity == "block" else (q, scale)


def _dequantize(result: tuple[Tensor, Tensor]) -> Tensor:
    q, scale = result
    return q.float() * (scale.repeat_interleave(q.shape[1] // scale.shape[1], 1) if scale.ndim else scale)


ROWS = (1, 16, 256, 8192)
HIDDEN, INTERMEDIATE = 4096, 14336
GROUPS: dict[str, list[KernelCase]] = {
    "rows": [Quantize(m, k, "row") for k in (HIDDEN, INTERMEDIATE) for m in ROWS],
    "rows, with the norm": [Quantize(m, HIDDEN, "row", norm=True) for m in ROWS],
    "blocks": [Quantize(m, HIDDEN, "block") for m in ROWS],
    "blocks, with the norm": [Quantize(m, HIDDEN, "block", norm=True) for m in ROWS],
    "a whole tensor": [Quantize(m, HIDDEN, "tensor") for m in ROWS],
    "the norm alone": [Norm(m, HIDDEN) for m in ROWS],
}

SUITE = Suite(
    "quantize",
    "quantize and rms_norm against Inductor's kernels",
    run_contests,
    [case for cases in GROUPS.values() for case in cases],
    [Target(label, cases.__contains__) for label, cases in GROUPS.items()],
)
