"""`quantize` and the matmuls under other names, for the compiled layers of `hf.prepare`.

The pass leaves a call by hand as it was written. These it may fuse with their neighbours.
"""

import torch
from torch import Tensor

from cutlass_ops.ops import grouped_mixed_mm, grouped_mm, library, mixed_mm, quantize, scaled_mm, schema
from cutlass_ops.ops.operator import Operator


def _quantize(x: Tensor, dtype: torch.dtype, granularity: str) -> tuple[Tensor, Tensor]:
    return quantize.quantize(x, dtype, granularity=granularity)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    return scaled_mm.scaled_mm(a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, fast_accum=fast_accum)


def _alias(operator: Operator) -> torch._ops.OpOverload:
    def run(*args: object) -> Tensor:
        return operator(*args)

    return library.define(schema.schema_of(f"_fusable_{operator.name}", operator.call, "Tensor"), run, run)


MIXED_MM, GROUPED_MM, GROUPED_MIXED_MM = (_alias(op.OPERATOR) for op in (mixed_mm, grouped_mm, grouped_mixed_mm))
QUANTIZE = library.define(
    "_fusable_quantize(Tensor x, ScalarType dtype, str granularity) -> (Tensor, Tensor)", _quantize, _quantize
)
SCALED_MM = library.define(
    "_fusable_scaled_mm(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype,"
    " bool fast_accum) -> Tensor",
    _scaled_mm,
    _scaled_mm,
)
