"""`decode_attention` in Inductor's IR."""

from typing import Any

import torch
from torch._inductor.virtualized import V

from cutlass_ops.lowering import patches, routing
from cutlass_ops.lowering.lowerings.attention import lower_attention
from cutlass_ops.lowering.lowerings.extern import Lowering
from cutlass_ops.lowering.nodes import REPLACES, hints
from cutlass_ops.ops import decode_attention


def _lower(given: dict[str, Any]) -> Any:
    if REPLACES in V.graph.current_node.meta or given["seqlens"] is not None:
        patch_decode_step(given["q"].get_device())
    return lower_attention(decode_attention.OPERATOR, given)


def patch_decode_step(device: torch.device) -> None:
    patches.apply("small_kernels")
    if routing.overlaps("dependent_launch", device):
        patches.apply("dependent_launch")


def problem(given: dict[str, Any]) -> dict[str, object]:
    _, heads, queries, head_size = hints(given["q"].shape)
    return {"heads": heads, "kv_heads": hints(given["k"].shape)[1], "queries": queries, "head_size": head_size}


LOWERING = Lowering(decode_attention.OPERATOR, _lower, problem)
