"""One rewrite a file. `is_candidate` picks the calls that it answers for, and `rewrite` reads as its conditions."""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.rewrites import decode_attention, math_attention, scaled_mm

_REWRITES = (scaled_mm, decode_attention, math_attention)


def rewrite_for(node: Node) -> Callable[[Node], Rewrite | Skip] | None:
    return next((module.rewrite for module in _REWRITES if module.is_candidate(node)), None)
