"""`explain`: compiles each graph as far as its wrapper's source, and runs none of it."""

import weakref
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
    with (
        recording.record() as report,
        _dynamo_undisturbed(inspector.traced),
        changes_undone(fn, args, kwargs),
        torch.compiler.set_stance(force_backend=inspector),  # Also for any `torch.compile` inside `fn`.
    ):
        torch.compile(fn, backend=inspector)(*args, **kwargs)
    return report


class _Inspector:
    """A dynamo backend. It hands back the graph uncompiled, so that the code after a graph break sees real values."""

    __name__ = "cutlass_ops.explain"

    def __init__(self, target: Target | None) -> None:
        self.target = target
        self.traced: dict[CodeType, list[CodeType]] = {}  # each with what it had been compiled to before

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code = InstructionTranslator.current_tx().f_code
        self.traced.setdefault(code, [entry.code for entry in eval_frame._debug_get_cache_entry_list(code)])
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
    runner = SimpleNamespace(call=lambda inputs: None, partitions=[], recursively_apply_fns=lambda wrappers: None)
    return SimpleNamespace(call=runner.call, runner=runner)


@contextmanager
def _dynamo_undisturbed(traced: dict[CodeType, list[CodeType]]) -> Iterator[None]:
    """Keeps these shapes from making a later compile dynamic, and these graphs from counting as recompiles."""
    try:
        with (
            mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
            torch._dynamo.config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT),
        ):
            yield
    finally:
        for code, earlier in traced.items():
            _forget(code, earlier)


def _forget(code: CodeType, earlier: list[CodeType]) -> None:
    if not earlier:
        eval_frame.reset_code(code)
    # One entry cannot be removed alone. But dynamo counts only those that were compiled for the same objects.
    for entry in eval_frame._debug_get_cache_entry_list(code):
        if not any(entry.code is kept for kept in earlier):
            entry.guard_manager.id_matched_objs = {"<explain>": weakref.ref(explain)}
