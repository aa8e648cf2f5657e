"""Adds a value to each column."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads


@dataclass(frozen=True)
class Bias(Term):
    bias: Any = reads(Staging.COLUMN, is_optional=True)

    def apply(self, f: Any, x: Any, bias: Any) -> Any:
        return x + bias
