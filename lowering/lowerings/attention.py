"""`attention` in Inductor's IR."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._inductor.lowering import empty_strided

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, result_layouts, with_innermost
from cutlass_ops.lowering.nodes import hint
from cutlass_ops.ops import attention
from cutlass_ops.ops.operator import Operator


def lower_attention(operator: Operator, given: dict[str, Any], by_row: Sequence[str] = "qkv") -> Any:
    """Lowers any of the attention ops. `by_row` names the arguments whose rows must be contiguous."""
    arguments = given | {name: with_innermost(given[name], 3) for name in by_row}
    if given["return_lse"]:
        return call_kernel(operator, arguments)
    out, _ = result_layouts()
    return call_kernel(operator, arguments, [out]), empty_strided([0], [1], dtype=torch.float32, device=out.device)


def _problem(given: dict[str, Any]) -> dict[str, object]:
    head_size, value_size = (hint(given[name].shape[3]) for name in "qv")
    bias = None if given["bias"] is None else given["bias"].dtype
    return {"head_size": head_size, "bias": bias, "narrow_values": value_size if value_size < head_size else None}


LOWERING = Lowering(attention.OPERATOR, partial(lower_attention, attention.OPERATOR), _problem)
