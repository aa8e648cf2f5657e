"""Multiplies each row of the output by a weight, such as a router's."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads


@dataclass(frozen=True)
class RowWeight(Term):
    row_weight: Any = reads(Staging.ROW)

    def apply(self, f: Any, x: Any, row_weight: Any) -> Any:
        return x * row_weight
