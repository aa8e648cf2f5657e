"""`grouped_mixed_mm` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel
from cutlass_ops.lowering.lowerings.mixed_mm import WEIGHTS, by_rows
from cutlass_ops.lowering.nodes import hint, hints
from cutlass_ops.ops import grouped_mixed_mm


def _lower(given: dict[str, Any]) -> Any:
    return call_kernel(grouped_mixed_mm.OPERATOR, by_rows(given), weights=WEIGHTS)


def problem(given: dict[str, Any]) -> dict[str, object]:
    a, gather, (groups, _, n) = given["a"], given.get("gather"), hints(given["scales"].shape)
    sizes = {"m": hint((a if gather is None else gather).shape[0]), "n": n, "k": hint(a.shape[1]), "groups": groups}
    fused = {"sides": 1 + given.get("gated", False), "gathers": gather is not None}
    return {**sizes, **fused, "bits": given["bits"], "encoding": given["encoding"]}


LOWERING = Lowering(grouped_mixed_mm.OPERATOR, _lower, problem)
