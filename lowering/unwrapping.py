"""Takes the plain tensors out of tensor subclasses, such as torchao's weights, with less host time than torch 2.11.

That version asks every subclass for its parts, sizes and strides at every call, which takes longer than a decode step's
kernels. Dynamo's guards have already checked all three, so the attributes that were traced can simply be read.
Versions that generate their own code for this are left alone.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch._dynamo  # noqa: F401  The next import is circular without it.
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from cutlass_ops.lowering import routing

IS_NEEDED = importlib.util.find_spec("torch._functorch._aot_autograd.subclass_codegen") is None
_STOCK = AOTDispatchSubclassWrapper.post_compile
_is_switched_on = False


def switch(on: bool) -> None:
    """Holds for the graphs that are compiled or loaded from now on."""
    global _is_switched_on
    _is_switched_on = on
    _install(on)


@contextmanager
def switched_on() -> Iterator[None]:
    was_on = AOTDispatchSubclassWrapper.post_compile is _post_compile
    _install(True)
    try:
        yield
    finally:
        _install(was_on or _is_switched_on)  # CUTLASS_OPS=1 switches it on from inside the first compile.


def _install(on: bool) -> None:
    if IS_NEEDED:
        AOTDispatchSubclassWrapper.post_compile = _post_compile if on else _STOCK  # type: ignore[method-assign, assignment]


def _post_compile(wrapper: Any, compiled: Callable[..., Any], aot_config: Any, *, runtime_metadata: Any) -> Any:
    inputs, outputs = runtime_metadata.subclass_inp_meta, runtime_metadata.subclass_fw_graph_out_meta
    is_simple = (
        wrapper.maybe_subclass_meta is not None
        and wrapper.num_fw_outs_saved_for_bw is None  # There is no backward.
        and not runtime_metadata.tokens
        and all(map(_is_static, inputs))
        and not any(isinstance(each, SubclassCreationMeta) for each in outputs)
    )
    if not is_simple or routing.why_stand_aside() or routing.why_disabled("unwrapping"):
        return _STOCK(wrapper, compiled, aot_config, runtime_metadata=runtime_metadata)  # type: ignore[call-arg]

    # From the last, so that the places of those before it stay as they are.
    subclasses = [(place, each) for place, each in enumerate(inputs) if isinstance(each, SubclassCreationMeta)]
    readers = [(place, _reader(list(_paths(each)))) for place, each in reversed(subclasses)]

    def run(arguments: list[Any]) -> tuple[Any, ...]:
        for place, read in readers:
            arguments[place : place + 1] = read(arguments[place])
        return tuple(compiled(arguments))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_static(meta: Any) -> bool:
    """A dynamic size or stride is passed to the graph too, and has to be asked for."""
    if not isinstance(meta, SubclassCreationMeta):
        return True
    has_fixed_shape = all(type(size) is int and size >= 0 for size in (*meta.outer_size, *meta.outer_stride))
    return has_fixed_shape and bool(meta.attrs) and all(map(_is_static, meta.attrs.values()))


def _paths(meta: SubclassCreationMeta) -> Iterator[str]:
    for name, inner in meta.attrs.items():
        if isinstance(inner, SubclassCreationMeta):
            yield from (f"{name}.{path}" for path in _paths(inner))
        else:
            yield name


def _reader(paths: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    read = attrgetter(*paths)
    return read if len(paths) > 1 else lambda tensor: (read(tensor),)
