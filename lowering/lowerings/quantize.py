"""`quantize` in Inductor's IR: a plain call of the op, since a planned call has one output."""

from typing import Any

from torch._inductor.lowering import fallback_handler

from cutlass_ops.lowering.lowerings.extern import Lowering, with_innermost
from cutlass_ops.lowering.nodes import as_matrix
from cutlass_ops.ops import quantize


def _lower(given: dict[str, Any]) -> Any:
    x, *options = given.values()
    return fallback_handler(quantize.OP, add_to_fallback_set=False)(with_innermost(x, len(x.get_size()) - 1), *options)


def _problem(given: dict[str, Any]) -> dict[str, object]:
    m, k = as_matrix(given["x"])
    return {"m": m, "k": k, "granularity": given["granularity"], "norm": given["norm_weight"] is not None}


LOWERING = Lowering(quantize.OP, quantize.run_into, _lower, _problem)
