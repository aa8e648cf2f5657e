"""`mixed_mm` in Inductor's IR."""

from typing import Any

from torch._inductor.virtualized import V

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, with_innermost
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import mixed_mm


def _lower(given: dict[str, Any]) -> Any:
    # The kernel reads these by rows. One scale a column is read in the epilogue, with any stride.
    names = ["a", "data", *["zeros"] * (given["zeros"] is not None)]
    if not V.graph.sizevars.statically_known_equals(given["scales"].get_size()[0], 1):
        names.append("scales")
    operands = {name: with_innermost(given[name], len(given[name].get_size()) - 1) for name in names}
    return call_kernel(mixed_mm.OPERATOR, given | operands)


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), (_, n) = hints(given["a"].shape), hints(given["scales"].shape)
    return {"m": m, "n": n, "k": k, "bits": given["bits"]}


LOWERING = Lowering(mixed_mm.OPERATOR, _lower, _problem)
