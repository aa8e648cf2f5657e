"""`rms_norm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, result_layout, with_innermost
from cutlass_ops.lowering.nodes import as_matrix
from cutlass_ops.ops import rms_norm


def _lower(given: dict[str, Any]) -> Any:
    x = with_innermost(given["x"], len(given["x"].get_size()) - 1)
    return call_kernel("rms_norm", result_layout(), x=x, weight=given["weight"], eps=given["eps"])


def _problem(given: dict[str, Any]) -> dict[str, object]:
    m, k = as_matrix(given["x"])
    return {"m": m, "k": k}


LOWERING = Lowering(rms_norm.OP, rms_norm.run_into, _lower, _problem)
