"""`merged_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, in_fast_layout
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import merged_mm


def _lower(given: dict[str, Any]) -> Any:
    a, bs = in_fast_layout(given["a"], -1), [in_fast_layout(b, -2) for b in given["bs"]]
    return call_kernel(merged_mm.OPERATOR, given | {"a": a, "bs": bs}, weights=["bs"])


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), ns = hints(given["a"].shape), hints([b.shape[1] for b in given["bs"]])
    return {"m": m, "ns": ns, "k": k, "dtype": given["a"].dtype, "fast_accum": given["fast_accum"]}


LOWERING = Lowering(merged_mm.OPERATOR, _lower, _problem)
