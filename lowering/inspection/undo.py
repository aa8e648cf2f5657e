"""Lets a function run, then puts back what it changed in its model and its arguments."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.inspection.stock import RunsAnywhere
from cutlass_ops.lowering.nodes import name_arguments

# Batch norm writes these, though its schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")


@contextmanager
def changes_undone(fn: Callable[..., Any], *others: object) -> Iterator[None]:
    """Covers the contents of every tensor, the random generators, and the objects that these roots reach."""
    restorers = list(_snapshots(fn, others))
    journal = _WriteJournal()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus), journal:
            yield
    finally:
        journal.roll_back()
        for restore in restorers:
            restore()


class _WriteJournal(RunsAnywhere):
    """Saves a tensor that existed before the run to host memory, just before it is first written."""

    def __init__(self) -> None:
        super().__init__()
        self._new_storages: set[int] = set()
        self._saved: dict[object, tuple[Tensor, Tensor]] = {}

    def run(self, op: torch._ops.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        given = name_arguments(op, args, kwargs)
        for argument in op._schema.arguments:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED_WRITES:
                for tensor in _with_memory(given[argument.name]):
                    self._save(tensor)
        result = super().run(op, args, kwargs)
        self._new_storages |= set(map(_storage, _with_memory(result))) - set(map(_storage, _with_memory(given)))
        return result

    def _save(self, tensor: Tensor) -> None:
        view = (_storage(tensor), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        if _storage(tensor) not in self._new_storages and view not in self._saved:
            self._saved[view] = (tensor.detach(), tensor.detach().to("cpu", copy=True))

    def roll_back(self) -> None:
        with torch.inference_mode():  # The only mode that may write every kind of tensor.
            for tensor, contents in reversed(self._saved.values()):
                tensor.copy_(contents)


def _with_memory(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and not x.is_meta and torch._C._has_storage(x)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _snapshots(fn: Callable[..., Any], others: tuple[object, ...]) -> Iterator[Callable[[], None]]:
    """For each container that the roots reach, a function that puts back its present contents."""
    pending: list[Any] = [fn, *others]
    seen: dict[int, object] = {}
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, (type, ModuleType)):
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            if item.is_leaf and item.requires_grad:
                yield functools.partial(setattr, item, "grad", item.grad)
        elif isinstance(item, dict):
            yield functools.partial(_restore_dict, item, dict(item))
            pending += item.values()
        elif isinstance(item, (list, set, deque)):
            yield functools.partial(_restore_collection, item, list(item))
            pending += item
        elif isinstance(item, (tuple, frozenset)):
            pending += item
        elif isinstance(item, CellType):
            with suppress(ValueError):  # An empty cell.
                yield functools.partial(setattr, item, "cell_contents", item.cell_contents)
                pending.append(item.cell_contents)
        elif isinstance(item, MethodType):
            pending += (item.__self__, item.__func__)
        elif isinstance(item, functools.partial):
            pending += (item.func, item.args, item.keywords)
        elif isinstance(item, FunctionType):
            if not _is_infrastructure(item.__globals__.get("__name__")):
                named = {name: item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__}
                yield functools.partial(item.__globals__.update, named)
                pending += (*named.values(), item.__closure__, item.__defaults__, item.__kwdefaults__)
            pending.append(getattr(item, "__wrapped__", None))
        elif isinstance(item, (torch.nn.Module, torch.optim.Optimizer, SimpleNamespace)) or not _is_infrastructure(
            type(item).__module__
        ):
            pending.append(getattr(item, "__dict__", None))


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if hasattr(inner, "co_names")))


def _is_infrastructure(module: str | None) -> bool:
    """Loggers, locks and the compiler's own tables are no state of a model, and must keep their changes."""
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "cutlass_ops")


def _restore_dict(target: dict[Any, Any], contents: dict[Any, Any]) -> None:
    if len(target) != len(contents) or any(key not in target or target[key] is not x for key, x in contents.items()):
        target.clear()
        for key, item in contents.items():
            target[key] = item


def _restore_collection(target: Any, contents: list[Any]) -> None:
    if len(target) != len(contents) or any(now is not then for now, then in zip(target, contents, strict=True)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(contents)
