"""One rewrite a file. `is_candidate` picks the calls that it answers for, and `rewrite` reads as its conditions."""

from collections.abc import Callable

from torch.fx import Node

from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.utils.imports import modules_with

# A module that sets `IS_GENERAL` takes a whole kind of call, so those that know a special case of it are asked first.
_REWRITES = sorted(modules_with("is_candidate", __name__), key=lambda module: hasattr(module, "IS_GENERAL"))


def rewrites_for(node: Node) -> list[Callable[[Node], Rewrite | Skip]]:
    return [module.rewrite for module in _REWRITES if module.is_candidate(node)]
