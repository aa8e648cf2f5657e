"""`fused_mixed_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel
from cutlass_ops.lowering.lowerings.mixed_mm import WEIGHTS, by_rows
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import fused_mixed_mm


def _lower(given: dict[str, Any]) -> Any:
    return call_kernel(fused_mixed_mm.OPERATOR, by_rows(given), weights=WEIGHTS)


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), ns = hints(given["a"].shape), hints([scales.shape[1] for scales in given["scales"]])
    return {"m": m, "ns": ns, "k": k, "sides": 1 + given["gated"], "bits": given["bits"], "encoding": given["encoding"]}


LOWERING = Lowering(fused_mixed_mm.OPERATOR, _lower, _problem)
