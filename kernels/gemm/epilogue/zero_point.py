"""Turns the product of an int8 `a` into that of `a - azp`, exactly. It must come first."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads


@dataclass(frozen=True)
class ZeroPoint(Term):
    azp: Any = reads(Staging.A_ROW)
    azp_adj: Any = reads(Staging.COLUMN)  # the column sums of the weight

    takes_integers = True

    def apply(self, f: Any, x: Any, azp: Any, azp_adj: Any) -> Any:
        return f.to_int64(x) - f.to_int64(azp) * f.to_int64(azp_adj)
