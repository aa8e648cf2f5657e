"""One rewrite a file. `is_candidate` picks the calls that it answers for, and `rewrite` reads as its conditions."""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.discovery import modules_with
from cutlass_ops.lowering.outcome import Rewrite, Skip

_REWRITES = modules_with("is_candidate", __name__)


def rewrite_for(node: Node) -> Callable[[Node], Rewrite | Skip] | None:
    return next((module.rewrite for module in _REWRITES if module.is_candidate(node)), None)
