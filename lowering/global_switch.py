"""`enable()` and `disable()`: our pass in every Inductor compile.

Inductor's config is no place for it: other threads may not see it, and a user's `options` would replace it.
"""

from typing import Any

from torch import fx
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass

from cutlass_ops.lowering import unwrapping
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
    unwrapping.switch(True)
    for device in _DEVICES:
        installed = custom_backend_passes.get(device)
        if not isinstance(installed, _Pass):
            custom_backend_passes[device] = _Pass(installed)


def disable() -> None:
    unwrapping.switch(False)
    for device in _DEVICES:
        installed = custom_backend_passes.get(device)
        if isinstance(installed, _Pass):
            custom_backend_passes[device] = installed.theirs
