"""`quantize` and `rms_norm`, against the kernels that Inductor makes of the same steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_ops
from cutlass_ops.bench.baselines import FLASHINFER, QUACK, Adapter, compiled, flashinfer, like, quack
from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import KernelCase, Problem
from cutlass_ops.bench.reference import BLOCK, EPS, dequantize

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Norm(KernelCase):
    m: int
    k: int

    label = "rms_norm"

    def optional_baselines(self) -> dict[str, Adapter]:
        return {FLASHINFER: flashinfer.rms_norm, QUACK: quack.rms_norm}

    def problem(self, make: Inputs) -> Problem:
        x, weight = _operands(make, self.m, self.k)
        ours = [partial(cutlass_ops.rms_norm, each, weight) for (each,) in make.rotation(x)]
        baselines = {"compiled": like(ours, compiled(_norm))}
        return Problem(ours, baselines, lambda: _norm(x.float(), weight), 2**-8, 4 * x.numel())


@dataclass(frozen=True)
class Quantize(KernelCase):
    m: int
    k: int
    granularity: str
    norm: bool = False

    label = "quantize"

    def problem(self, make: Inputs) -> Problem:
        x, weight = _operands(make, self.m, self.k)
        options: dict[str, Any] = dict(granularity=self.granularity, norm_weight=weight if self.norm else None)
        ours = [partial(cutlass_ops.quantize, each, **options) for (each,) in make.rotation(x)]
        return Problem(
            ours,
            {"compiled": like(ours, compiled(_quantize))},
            # On a GPU, dividing by a Python number multiplies by its reciprocal, which would break ties otherwise.
            lambda: dequantize(*_quantize(x.float(), **options, largest=x.new_tensor(_LARGEST))),
            tolerance=2**-6,  # A few values of a row lie so near a tie that they round the other way.
            floor_bytes=3 * x.numel(),
            comparable=lambda result: dequantize(*result),
        )


def _operands(make: Inputs, m: int, k: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(m, k, device=make.device) * (1 + torch.rand(m, 1, device=make.device))
    return x.bfloat16(), make.around(1, k).bfloat16()


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    """The RMS norm as transformers writes it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _quantize(
    x: Tensor, granularity: str, norm_weight: Tensor | None, largest: Any = _LARGEST
) -> tuple[Tensor, Tensor]:
    wide = (x if norm_weight is None else _norm(x, norm_weight)).float()
    if granularity == "block":
        wide = wide.unflatten(-1, (-1, BLOCK))
    scale = (wide.abs().amax() if granularity == "tensor" else wide.abs().amax(-1, keepdim=True)) / largest
    q = (wide / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return (q.flatten(1), scale.flatten(1)) if granularity == "block" else (q, scale)


_ROWS = (1, 16, 256, 8192)
SUITE = Suite(
    "quantize",
    "quantize and rms_norm against Inductor's kernels",
    [
        Target("rows", [Quantize(m, k, "row") for k in (4096, 14336) for m in _ROWS]),
        Target("rows, with the norm", [Quantize(m, 4096, "row", norm=True) for m in _ROWS]),
        Target("blocks", [Quantize(m, 4096, "block") for m in _ROWS]),
        Target("blocks, with the norm", [Quantize(m, 4096, "block", norm=True) for m in _ROWS]),
        Target("a whole tensor", [Quantize(m, 4096, "tensor") for m in _ROWS]),
        Target("the norm alone", [Norm(m, 4096) for m in _ROWS]),
    ],
)
