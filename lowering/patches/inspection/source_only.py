"""Stops Inductor once it has written a wrapper's source. To load that would compile its kernels, and need a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch._inductor.graph import GraphLowering


def stopping_at_source(take_source: Callable[[str], None]) -> AbstractContextManager[Any]:
    """In the block, a compiled graph does nothing when it is called."""

    def write_only(graph: GraphLowering) -> Any:
        wrapper, _ = graph.codegen_with_cpp_wrapper() if graph.cpp_wrapper else graph.codegen()
        take_source(wrapper.value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
        runner = SimpleNamespace(call=lambda inputs: None, partitions=[], recursively_apply_fns=lambda wrappers: None)
        return SimpleNamespace(call=runner.call, runner=runner)

    return mock.patch.object(GraphLowering, "compile_to_module", write_only)
