"""Takes the plain tensors out of tensor subclasses, such as torchao's weights, with less host time than torch 2.11.

That version asks every subclass for its parts, sizes and strides at every call, which takes longer than a decode step's
kernels. Dynamo's guards have already checked all three, so the attributes that were traced can simply be read.
Versions that generate their own code for this are left alone.
"""

import importlib.util
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch._dynamo  # noqa: F401  The next import is circular without it.
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.patches import warning_if_broken

IS_STOCK_SLOW = importlib.util.find_spec("torch._functorch._aot_autograd.subclass_codegen") is None
_STOCK = AOTDispatchSubclassWrapper.post_compile
_holders = 0  # `enable()`, and each compile by the named backend that is under way


def apply() -> None:
    """Applies to the graphs that are compiled or loaded until the matching `revert`."""
    _hold(1)


def revert() -> None:
    _hold(-1)


def _hold(change: int) -> None:
    global _holders
    _holders += change
    if IS_STOCK_SLOW:
        AOTDispatchSubclassWrapper.post_compile = _post_compile if _holders else _STOCK  # type: ignore[method-assign]


def _post_compile(*args: Any, **kwargs: Any) -> Any:
    run = None
    if not (routing.why_nothing_is_routed() or routing.why_disabled("unwrapping")):
        with warning_if_broken("unwrapping"):
            run = _reading_attributes(*args, **kwargs)
    return run or _STOCK(*args, **kwargs)


def _reading_attributes(wrapper: Any, compiled: Callable[..., Any], aot_config: Any, *, runtime_metadata: Any) -> Any:
    """Returns `compiled` behind the quick unwrapping, or None for a graph that needs the stock one."""
    inputs, outputs = runtime_metadata.subclass_inp_meta, runtime_metadata.subclass_fw_graph_out_meta
    is_simple = (
        wrapper.maybe_subclass_meta is not None
        and wrapper.num_fw_outs_saved_for_bw is None  # There is no backward.
        and not runtime_metadata.tokens
        and all(map(_is_static, inputs))
        and not any(isinstance(each, SubclassCreationMeta) for each in outputs)
    )
    if not is_simple:
        return None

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
    """Returns whether no size or stride is dynamic. One that is goes to the graph too, and must be asked for."""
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
