"""Adds a tensor of the output's shape."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads


@dataclass(frozen=True)
class Residual(Term):
    residual: Any = reads(Staging.TILE)

    def apply(self, f: Any, x: Any, residual: Any) -> Any:
        return x + residual
