"""`fused_grouped_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings import grouped_mixed_mm, grouped_mm
from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, in_fast_layout, with_innermost
from cutlass_ops.lowering.lowerings.mixed_mm import by_rows
from cutlass_ops.lowering.nodes import hint
from cutlass_ops.ops import fused_grouped_mm


def _lower(given: dict[str, Any]) -> Any:
    operands = {name: with_innermost(given[name], 1) for name in ("a", "residual") if given[name] is not None}
    weights = ("b", "scale_b", "zeros") if given["bits"] else ("b",)
    given = by_rows(given, weights) if given["bits"] else given | {"b": in_fast_layout(given["b"], -2)}
    return call_kernel(fused_grouped_mm.OPERATOR, given | operands, weights=weights)


def _problem(given: dict[str, Any]) -> dict[str, object]:
    terms = {"terms": hint(given["places"].shape[1])}
    if given["bits"]:
        return grouped_mixed_mm.problem(given | {"scales": given["scale_b"]}) | {"op": "grouped_mixed_mm"} | terms
    return grouped_mm.problem(given) | {"op": "grouped_mm"} | terms


LOWERING = Lowering(fused_grouped_mm.OPERATOR, _lower, _problem)
