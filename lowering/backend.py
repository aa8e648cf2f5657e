"""`torch.compile(backend="cutlass_ops")`: Inductor, with our pass after the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config, custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass

from cutlass_ops.lowering import patches
from cutlass_ops.lowering.cache_key import cache_key
from cutlass_ops.lowering.graph_pass import route_graph
from cutlass_ops.utils import notice

# Next to the hook that `enable()` uses, so that both see a graph after Inductor's own patterns.
_HOOK = "post_grad_custom_post_pass"


class _Pass(CustomGraphPass):
    def __init__(self, theirs: Callable[[fx.Graph], None] | None) -> None:
        self.theirs = theirs

    def __call__(self, graph: fx.Graph) -> None:
        if self.theirs:
            self.theirs(graph)
        route_graph(graph)

    def uuid(self) -> Any:
        return cache_key(self.theirs)


class Backend:
    __name__ = "cutlass_ops"

    def __init__(self) -> None:
        self._used_cuda_graphs: Any = None

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        notice.settle()
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)
        inductor.config[_HOOK] = _with_our_pass(inductor.config.get(_HOOK, getattr(config, _HOOK)))
        if inductor.config.get("triton.cudagraphs", config.triton.cudagraphs):
            self._used_cuda_graphs = inductor
        with patches.applied("unwrapping"):
            return inductor(module, inputs)

    def reset(self) -> None:
        """Frees the CUDA graphs. `torch.compiler.reset()` calls it."""
        if self._used_cuda_graphs is not None:
            self._used_cuda_graphs.reset()
            self._used_cuda_graphs = None


def _with_our_pass(theirs: Any) -> Any:
    """Returns the value of the hook that runs the user's pass or passes, if any, and then ours."""
    if theirs and hasattr(custom_graph_pass, "get_custom_graph_passes"):
        # torch 2.11 takes no list. Later versions do, and know kinds of pass that need more than the graph.
        return [*custom_graph_pass.get_custom_graph_passes(theirs), _Pass(None)]
    return _Pass(theirs)


backend = Backend()
