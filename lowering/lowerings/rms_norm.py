"""`rms_norm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, with_innermost
from cutlass_ops.lowering.nodes import as_matrix
from cutlass_ops.ops import rms_norm


def _lower(given: dict[str, Any]) -> Any:
    x = with_innermost(given["x"], len(given["x"].get_size()) - 1)
    return call_kernel(rms_norm.OPERATOR, given | {"x": x})


def _problem(given: dict[str, Any]) -> dict[str, object]:
    m, k = as_matrix(given["x"])
    return {"m": m, "k": k}


LOWERING = Lowering(rms_norm.OPERATOR, _lower, _problem)
