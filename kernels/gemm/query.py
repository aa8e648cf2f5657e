"""A matmul by its sizes alone, as the compiler's pass asks about it before any tensor exists."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cutlass_ops.kernels.runtime.layout import ceil_div

_MAX_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class Query:
    op: str
    m: int  # of all groups together
    k: int
    n: int = 0  # of one weight
    ns: Sequence[int] = ()  # in place of `n`, for each member of a merged matmul
    dtype: torch.dtype = torch.bfloat16  # of `a`
    fast_accum: bool = False
    blockwise: bool = False
    bits: int = 0  # of a packed weight
    encoding: str = "int"
    groups: int = 1
    sides: int = 1  # that a gate takes from each group's weight
    gathers: bool = False
    terms: int = 0  # the rows that are added up for each token
    rowwise: bool = False  # whether stock would be given a scale for each row
    stock_is_triton: bool = False
    has_scales: bool = False  # For these three, stock makes another pass over the result.
    has_activation: bool = False
    has_residual: bool = False

    @property
    def is_grouped(self) -> bool:
        return "grouped" in self.op

    @property
    def rows_per_group(self) -> int:
        return max(ceil_div(self.m, max(self.groups, 1)), 1)

    @property
    def gate_sides(self) -> int:
        return 2 if self.op == "dual_mm" else self.sides

    @property
    def columns(self) -> int:
        """The columns of all the weights of a group."""
        return max(sum(self.ns) + self.n * (2 if self.op == "dual_mm" else 1), 1)

    @property
    def suffix(self) -> str:
        """The end of its kernel's name in a report."""
        form = {"dual_mm": "_gated", "merged_mm": "_merged"}.get(self.op, "_grouped" * self.is_grouped)
        if not self.bits:
            return form
        form = form or ("_gated" if self.sides == 2 else "_merged" * (len(self.ns) > 1))
        return f"{form}_{self.encoding}{self.bits if self.encoding == 'int' else ''}"


def has_too_many_rows(m: int) -> str | None:
    """Returns why a bf16 or fp16 matmul stays with cuBLAS, if it does."""
    return f"cuBLAS is as fast with more than {_MAX_ROWS} rows" if m > _MAX_ROWS else None
