"""`scaled_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, with_innermost
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.lowering.patterns.block_scales import has_block_scales
from cutlass_ops.ops import scaled_mm


def _lower(given: dict[str, Any]) -> Any:
    operands = {"a": with_innermost(given["a"], 1), "b": with_innermost(given["b"], 0)}
    return call_kernel(scaled_mm.OPERATOR, given | operands, weights=["b"])


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), (_, n) = hints(given["a"].shape), hints(given["b"].shape)
    dtype, blockwise = given["a"].dtype, has_block_scales(given["scale_b"], given["b"])
    return {"m": m, "n": n, "k": k, "fast_accum": given["fast_accum"], "dtype": dtype, "blockwise": blockwise}


LOWERING = Lowering(scaled_mm.OPERATOR, _lower, _problem)
