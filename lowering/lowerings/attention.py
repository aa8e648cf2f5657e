"""`attention` in Inductor's IR."""

from functools import partial
from typing import Any

import torch
from torch._inductor.lowering import empty_strided

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, dense_layout, with_innermost
from cutlass_ops.lowering.nodes import hint
from cutlass_ops.ops import attention


def lower_attention(name: str, given: dict[str, Any]) -> Any:
    """For this op or `decode_attention`."""
    if given["return_lse"]:
        return None  # A planned call has one output.
    q, k, v = (with_innermost(given[key], 3) for key in "qkv")
    options = {key: x for key, x in given.items() if x is not None and key not in ("q", "k", "v", "return_lse")}
    layout = dense_layout(q.get_device(), q.get_dtype(), q.get_size())
    out = call_kernel(name, layout, q=q, k=k, v=v, lse=None, **options)
    return out, empty_strided([0], [1], dtype=torch.float32, device=q.get_device())


def _problem(given: dict[str, Any]) -> dict[str, object]:
    return {"head_size": hint(given["q"].shape[3]), "bias": None if given["bias"] is None else given["bias"].dtype}


LOWERING = Lowering(attention.OP, attention.run_into, partial(lower_attention, "attention"), _problem)
