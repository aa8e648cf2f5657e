"""`mixed_mm` in Inductor's IR, and what the other ops on packed weights share with it."""

from typing import Any

from torch._inductor.virtualized import V

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, with_innermost
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops import mixed_mm

WEIGHTS = ("data", "scales", "zeros")


def by_rows(given: dict[str, Any], names: tuple[str, ...] = ("a", *WEIGHTS)) -> dict[str, Any]:
    """Returns the arguments with those that the kernel reads by rows laid out so."""

    def laid_out(name: str, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [laid_out(name, each) for each in x]
        # One scale a column is read in the epilogue, with any stride.
        if x is None or (name.startswith("scale") and V.graph.sizevars.statically_known_equals(x.get_size()[-2], 1)):
            return x
        return with_innermost(x, len(x.get_size()) - 1)

    return given | {name: laid_out(name, given[name]) for name in names}


def _lower(given: dict[str, Any]) -> Any:
    return call_kernel(mixed_mm.OPERATOR, by_rows(given), weights=WEIGHTS)


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), (_, n) = hints(given["a"].shape), hints(given["scales"].shape)
    return {"m": m, "n": n, "k": k, "bits": given["bits"], "encoding": given["encoding"]}


LOWERING = Lowering(mixed_mm.OPERATOR, _lower, _problem)
