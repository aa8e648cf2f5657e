"""`fused_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, in_fast_layout, with_innermost
from cutlass_ops.lowering.lowerings.mixed_mm import by_rows
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import fused_mm


def _lower(given: dict[str, Any]) -> Any:
    rows = {name: with_innermost(given[name], 1) for name in ("x", "skip") if given[name] is not None}
    if given["bits"]:
        weights = "bs", "scales_b", "zeros"
        return call_kernel(fused_mm.OPERATOR, by_rows(given, weights) | rows, weights=weights)
    bs = [in_fast_layout(b, -2) for b in given["bs"]]
    return call_kernel(fused_mm.OPERATOR, given | rows | {"bs": bs}, weights=["bs"])


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), ns = hints(given["x"].shape), hints([b.shape[1] for b in given["scales_b" if given["bits"] else "bs"]])
    op = "dual_mm" if given["gated"] else "merged_mm" if ns[1:] else "mm"
    sizes: dict[str, object] = {"op": op, "ns": ns} if op == "merged_mm" else {"op": op, "n": ns[0]}
    if given["bits"]:
        return sizes | {"m": m, "k": k, "bits": given["bits"], "encoding": given["encoding"]}
    return sizes | {"m": m, "k": k, "dtype": given["bs"][0].dtype, "fast_accum": given["fast_accum"]}


LOWERING = Lowering(fused_mm.OPERATOR, _lower, _problem)
