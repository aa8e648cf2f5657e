"""Normalizes and quantizes a few rows inside the matmul that reads them.

Every CTA computes the rows for itself, while its first weights arrive, and keeps them in shared memory for all its
tiles. That saves a launch, but repeats the work in each CTA, so it pays for very few rows only.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cutlass_ops.kernels.common.rows import RUN, RowRequest, RowVariant, Scales
from cutlass_ops.kernels.runtime.layout import ceil_div

THREADS = 128
MAX_ROWS = 4
_RESIDENT_BYTES = 16 * 1024  # A single row may take more.
_MAX_REGISTERS = 96  # of a thread, for its share of one row of every input


class Residency(NamedTuple):
    """The shared memory that the rows take."""

    rows: int
    steps: int  # of a whole K


@dataclass(frozen=True)
class RowPrologue:
    """Each step reads the result of the one before. The last gives `a`, and its scales if it has any."""

    steps: tuple[RowVariant, ...]
    k: int

    @staticmethod
    def of(requests: Sequence[RowRequest]) -> "RowPrologue":
        return RowPrologue(tuple(request.variant for request in requests), requests[0].x.shape[1])

    @property
    def runs(self) -> int:
        """The number of runs of a row that each thread holds."""
        return ceil_div(self.k, THREADS * RUN)

    @property
    def scales(self) -> Scales:
        return self.steps[-1].scales

    @property
    def rows(self) -> int:
        """The most rows that it takes."""
        return max(1, min(MAX_ROWS, _RESIDENT_BYTES // (self.k * self.steps[-1].out.itemsize)))

    @property
    def registers(self) -> int:
        return self.runs * sum(dtype.itemsize for dtype in self.inputs) * RUN // 4

    @property
    def is_short(self) -> bool:
        """Whether it fits the registers of a CTA that shares its SM with two others."""
        return self.runs <= 4 and self.registers <= _MAX_REGISTERS // 3

    @property
    def inputs(self) -> list[torch.dtype]:
        """The dtypes of all that a thread loads."""
        optional = (dtype for step in self.steps for dtype in (step.weight, step.residual))
        return [self.steps[0].x, *(dtype for dtype in optional if dtype is not None)]


def fits(requests: Sequence[RowRequest]) -> bool:
    """Returns whether a matmul can take these steps. If not, each is a launch of its own."""
    prologue, rows = RowPrologue.of(requests), requests[0].x.shape[0]
    is_aligned = prologue.k % 16 == 0 and all(request.is_aligned for request in requests)
    is_small = rows <= prologue.rows and prologue.registers <= _MAX_REGISTERS
    return is_aligned and is_small and prologue.scales != Scales.TENSOR
