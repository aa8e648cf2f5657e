"""`quantize` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, with_innermost
from cutlass_ops.lowering.nodes import as_matrix
from cutlass_ops.ops import quantize


def _lower(given: dict[str, Any]) -> Any:
    return call_kernel(quantize.OPERATOR, given | {"x": with_innermost(given["x"], len(given["x"].get_size()) - 1)})


def _problem(given: dict[str, Any]) -> dict[str, object]:
    m, k = as_matrix(given["x"])
    return {"m": m, "k": k, "granularity": given["granularity"], "norm": given["norm_weight"] is not None}


LOWERING = Lowering(quantize.OPERATOR, _lower, _problem)
