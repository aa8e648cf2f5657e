"""`dual_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, in_fast_layout
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import dual_mm


def _lower(given: dict[str, Any]) -> Any:
    operands = {name: in_fast_layout(given[name], -1 if name == "a" else -2) for name in ("a", "b0", "b1")}
    return call_kernel(dual_mm.OPERATOR, given | operands, weights=["b0", "b1"])


def _problem(given: dict[str, Any]) -> dict[str, object]:
    m, k = hints(given["a"].shape[-2:])
    n = max(hints(given[name].shape)[-1] for name in ("b0", "b1"))
    return {"m": m, "n": n, "k": k, "dtype": given["a"].dtype, "fast_accum": given["fast_accum"]}


LOWERING = Lowering(dual_mm.OPERATOR, _lower, _problem)
