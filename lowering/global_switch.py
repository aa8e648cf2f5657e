"""`enable()` and `disable()`: our pass in every Inductor compile.

Inductor's config is no place for it: other threads may not see it, and a user's `options` would replace it.
"""

from typing import Any

from torch import fx
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass

from cutlass_ops.lowering import patches
from cutlass_ops.lowering.cache_key import cache_key
from cutlass_ops.lowering.graph_pass import route_graph
from cutlass_ops.utils import notice

_DEVICES = ("cuda", "cpu")


class _Pass(CustomGraphModulePass):
    def __init__(self, theirs: CustomGraphModulePass | None) -> None:
        self.theirs = theirs

    def __call__(self, gm: fx.GraphModule) -> None:
        notice.settle()
        if self.theirs:
            self.theirs(gm)
        route_graph(gm.graph)

    def uuid(self) -> Any:
        notice.settle()  # For a graph that comes from a cache, this is all that is asked of us.
        return cache_key(self.theirs)


def enable() -> None:
    init_backend_registration()  # Left for later, it would overwrite the table.
    if not _is_enabled():
        patches.apply("unwrapping")
    for device in _DEVICES:
        installed = custom_backend_passes.get(device)
        if not isinstance(installed, _Pass):
            custom_backend_passes[device] = _Pass(installed)


def disable() -> None:
    if _is_enabled():
        patches.revert("unwrapping")
    for device in _DEVICES:
        installed = custom_backend_passes.get(device)
        if isinstance(installed, _Pass):
            custom_backend_passes[device] = installed.theirs


def _is_enabled() -> bool:
    return isinstance(custom_backend_passes.get("cuda"), _Pass)
