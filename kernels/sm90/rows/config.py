"""What a row kernel is compiled for, and what it is given at run time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_ops.kernels.common.rows import RowVariant, Scales
from cutlass_ops.kernels.gemm.arguments import ABSENT, View

MAX_THREADS = 1024


class RowArguments(NamedTuple):
    m: Any = 0
    k: Any = 0
    ctas: Any = 0
    threads: Any = 0
    eps: Any = 0.0
    zero_scale: Any = 1.0  # replaces a scale of 0
    x: View = ABSENT
    weight: View = ABSENT
    residual: View = ABSENT
    out: Any = 0  # This and the next two are addresses of contiguous tensors.
    scale: Any = 0
    amaxes: Any = 0  # one for each CTA


@dataclass(frozen=True, kw_only=True)
class RowSpec(RowVariant):
    """Everything that a compiled kernel depends on."""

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
