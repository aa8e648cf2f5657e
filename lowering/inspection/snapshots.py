"""Remembers the state of the Python objects that a function can reach, and puts it back."""

import functools
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from random import Random, SystemRandom
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

_MAX_ARRAY_BYTES = 64 << 20  # A larger NumPy array is likely a data set, and its copy might not fit.
_ABSENT = object()
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class Snapshot:
    """It holds no tensor's contents: those are saved when they are written."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._restorers: list[Callable[[], object]] = []

    def add(self, *roots: object) -> None:
        """Remembers all that the roots reach, apart from what is remembered already."""
        pending = list(roots)
        while pending:
            item = pending.pop()
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                pending += self._remember(item)

    def restore(self) -> None:
        for restore in reversed(self._restorers):  # A gradient first: it must fit the tensor that it is given to.
            restore()

    def _later(self, restore: Callable[..., object], *args: Any) -> None:
        self._restorers.append(functools.partial(restore, *args))

    def _remember(self, item: Any) -> Iterator[object]:
        """Notes how to restore the item itself, and yields the objects that it leads to."""
        if isinstance(item, Tensor):
            self._restorers.append(_TensorState(item).restore)
            yield from (vars(item), *([item.grad] if item.is_leaf else _leaves_under(item)))
        elif isinstance(item, dict):
            self._later(_restore_dict, item, _stored(item))
            yield from item.values()
        elif isinstance(item, (list, set, deque)):
            self._later(_restore_collection, item, list(item))
            yield from item
        elif isinstance(item, (tuple, frozenset)):
            yield from item
        elif isinstance(item, torch.Generator):
            self._later(item.set_state, item.get_state())
        elif isinstance(item, Random) and not isinstance(item, SystemRandom):
            self._later(item.setstate, item.getstate())
        elif isinstance(item, numpy.random.Generator):
            self._later(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif isinstance(item, numpy.ndarray):
            if item.flags.writeable and item.nbytes <= _MAX_ARRAY_BYTES:
                self._later(_restore_array, item, item.copy())
        elif isinstance(item, CellType):
            with suppress(ValueError):  # An empty cell.
                self._later(setattr, item, "cell_contents", item.cell_contents)
                yield item.cell_contents
        elif isinstance(item, (MethodType, staticmethod, classmethod)):
            yield from (getattr(item, "__self__", None), item.__func__)
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, FunctionType):
            yield from self._remember_function(item)
        elif isinstance(item, type):
            if _is_users_own(item.__module__):
                self._later(_restore_class, item, dict(vars(item)))
                yield from (*item.__bases__, *(x for name, x in vars(item).items() if _is_followed(name, x)))
        elif isinstance(item, (*_STATEFUL, SimpleNamespace)) or not _is_infrastructure(type(item).__module__):
            yield from self._remember_object(item)

    def _remember_function(self, function: FunctionType) -> Iterator[object]:
        yield getattr(function, "__wrapped__", None)
        if _is_infrastructure(function.__globals__.get("__name__")):
            return
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        names = _names(function.__code__)
        named = (function.__globals__.get(name) for name in names)
        modules = [vars(x) for x in named if isinstance(x, ModuleType) and _is_users_own(x.__name__)]
        for namespace in (function.__globals__, *modules):
            values = {name: namespace.get(name, _ABSENT) for name in names}
            self._later(_restore_names, namespace, values)
            yield from values.values()

    def _remember_object(self, item: object) -> Iterator[object]:
        if isinstance(item, ModuleType):
            return
        yield from (type(item), getattr(item, "__dict__", None))
        for owner in type(item).__mro__:
            slots = vars(owner).values() if "__slots__" in vars(owner) else ()
            for slot in (x for x in slots if isinstance(x, MemberDescriptorType)):
                with suppress(AttributeError):  # An empty slot.
                    self._later(slot.__set__, item, slot.__get__(item))
                    yield slot.__get__(item)


class _TensorState:
    """What can change in a tensor with no write to its memory, as by `weight.data = ...` or `model.half()`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data, self._view = tensor, tensor.detach(), view_of(tensor)
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._hooks = dict(tensor._backward_hooks or {})
        self._version = None if tensor.is_inference() else tensor._version

    def restore(self) -> None:
        tensor = self._tensor
        if self._is_leaf and not tensor.is_leaf and not tensor._is_view():
            tensor.detach_()
        if view_of(tensor) != self._view:
            tensor.data = self._data
        if self._is_leaf and tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._grad:
                tensor.grad = self._grad
        if tensor._backward_hooks:
            _restore_dict(tensor._backward_hooks, self._hooks)
        if self._version is not None and tensor._version != self._version:
            # Otherwise a backward pass that saved the tensor earlier would refuse it.
            torch._C._autograd._unsafe_set_version_counter((tensor,), (self._version,))


def has_memory(tensor: Tensor) -> bool:
    return not tensor.is_meta and not tensor.is_nested and torch._C._has_storage(tensor)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def view_of(tensor: Tensor) -> tuple[object, ...]:
    """Returns what tells which memory the tensor shows, and how."""
    place = (storage_of(tensor), tensor.storage_offset(), tensor.stride()) if has_memory(tensor) else ()
    return tensor.dtype, tensor.device, None if tensor.is_nested else tensor.shape, *place


def _leaves_under(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensors whose `grad` a backward pass from this one adds to."""
    seen: set[Any] = {None}
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (source for source, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_followed(name: str, attribute: object) -> bool:
    return not name.startswith("__") or isinstance(attribute, FunctionType)


def _is_infrastructure(module: str | None) -> bool:
    """Loggers, locks and the compiler's own tables are no state of a model, and must keep their changes."""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "cutlass_ops")


def _is_users_own(module: str) -> bool:
    """An installed library's classes and modules hold registries, which an import inside the call may add to."""
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    return not _is_infrastructure(module) and {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _changed(now: Any, then: dict[str, Any], names: Iterable[str]) -> list[str]:
    return [name for name in names if now.get(name, _ABSENT) is not then.get(name, _ABSENT)]


def _restore_names(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name in _changed(namespace, values, values):
        if values[name] is not _ABSENT:
            namespace[name] = values[name]
        elif not isinstance(namespace[name], ModuleType):  # Python would not bind an imported submodule again.
            del namespace[name]


def _restore_class(target: type, attributes: dict[str, Any]) -> None:
    for name in _changed(vars(target), attributes, {*vars(target), *attributes}):
        if name in attributes:
            setattr(target, name, attributes[name])
        else:
            delattr(target, name)


def _restore_array(target: Any, contents: Any) -> None:
    if target.tobytes() != contents.tobytes():
        target[...] = contents


def _stored(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Returns what it holds. A subclass may answer a lookup with something else, as transformers' `ACT2FN` does."""
    return dict((OrderedDict if isinstance(mapping, OrderedDict) else dict).items(mapping))  # type: ignore[arg-type]


def _restore_dict(target: dict[Any, Any], contents: dict[Any, Any]) -> None:
    now = _stored(target)
    if len(now) != len(contents) or any(key not in now or now[key] is not x for key, x in contents.items()):
        target.clear()
        for key, item in contents.items():
            target[key] = item


def _restore_collection(target: Any, contents: list[Any]) -> None:
    if len(target) != len(contents) or any(now is not then for now, then in zip(target, contents, strict=True)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(contents)
