"""The launch plan: the allocations, copies and launches of one kind of call, worked out once and run many times.

Choosing a config and laying out arguments takes the host several times as long as a launch, and depends only on dtypes,
sizes, strides and alignment. So a launcher is given stand-ins for the call's tensors, which are meta tensors with the
same layout, and adds steps to a plan. It may take any view of them, but must allocate and copy through the plan.
"""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.layout import ALIGNMENT, has_aligned_rows, round_up
from cutlass_ops.kernels.runtime.overlap import Overlap
from cutlass_ops.kernels.runtime.target import Target

Step = Callable[[list[Tensor], list[int]], Any]  # takes the tensors of a run, and their addresses

CACHES: list[dict[Any, Any]] = []  # of plans, one for each op
# While this holds a set, a new plan adds its CuTe kernels to it, neither loads nor launches them, and is not kept.
wanted: ContextVar[set[compiler.KernelSpec] | None] = ContextVar("wanted", default=None)


def forget() -> None:
    """Drops every cached plan. Whoever changes which config a call takes must call this."""
    for cache in CACHES:
        cache.clear()


class Plan:
    """Its tensors are numbered: first the call's own, and then the allocations."""

    def __init__(self, device: torch.device, target: Target) -> None:
        self.device, self.target = device, target
        self.overlap = Overlap.PREFETCH  # the most that its matmuls may
        self._index = device.index
        self._slots: dict[torch.UntypedStorage, tuple[int, Tensor]] = {}
        self._allocations: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._steps: list[Step] = []

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Adds one of the call's tensors. All of them must be added before anything is allocated."""
        shape, strides, offset = tensor.shape, tensor.stride(), tensor.data_ptr() % ALIGNMENT // tensor.itemsize
        length = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return self._add(torch.empty(length, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a contiguous tensor that each run takes from PyTorch's allocator."""
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._allocations.append((tuple(shape), tensor.stride(), dtype))
        return self._add(tensor)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self.empty(shape, dtype)
        self.call(Tensor.zero_, tensor)
        return tensor

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None, pads_rows: bool = False) -> Tensor:
        """Returns a contiguous copy of an input, or one whose rows are padded to start on aligned bytes."""
        dtype = dtype or tensor.dtype
        key = *self._locate(tensor), tensor.shape, tensor.stride(), dtype, pads_rows
        if key not in self._copies:
            if pads_rows:
                *outer, width = tensor.shape
                copy = self.empty((*outer, round_up(max(width, 1), ALIGNMENT // dtype.itemsize)), dtype)[..., :width]
            else:
                copy = self.empty(tensor.shape, dtype)
            self.call(Tensor.copy_, copy, tensor)
            self._copies[key] = copy
        return self._copies[key]

    def owns(self, view: Tensor) -> bool:
        """Returns whether the view is of one of the plan's allocations."""
        return self._locate(view)[0] >= len(self._slots) - len(self._allocations)

    def with_aligned_rows(self, tensor: Tensor, alignment: int = ALIGNMENT) -> Tensor:
        return tensor if has_aligned_rows(tensor, alignment) else self.copy(tensor, pads_rows=True)

    def launch(self, spec: compiler.KernelSpec, arguments: tuple[Any, ...]) -> None:
        """Adds the launch of a CuTe kernel. A tensor among the nested `arguments` stands for its address."""
        if (specs := wanted.get()) is not None:
            specs.add(spec)
            return
        function, index, leaves = compiler.load(spec), self._index, list(_leaves(arguments))
        holes = [(place, *self._address_of(x)) for place, x in enumerate(leaves) if isinstance(x, Tensor)]
        template = array("q", map(_word, leaves))

        def step(tensors: list[Tensor], addresses: list[int]) -> None:
            words = template[:]
            for place, slot, offset in holes:
                words[place] = addresses[slot] + offset
            function(words.buffer_info()[0], torch._C._cuda_getCurrentRawStream(index))

        self._steps.append(step)

    def call(self, function: Callable[..., Any], *arguments: Any, by_address: bool = False) -> None:
        """Adds a call of any function. It gets a real tensor, or its address, for each stand-in in `arguments`."""
        bind = self._binder(arguments, by_address)
        self._steps.append(lambda *run: function(*(bind(*run) if bind else arguments)))

    def run(self, tensors: list[Tensor], addresses: list[int]) -> None:
        """Takes the steps, on the current stream. It appends the allocations to the two lists."""
        if self._index is not None and self._index != torch._C._cuda_getDevice():
            with torch.cuda.device(self._index):
                return self.run(tensors, addresses)
        allocate = _empty_on_cpu if self._index is None else _empty_on_gpu
        for shape, strides, dtype in self._allocations:
            tensor = allocate(shape, strides, dtype)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for step in self._steps:
            step(tensors, addresses)

    def _add(self, tensor: Tensor) -> Tensor:
        self._slots[tensor.untyped_storage()] = len(self._slots), tensor
        return tensor

    def _locate(self, view: Tensor) -> tuple[int, int]:
        """Returns the number of the tensor that `view` is of, and how many elements into it the view starts."""
        slot, base = self._slots[view.untyped_storage()]  # A KeyError means a copy that the plan did not make.
        return slot, int(view.storage_offset()) - int(base.storage_offset())

    def _address_of(self, view: Tensor) -> tuple[int, int]:
        slot, offset = self._locate(view)
        return slot, offset * view.itemsize

    def _binder(self, argument: Any, by_address: bool) -> Step | None:
        """Returns what makes a run's own `argument`, or None if it has no stand-in."""
        if isinstance(argument, Tensor) and argument.is_meta:
            if not by_address:
                return self._view_binder(argument)
            slot, offset = self._address_of(argument)
            return lambda tensors, addresses: addresses[slot] + offset
        if not isinstance(argument, tuple):
            return None
        binders = list(filter(itemgetter(1), enumerate(self._binder(each, by_address) for each in argument)))

        def bind(tensors: list[Tensor], addresses: list[int]) -> tuple[Any, ...]:
            fields = list(argument)
            for place, binder in binders:
                fields[place] = binder(tensors, addresses)  # type: ignore[misc]
            return tuple.__new__(type(argument), fields)

        return bind if binders else None

    def _view_binder(self, view: Tensor) -> Step:
        (slot, offset), shape, strides = self._locate(view), view.shape, view.stride()
        if view is self._slots[view.untyped_storage()][1]:
            return lambda tensors, addresses: tensors[slot]
        return lambda tensors, _: tensors[slot].as_strided(shape, strides, tensors[slot].storage_offset() + offset)


# What Inductor's wrappers allocate with: the caching allocator, without the dispatcher's 2 µs.
_empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def _leaves(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _leaves(argument)
        else:
            yield argument


def _word(leaf: Any) -> int:
    """A float is the bits of a float64, and an address is filled in by each run."""
    if isinstance(leaf, float):
        return struct.unpack("q", struct.pack("d", leaf))[0]
    return 0 if isinstance(leaf, Tensor) else leaf
