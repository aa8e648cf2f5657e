"""Records what a launcher did, and writes a function that does the same for other tensors of the same layout.

A launcher works out a config, views and arguments from sizes and strides alone; that takes the host several times as
long as the launch. Its arguments are plain numbers, and only the addresses among them differ from call to call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.kernels.runtime.layout import ALIGNMENT

MISS = object()  # A replay's answer, before it has done anything, if the addresses lie otherwise than they did.
_LOWEST_ADDRESS = 2**32  # A call is recorded only if all of its addresses are above this, and its sizes below.
_ATEN = torch.ops.aten
_ALLOCATIONS = {_ATEN.empty.memory_format: "empty", _ATEN.new_empty.default: "empty", _ATEN.zeros.default: "zeros"}


def record(call: Callable[[], Any], tensors: Sequence[Tensor]) -> tuple[Any, Callable[..., Any] | None]:
    """The call's result, and its replay. There is none if it did more than take views, allocate and launch.

    The replay takes tensors with the dtypes, sizes, strides and device of `tensors`, and trusts its caller for that.
    """
    recorder = _Recorder(tensors)
    token = compiler.observer.set(recorder.note_launch)
    # A `with` would also save and restore flags of the whole process, which threads that overlap leave set for good.
    _push_mode(recorder)
    try:
        result = call()
    finally:
        _pop_mode()
        compiler.observer.reset(token)
    return result, recorder.replay(result)


class _Recorder(TorchDispatchMode):
    """In the code that it writes, `t3` is a tensor, `p3` its address and `c3` a constant."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = len(tensors)
        self.tensors = list(tensors)  # and then the allocations, which are kept so that no two share an address
        self.constants: dict[str, Any] = {}
        self.conditions = {f"p{i} % {ALIGNMENT} == {x.data_ptr() % ALIGNMENT}" for i, x in enumerate(tensors)}
        self.steps: list[str] = []
        self.has_launched, self.is_complete = False, all(map(_can_be_told_apart, tensors))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper for that would import the compiler.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op in _ALLOCATIONS and result.is_contiguous() and result.data_ptr() % ALIGNMENT == 0:
            i, dtype, device = len(self.tensors), self._constant(result.dtype), self._constant(result.device)
            self.steps.append(f"t{i} = torch.{_ALLOCATIONS[op]}({tuple(result.shape)}, dtype={dtype}, device={device})")
            self.steps.append(f"p{i} = t{i}.data_ptr()")
            self.tensors.append(result)
            self.is_complete &= result.numel() == 0 or _can_be_told_apart(result)
        elif not op.is_view:
            self.is_complete = False
        return result

    def note_launch(self, function: Callable[..., None], device: int, arguments: tuple[Any, ...]) -> None:
        self.has_launched = True
        self.steps.append(f"compiler.run({self._constant(function)}, {device}, {self._source(arguments)})")

    def replay(self, result: Any) -> Callable[..., Any] | None:
        returned = self._result_source(result)
        if not (self.has_launched and self.is_complete):
            return None
        lines = [
            *(f"p{i} = t{i}.data_ptr()" for i in range(self.inputs)),
            f"if not ({' and '.join(sorted(self.conditions))}): return MISS",
            *self.steps,
            f"return {returned}",
        ]
        names = {"torch": torch, "compiler": compiler, "MISS": MISS, **self.constants}
        exec("\n    ".join([f"def replay({', '.join(f't{i}' for i in range(self.inputs))}):", *lines]), names)
        return names["replay"]

    def _source(self, argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(f'{self._source(each)}, ' for each in argument)})"
        if not isinstance(argument, int):
            return self._constant(argument)
        return repr(argument) if argument < _LOWEST_ADDRESS else self._address_source(argument)

    def _address_source(self, address: int) -> str:
        offsets = {i: address - x.data_ptr() for i, x in enumerate(self.tensors) if x.numel()}
        owners = [i for i, offset in offsets.items() if 0 <= offset < _span(self.tensors[i])]
        # An empty part of a scratch buffer may begin where the buffer ends.
        owners = owners or [i for i, offset in offsets.items() if i >= self.inputs and offset == _span(self.tensors[i])]
        if not owners:
            self.is_complete = False
            return "0"
        first, *others = owners
        # If tensors overlap, there is no telling which was meant. It is all one while they keep their distance.
        self.conditions |= {f"p{other} - p{first} == {offsets[first] - offsets[other]}" for other in others}
        return f"p{first} + {offsets[first]}" if offsets[first] else f"p{first}"

    def _result_source(self, result: Any) -> str:
        if isinstance(result, tuple):
            return f"({''.join(f'{self._result_source(each)}, ' for each in result)})"
        places = [i for i, x in enumerate(self.tensors) if i >= self.inputs and _is_same(x, result)]
        self.is_complete &= result is None or bool(places)
        return f"t{places[0]}" if places else "None"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name


def _is_same(tensor: Tensor, other: Any) -> bool:
    """Under a mode, an allocation reaches its caller as another object."""
    return (
        isinstance(other, Tensor) and len({(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in (tensor, other)}) == 1
    )


def _span(tensor: Tensor) -> int:
    """Bytes from its first element to the end of its last."""
    return tensor.itemsize * (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)))


def _can_be_told_apart(tensor: Tensor) -> bool:
    """Whether its address cannot be taken for a size or a stride, nor the reverse."""
    largest = max(_span(tensor), math.prod(tensor.shape), *tensor.stride(), 0)
    return tensor.numel() > 0 and largest < _LOWEST_ADDRESS <= tensor.data_ptr()
