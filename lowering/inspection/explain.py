"""`explain`: compiles each graph as far as its wrapper's source, and runs none of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo import eval_frame
from torch._dynamo import pgo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor.graph import GraphLowering

from cutlass_ops.kernels.runtime.target import Target, named_target
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.backend import backend
from cutlass_ops.lowering.inspection import recording
from cutlass_ops.lowering.inspection.absent_gpu import can_move_to_gpu, moved_to_gpu
from cutlass_ops.lowering.inspection.undo import changes_undone
from cutlass_ops.report import Report

_NO_LIMIT = 1 << 20


def explain(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> Report:
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}; it must be a function or a module")
    inspector = _Inspector(None if target is None else named_target(target))
    if isinstance(fn, torch._dynamo.OptimizedModule):
        fn = fn._orig_mod
    with recording.record() as report, _dynamo_undisturbed(inspector.traced), changes_undone(fn, args, kwargs):
        # As a stance, the backend also replaces that of any `torch.compile` inside `fn`.
        with torch.compiler.set_stance(force_backend=inspector):
            torch.compile(fn, backend=inspector)(*args, **kwargs)
    return report


class _Inspector:
    """A dynamo backend. It hands back the graph uncompiled, so that the code after a graph break sees real values."""

    __name__ = "cutlass_ops.explain"

    def __init__(self, target: Target | None) -> None:
        self.target = target
        self.traced: dict[CodeType, bool] = {}  # whether the code had been compiled before

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code = InstructionTranslator.current_tx().f_code
        self.traced.setdefault(code, bool(eval_frame._debug_get_cache_entry_list(code)))
        copy = fx.GraphModule(module, _copy_of(module.graph))
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", _stop_at_source))
            stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
            if self.target is not None:
                stack.enter_context(routing.assume_target(self.target))
                if can_move_to_gpu(copy, inputs):
                    inputs = stack.enter_context(moved_to_gpu(copy, inputs, self.target))
            backend(copy, inputs)
        return module.forward


def _copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _stop_at_source(lowering: GraphLowering) -> Any:
    wrapper, _ = lowering.codegen_with_cpp_wrapper() if lowering.cpp_wrapper else lowering.codegen()
    recording.note_code(wrapper.value)
    lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "", "", []
    return SimpleNamespace(call=lambda inputs: None)


@contextmanager
def _dynamo_undisturbed(traced: dict[CodeType, bool]) -> Iterator[None]:
    """Keeps these shapes from making a later compile dynamic, and these graphs from counting as recompiles."""
    try:
        with (
            mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
            torch._dynamo.config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT),
        ):
            yield
    finally:
        for code, was_compiled in traced.items():
            if not was_compiled:
                eval_frame.reset_code(code)
