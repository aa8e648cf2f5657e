"""A call of `quantize` or `rms_norm`, as their launchers take it."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime.layout import ALIGNMENT, has_aligned_rows
from cutlass_ops.kernels.runtime.plan import Plan

RUN = 8  # adjacent elements that a thread takes at once
MAX_AMAXES = 1024  # CTAs that measure a whole tensor
_MAX_CTAS = 2**20


class Scales(enum.Enum):
    NONE = "the output is not quantized"
    ROW = "one for each row"
    BLOCK = "one for each 128 of a row"
    MEASURE = "none yet: each CTA writes the amax of its rows"
    TENSOR = "one, from those amaxes"


@dataclass(frozen=True)
class RowVariant:
    """What a kernel for a request is compiled for. An optional operand is its dtype, or None."""

    x: torch.dtype
    out: torch.dtype
    weight: torch.dtype | None = None
    scales: Scales = Scales.NONE
    adds_one: bool = False
    residual: torch.dtype | None = None


@dataclass(frozen=True)
class RowRequest:
    """The operands of one call. The tensors are 2D and not empty, and the outputs are contiguous."""

    out: Tensor
    x: Tensor
    weight: Tensor | None  # of an RMS norm, 1D
    eps: float
    scales: Scales = Scales.NONE
    scale: Tensor | None = None
    zero_scale: float = 1.0  # replaces a scale of 0
    adds_one: bool = False  # to the norm's weight
    residual: Tensor | None = None  # is added to the norm, if there are no scales

    @property
    def variant(self) -> RowVariant:
        weight, residual = (None if each is None else each.dtype for each in (self.weight, self.residual))
        return RowVariant(self.x.dtype, self.out.dtype, weight, self.scales, self.adds_one, residual)

    @property
    def is_aligned(self) -> bool:
        """Whether runs are whole, contiguous and aligned."""
        is_whole = self.x.shape[1] % RUN == 0 and self.out.data_ptr() % ALIGNMENT == 0
        return is_whole and all(has_aligned_rows(x) for x in (self.x, self.weight, self.residual) if x is not None)

    def passes(self, plan: Plan) -> Iterator[tuple[Scales, int, Tensor | None]]:
        """Yields what each launch does, its number of CTAs, and the buffer with an amax for each."""
        rows = self.x.shape[0]
        if self.scales != Scales.TENSOR or rows == 1:
            yield Scales.ROW if self.scales == Scales.TENSOR else self.scales, min(rows, _MAX_CTAS), None
            return
        amaxes = plan.empty([min(rows, MAX_AMAXES)], torch.float32)
        for scales in (Scales.MEASURE, Scales.TENSOR):
            yield scales, len(amaxes), amaxes


def describe(folder: str, granularity: str | None, norm: bool) -> str:
    return f"{folder}{'_norm' * norm}" + (f"_quantize_{granularity}" if granularity else "")
