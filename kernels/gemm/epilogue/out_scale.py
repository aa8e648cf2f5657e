"""Divides the output by one value, ahead of a cast to FP8."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Staging, Term, reads


@dataclass(frozen=True)
class OutScale(Term):
    out_scale: Any = reads(Staging.SCALAR)

    def apply(self, f: Any, x: Any, out_scale: Any) -> Any:
        return x * f.reciprocal(out_scale)
