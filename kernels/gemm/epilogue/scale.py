"""Multiplies by the scales of quantized operands, where they do not vary along K."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads


@dataclass(frozen=True)
class RowScale(Term):
    scale_a: Any = reads(Staging.A_ROW)

    def apply(self, f: Any, x: Any, scale_a: Any) -> Any:
        return x * scale_a


@dataclass(frozen=True)
class ColumnScale(Term):
    scale_b: Any = reads(Staging.COLUMN)

    def apply(self, f: Any, x: Any, scale_b: Any) -> Any:
        return x * scale_b
