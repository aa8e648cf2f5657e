"""`explain` compiles each graph as far as its wrapper's source, and runs none of it. `check` runs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx

from cutlass_ops.kernels.runtime.target import Target, named_target
from cutlass_ops.lowering import routing
from cutlass_ops.lowering.backend import backend
from cutlass_ops.lowering.inspection import recording
from cutlass_ops.lowering.inspection.fake_gpu import can_move_to_gpu, has_fake_gpu, moved_to_gpu, tracing_on_gpu
from cutlass_ops.lowering.inspection.stock import RunsAnywhere
from cutlass_ops.lowering.inspection.undo import changes_undone
from cutlass_ops.lowering.patches.inspection.dynamo_cache import TemporaryCompiles
from cutlass_ops.lowering.patches.inspection.meta_constants import meta_constants_traced
from cutlass_ops.lowering.patches.inspection.source_only import stopping_at_source
from cutlass_ops.report import Report


def explain(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> Report:
    fn = _uncompiled(fn)
    inspector = _Inspector(None if target is None else named_target(target))
    with recording.record() as report, _compiled_by(inspector), changes_undone(fn, args, kwargs):
        torch.compile(fn, backend=inspector)(*args, **kwargs)
    return report


def check(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    fn, compiler = _uncompiled(fn), _PassingBackend()
    with recording.record(check=True) as report, _compiled_by(compiler):
        torch.compile(fn, backend=compiler)(*args, **kwargs)
    return report


@contextmanager
def explaining(target: str) -> Iterator[Report]:
    """Judges each `torch.compile` in the block for the target, and then runs it uncompiled."""
    with recording.record() as report, _compiled_by(_Inspector(named_target(target))), RunsAnywhere():
        yield report


@contextmanager
def compiling_for(target: Target) -> Iterator[torch.device]:
    """Gives a device to trace on. What the block compiles is judged for the target, and cannot be run."""
    tracing = tracing_on_gpu(target) if has_fake_gpu() else nullcontext(torch.device("cpu"))
    with stopping_at_source(recording.note_code), routing.assume_target(target), tracing as device:
        yield device


def _uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}; it must be a function or a module")
    return fn._orig_mod if isinstance(fn, torch._dynamo.OptimizedModule) else fn


class _PassingBackend:
    """Ours under another identity, so that dynamo reuses no earlier code for it, and none of its code later."""

    __name__ = "cutlass_ops.check"

    def __init__(self) -> None:
        self.compiles = TemporaryCompiles()

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.compiles.note_frame()
        return self.compile(module, inputs)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return backend(module, inputs)


class _Inspector(_PassingBackend):
    """It hands back the graph uncompiled, so that the code after a graph break sees real values."""

    __name__ = "cutlass_ops.explain"

    def __init__(self, target: Target | None) -> None:
        super().__init__()
        self.target = target

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        copy = fx.GraphModule(module, _copy_of(module.graph))
        with ExitStack() as stack:
            stack.enter_context(stopping_at_source(recording.note_code))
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


@contextmanager
def _compiled_by(compiler: _PassingBackend) -> Iterator[None]:
    """Uses the compiler for every `torch.compile` in the block, and leaves nothing of it in dynamo's caches."""
    with compiler.compiles.forgotten(), torch.compiler.set_stance(force_backend=compiler), meta_constants_traced():
        yield
