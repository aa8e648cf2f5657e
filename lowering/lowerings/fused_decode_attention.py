"""`fused_decode_attention` in Inductor's IR."""

from typing import Any

from cutlass_ops.lowering.lowerings.decode_attention import patch_decode_step, problem
from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, with_innermost
from cutlass_ops.ops import fused_decode_attention


def _lower(given: dict[str, Any]) -> Any:
    patch_decode_step(given["q"].get_device())
    return call_kernel(
        fused_decode_attention.OPERATOR, given | {name: with_innermost(given[name], 3) for name in "qkv"}
    )


LOWERING = Lowering(fused_decode_attention.OPERATOR, _lower, problem)
