"""Traces a function of tensors once, with named symbolic sizes, and compiles it for use in CUDA graphs.

The function's Python runs once, on fake tensors, and nothing checks it again: the caller answers for all else that it
reads. In return a call costs only its launches, and no size compiles again, not even a size of 1.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.backend import backend
from cutlass_ops.lowering.inspection.origins import with_origins
from cutlass_ops.lowering.tail import cut_tail
from cutlass_ops.utils.errors import first_line

Sizes = Mapping[str, int]
Function = Callable[..., Sequence[Tensor]]


class NotCapturableError(Exception):
    """The message is the reason that the user sees."""


class Spec(NamedTuple):
    """The layout of a tensor. A size is a number or the name of a symbol, and no stride means contiguous."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] | None = None

    def sized(self, sizes: Mapping[str, Any]) -> list[Any]:
        return [sizes[size] if isinstance(size, str) else size for size in self.shape]


class Trace:
    """The graph of `function(*tensors)`. Making or compiling one may raise `NotCapturableError`.

    `hints` are typical sizes, by which kernels are chosen. A hint of 1 makes that size a constant.
    With `leaves_tail`, the graph may end early, and its `tail` then finishes the work.
    """

    def __init__(self, function: Function, specs: Sequence[Spec], hints: Sizes, leaves_tail: bool = False) -> None:
        names = sorted({size for spec in specs for size in spec.shape if isinstance(size, str)})
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        # A library's own kernel must raise, not be launched on a fake tensor's null address.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._mode = FakeTensorMode(shape_env=self._env)
        self._symbols = {name: _symbol(self._env, name, hints[name]) for name in names if hints[name] != 1}
        self._ones = [name for name in names if hints[name] == 1]
        count, sizes = len(self._symbols), dict.fromkeys(self._ones, 1) | self._symbols
        with _compiling("it cannot be traced"), self._mode, _as_if_under_dynamo():
            tensors = [_empty(spec, sizes) for spec in specs]
            # Inductor's disk cache keeps guards only for the symbols that are inputs.
            traced = make_fx(lambda *inputs: list(with_origins(function, inputs[count:])), tracing_mode="symbolic")
            root = traced(*self._symbols.values(), *tensors)

        graph = root.graph
        _drop_dead_code(graph)
        self.tail = cut_tail(graph) if leaves_tail else None
        placeholders = graph.find_nodes(op="placeholder")[count:]
        self.used = [place for place, node in enumerate(placeholders) if node.users]
        for node in placeholders:
            if not node.users:
                graph.erase_node(node)
        graph.set_codegen(fx.graph.CodeGen())
        self.module = fx.GraphModule(root, graph)  # `root` holds the ShapeEnv, which no cache key can.
        _check(graph, specs[0].device)
        self.outputs = [self._spec(node.meta["val"]) for node in tree_leaves(graph.output_node().args)]
        self._examples = [*self._symbols.values(), *(tensors[place] for place in self.used)]
        self._run: Callable[..., Any] = self.module
        self._guards: Any = None

    def finish(self, compiles: bool) -> None:
        """Compiles the graph, or else settles for running it op by op."""
        if compiles:
            # To decide on padding a matmul, Inductor compares its sizes, and the code then holds for only some of them.
            unpadded = inductor_config.patch(shape_padding=False)
            with _compiling("it does not compile"), tracing(TracingContext(self._mode)), unpadded:
                self._run = backend(self.module, self._examples)
        guards = self._env.produce_guards_expression(list(self._symbols.values()))
        self._guards = compile(guards or "True", "<guards>", "eval")

    def takes(self, sizes: Sizes) -> bool:
        """Whether the finished code is right for these sizes.

        PyTorch takes every symbol for 2 or more, only so as to leave out shortcuts such as broadcasting. Code that
        holds for both 2 and 3 tests nothing about the size, so it serves 1 as well.
        """
        return all(sizes[name] == 1 for name in self._ones) and all(
            self._env.evaluate_guards_expression(
                self._guards, [sizes[name] if sizes[name] > 1 else least for name in self._symbols]
            )
            for least in (2, 3)
        )

    def __call__(self, sizes: Sizes, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._run(*[sizes[name] for name in self._symbols], *[tensors[place] for place in self.used])

    def _spec(self, tensor: Tensor) -> Spec:
        names = {symbol.node.expr: name for name, symbol in self._symbols.items()}
        shape = [names.get(size.node.expr) if isinstance(size, torch.SymInt) else size for size in tensor.shape]
        if None in shape:
            raise NotCapturableError(f"it passes on a tensor of sizes {list(tensor.shape)}")
        return Spec(tuple(shape), tensor.dtype, tensor.device)  # type: ignore[arg-type]


def _symbol(env: ShapeEnv, name: str, hint: int) -> Any:
    source = LocalSource(name)
    return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source)


def _empty(spec: Spec, sizes: Mapping[str, Any]) -> Tensor:
    if spec.stride is None:
        return torch.empty(spec.sized(sizes), dtype=spec.dtype, device=spec.device)
    return torch.empty_strided(spec.sized(sizes), spec.stride, dtype=spec.dtype, device=spec.device)


@contextmanager
def _compiling(failure: str) -> Iterator[None]:
    with compile_lock, torch.inference_mode(False), torch.no_grad():
        try:
            yield
        except (NotCapturableError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise NotCapturableError(f"{failure} ({first_line(error)})") from error


@contextmanager
def _as_if_under_dynamo() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling()` for their traceable path. `torch.export` sets the same flag."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def _drop_dead_code(graph: fx.Graph) -> None:
    """Unlike FX's own, this also drops an in-place op on a temporary that nothing reads."""

    def storages(nodes: Sequence[fx.Node]) -> set[int]:
        values = tree_leaves([node.meta.get("val") for node in nodes])
        return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}

    needed = storages(graph.find_nodes(op="placeholder"))
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            is_in_place = getattr(node.target, "namespace", "") == "aten" and node.target._schema.is_mutable  # type: ignore[union-attr]
            if (storages([node]) and needed.isdisjoint(storages([node]))) if is_in_place else not node.is_impure():
                graph.erase_node(node)
                continue
        needed |= storages(node.all_input_nodes)


def _check(graph: fx.Graph, device: torch.device) -> None:
    for node in graph.nodes:
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, Tensor) and value.device != device and value.ndim and node.users:
                raise NotCapturableError("it uses more than one device")
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and "attention" not in str(node.target):  # SDPA has the tag even without dropout.
            raise NotCapturableError("it draws random numbers, as dropout does outside model.eval()")
        if node.target is torch.ops.higher_order.cond:
            raise NotCapturableError("it branches on a tensor's value")
