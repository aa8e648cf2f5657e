"""`grouped_mm` in Inductor's IR."""

from typing import Any

from torch._inductor.virtualized import V

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, in_fast_layout, result_layouts, with_innermost
from cutlass_ops.lowering.lowerings.grouped_padding import PADS_ROWS, padded_layout
from cutlass_ops.lowering.nodes import hint
from cutlass_ops.ops import grouped_mm


def _lower(given: dict[str, Any]) -> Any:
    a = in_fast_layout(given["a"], -1) if given["gather"] is None else with_innermost(given["a"], 1)
    (layout,) = result_layouts()
    if V.graph.current_node.meta.get(PADS_ROWS):
        layout = padded_layout(layout.device, layout.dtype, layout.size)
    weights = ["b"] if len(given["b"].get_size()) == 3 else []  # With groups of columns, the operands change places.
    return call_kernel(grouped_mm.OPERATOR, given | {"a": a, "b": in_fast_layout(given["b"], -2)}, [layout], weights)


def problem(given: dict[str, Any]) -> dict[str, object]:
    """Returns the sizes of the whole call. As in the kernel, groups of columns are groups of rows of the transpose."""
    a, b, offs, gather = (given.get(name) for name in ("a", "b", "offs", "gather"))
    assert a is not None and b is not None
    groups = hint((a if offs is None else offs).shape[0])
    m, n = hint(a.shape[-2] if gather is None else gather.shape[0]), hint(b.shape[-1])
    if a.ndim > b.ndim:
        m, n = n, m
    elif a.ndim == b.ndim:
        m *= groups
    k = hint(a.shape[-1]) // (max(groups, 1) if a.ndim == b.ndim == 2 else 1)
    fused = {"sides": 2 if given.get("gated") else 1, "gathers": gather is not None}
    return {"m": m, "n": n, "k": k, "groups": groups, "dtype": a.dtype, "fast_accum": given["fast_accum"], **fused}


LOWERING = Lowering(grouped_mm.OPERATOR, _lower, problem)
