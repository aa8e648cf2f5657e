"""`decode_attention` in Inductor's IR."""

from typing import Any

import torch
from torch._inductor.lowering import empty_strided
from torch._inductor.virtualized import V

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, dense_layout, with_innermost
from cutlass_ops.lowering.lowerings.small_kernels import join_small_kernels
from cutlass_ops.lowering.nodes import REPLACES, hints
from cutlass_ops.ops import decode_attention


def _lower(given: dict[str, Any]) -> Any:
    if given["return_lse"]:
        return None  # A planned call has one output.
    if REPLACES in V.graph.current_node.meta:
        join_small_kernels()
    q, k, v = (with_innermost(given[name], 3) for name in "qkv")
    options = {name: x for name, x in given.items() if x is not None and name not in ("q", "k", "v", "return_lse")}
    layout = dense_layout(q.get_device(), q.get_dtype(), q.get_size())
    out = call_kernel("decode_attention", layout, q=q, k=k, v=v, lse=None, **options)
    return out, empty_strided([0], [1], dtype=torch.float32, device=q.get_device())


def _problem(given: dict[str, Any]) -> dict[str, object]:
    _, heads, queries, head_size = hints(given["q"].shape)
    return {"heads": heads, "kv_heads": hints(given["k"].shape)[1], "queries": queries, "head_size": head_size}


LOWERING = Lowering(decode_attention.OP, decode_attention.run_into, _lower, _problem)
