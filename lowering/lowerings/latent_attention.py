"""`latent_attention` in Inductor's IR."""

from typing import Any

from torch._inductor.virtualized import V

from cutlass_ops.lowering.lowerings.attention import lower_attention
from cutlass_ops.lowering.lowerings.decode_attention import patch_decode_step
from cutlass_ops.lowering.lowerings.extern import Lowering, with_innermost
from cutlass_ops.lowering.nodes import REPLACES, hint
from cutlass_ops.ops import latent_attention


def _lower(given: dict[str, Any]) -> Any:
    if REPLACES in V.graph.current_node.meta or given["seqlens"] is not None:
        patch_decode_step(given["q"].get_device())
    if given["weight"] is not None:
        given = given | {"weight": with_innermost(given["weight"], 1)}
    return lower_attention(latent_attention.OPERATOR, given, ("q", "q_rope", "k", "k_rope"))


def _problem(given: dict[str, Any]) -> dict[str, object]:
    return {"rows": hint(given["q"].shape[1]) * hint(given["q"].shape[2])}


LOWERING = Lowering(latent_attention.OPERATOR, _lower, _problem)
