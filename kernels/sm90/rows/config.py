"""The shape of a row kernel, and its launch."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import ABSENT, View
from cutlass_ops.kernels.runtime import compiler, layout
from cutlass_ops.kernels.runtime.layout import ceil_div, round_up
from cutlass_ops.kernels.runtime.limits import MAX_SIZE
from cutlass_ops.kernels.sm90.gemm import host

RUN = 8  # adjacent elements that a thread takes at once
MAX_THREADS = 1024
MAX_PEAKS = 1024  # CTAs that measure a whole tensor
_MAX_RUNS = 4
_MAX_CTAS = 2**20
_FEW_ROWS = 512


class Scales(enum.Enum):
    NONE = "the output is not quantized"
    ROW = "one for each row"
    BLOCK = "one for each 128 of a row"
    MEASURE = "none yet: each CTA writes the peak of its rows"
    TENSOR = "one, from those peaks"


class RowArguments(NamedTuple):
    m: Any = 0
    k: Any = 0
    ctas: Any = 0
    threads: Any = 0
    eps: Any = 0.0
    zero_scale: Any = 1.0  # replaces a scale of 0
    x: View = ABSENT
    weight: View = ABSENT
    out: Any = 0  # This and the next two are addresses of contiguous tensors.
    scale: Any = 0
    peaks: Any = 0  # one for each CTA


@dataclass(frozen=True)
class RowSpec:
    """Everything that a compiled kernel depends on."""

    x: torch.dtype
    out: torch.dtype
    weight: torch.dtype | None  # of an RMS norm
    scales: Scales
    runs: int  # that a thread holds
    resident: bool  # a CTA's registers hold a whole row, so it is read once
    aligned: bool  # runs are whole, contiguous and aligned

    arch = "sm_90a"

    @property
    def name(self) -> str:
        marks = {"norm": self.weight, f"quantize_{self.scales.name.lower()}": self.scales != Scales.NONE}
        return "_".join(["sm90", *filter(marks.get, marks)])

    def program(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutlass_ops.kernels.sm90.rows.kernel import RowKernel

        return RowKernel(self), RowArguments()


def launch(
    scales: Scales,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    scale: Tensor | None = None,
    peaks: Tensor | None = None,
    zero_scale: float = 1.0,
) -> None:
    m, k = x.shape
    aligned = k % RUN == 0 and out.data_ptr() % layout.ALIGNMENT == 0 and layout.has_aligned_rows(x)
    aligned = aligned and (weight is None or layout.has_aligned_rows(weight))
    function, threads = _prepare(x.dtype, out.dtype, host.dtype_of(weight), scales, aligned, m <= _FEW_ROWS, k)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (out, scale, peaks))
    ctas = min(m, _MAX_CTAS) if peaks is None else len(peaks)
    arguments = (
        m,
        k,
        ctas,
        threads,
        float(eps),
        float(zero_scale),
        host.matrix_view(x),
        host.by_column(weight),
        *addresses,
    )
    compiler.run(function, x.get_device(), arguments)


@functools.lru_cache(maxsize=1024)
def _prepare(
    x: torch.dtype, out: torch.dtype, weight: torch.dtype | None, scales: Scales, aligned: bool, few: bool, k: int
) -> tuple[Callable[..., None], int]:
    """A few rows are done soonest by many threads each; many rows need many loads in flight."""
    if k > MAX_SIZE:
        raise ValueError(f"x has rows of {k} elements; they must have at most {MAX_SIZE}")
    wanted = 512 if few else 128
    most = _MAX_RUNS if aligned and x.itemsize == 2 else 2
    runs = next((runs for runs in (1, 2) if k <= runs * wanted * RUN), most)
    threads = min(round_up(ceil_div(k, runs * RUN), 32), MAX_THREADS)
    return compiler.load(RowSpec(x, out, weight, scales, runs, k <= runs * threads * RUN, aligned)), threads
