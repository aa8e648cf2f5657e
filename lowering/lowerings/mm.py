"""`mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, in_fast_layout
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import mm


def _lower(given: dict[str, Any]) -> Any:
    operands = {"a": in_fast_layout(given["a"], -1), "b": in_fast_layout(given["b"], -2)}
    return call_kernel(mm.OPERATOR, given | operands, weights=["b"])


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), (_, n) = hints(given["a"].shape), hints(given["b"].shape)
    return {"m": m, "n": n, "k": k, "dtype": given["a"].dtype}


LOWERING = Lowering(mm.OPERATOR, _lower, _problem)
