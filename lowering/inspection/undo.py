"""Lets a function run, then puts back what it changed in its model and its arguments."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cutlass_ops.lowering.inspection.snapshots import Snapshot, has_memory, storage_of, view_of
from cutlass_ops.lowering.inspection.stock import RunsAnywhere
from cutlass_ops.lowering.nodes import name_arguments

# Batch norm writes these, though its schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")


@contextmanager
def changes_undone(fn: Callable[..., Any], *others: object) -> Iterator[None]:
    """Undoes what the block does to tensors, to the random generators, and to the objects that the roots reach."""
    snapshot = Snapshot()
    snapshot.add(fn, *others)
    journal = _WriteJournal(snapshot)
    with ExitStack() as stack:
        stack.callback(snapshot.restore)
        stack.callback(journal.roll_back)
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        with journal:
            yield


class _WriteJournal(RunsAnywhere):
    """Saves a tensor that existed before the run to host memory, just before it is first written."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self._new_storages: set[int] = set()
        self._saved: dict[object, tuple[Tensor, Tensor]] = {}

    def run(self, op: torch._ops.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        given = name_arguments(op, args, kwargs)
        # These may be out of the roots' reach.
        self._snapshot.add(*self._earlier(given), given.get("generator"))
        for argument in op._schema.arguments:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED_WRITES:
                for tensor in self._earlier(given[argument.name]):
                    if (view := view_of(tensor)) not in self._saved:
                        self._saved[view] = (tensor.detach(), tensor.detach().to("cpu", copy=True))
        result = super().run(op, args, kwargs)
        self._new_storages |= set(map(storage_of, _with_memory(result))) - set(map(storage_of, _with_memory(given)))
        return result

    def roll_back(self) -> None:
        with torch.inference_mode():  # The only mode that may write every kind of tensor.
            for tensor, contents in reversed(self._saved.values()):
                tensor.copy_(contents)

    def _earlier(self, tree: object) -> list[Tensor]:
        return [tensor for tensor in _with_memory(tree) if storage_of(tensor) not in self._new_storages]


def _with_memory(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and has_memory(x)]
