"""The one path from a call of an op to its launches, for eager calls, the dispatcher and compiled graphs alike.

The first call of a kind checks its arguments and makes a launch plan. Later calls find the plan by their options, and
by a guard on all that it could depend on: each tensor's type, dtype, device, sizes, strides, alignment and need of a
gradient, and the dispatch keys with the thread's modes applied.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import call as apply
from operator import or_
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import profiler

from cutlass_ops.kernels.runtime import dispatch, plan
from cutlass_ops.kernels.runtime.layout import ALIGNMENT
from cutlass_ops.kernels.runtime.overlap import Overlap, resolve
from cutlass_ops.kernels.runtime.plan import Plan
from cutlass_ops.ops import library, schema

Launch = Callable[..., None]  # a kernel module's `launch(plan, request)`

OPERATORS: dict[str, "Operator"] = {}

_OPTION_TYPES = {type(None), bool, int, float, str, torch.dtype}  # quicker to find than to rule out a tensor
_MAX_KEYS = 4096
_MAX_PLANS = 16  # for one key
# None of these keys does anything for our ops, where no gradient is needed.
_IDLE_KEYS = reduce(
    or_,
    (
        DispatchKeySet(getattr(DispatchKey, name))
        for name in "CUDA AutogradCUDA AutocastCUDA CPU AutogradCPU AutocastCPU ADInplaceOrView BackendSelect".split()  # noqa: SIM905
    ),
)
_observers: list[Callable[[str, "Call", Sequence[Tensor]], None]] = []


class Output(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class Call:
    """The arguments of one call. An op is a dataclass that extends this, and its fields are the op's schema.

    A subclass defines `reference(*outs)`, which writes the results in plain PyTorch, and `launch(kernel, plan, *outs)`,
    which hands its requests to a kernel module's `launch`. In the latter, the tensors are the plan's stand-ins.
    """

    name: ClassVar[str]
    returns: ClassVar[str] = "Tensor"
    reference: ClassVar[Callable[..., None]]
    launch: ClassVar[Callable[..., None]]

    def check(self) -> list[Output]:
        """Raises for invalid arguments, and returns what the op gives. The sizes may be symbolic."""
        raise NotImplementedError

    def with_gradient(self, run: Callable[[], Any]) -> Any:
        """Returns the result of `run`, which is the op on these arguments, with its gradient attached."""
        return library.without_gradient(self.name, run, *vars(self).values())


class _Planned(NamedTuple):
    guards: tuple[Callable[[Tensor], bool], ...]
    misalignments: Hashable
    kernel: Launch
    plan: Plan
    outputs: slice  # among the tensors of a run
    is_plain: bool  # The dispatcher has nothing to do for such tensors, unless they need a gradient.
    requires_grad: bool


class Operator:
    def __init__(self, call: type[Call]) -> None:
        self.name, self.call = call.name, call
        fields = dataclasses.fields(call)  # type: ignore[arg-type, call-arg]
        self.defaults = {field.name: field.default for field in fields}
        self.mutated = tuple(field.name for field in fields if field.type is schema.Mutated)
        self._parameters, self._default_values = schema.parameters_of(call), tuple(self.defaults.values())
        self._plans: dict[Hashable, list[_Planned]] = {}
        self.overload = library.define(
            schema.schema_of(call.name, call, call.returns),
            self._run,
            lambda *args: self._packed(_allocate(call(*args))),
            lambda run, *args: call(*args).with_gradient(run),
        )
        plan.CACHES.append(self._plans)
        OPERATORS[call.name] = self

    def __call__(self, *args: Any) -> Any:
        """Calls the op. A call that has a plan skips the dispatcher, unless anything could tell the difference."""
        if not (
            torch.compiler.is_compiling()
            or torch._C._is_torch_function_mode_enabled()
            or profiler._is_profiler_enabled
            or library.is_forward_mode_on()
        ):
            key, tensors = _take_apart(args + self._default_values[len(args) :])
            try:
                planned, addresses = self._find(key, tensors)
            except TypeError:  # An argument of the wrong type may not be hashable.
                planned = None
            if planned and planned.is_plain and not (planned.requires_grad and torch.is_grad_enabled()):
                planned.plan.run(tensors, addresses)
                return self._packed(tensors[planned.outputs])
        schema.check_types(self._parameters, args)
        return self.overload(*args)

    def run_into(self, out: Tensor, more_outs: Sequence[Tensor] = (), overlap: str = "", **arguments: Any) -> None:
        """Writes the results to tensors of the caller's, whose rows are contiguous. Nothing can trace this."""
        args = tuple((self.defaults | arguments).values())
        self._execute(args, [out, *more_outs], resolve(overlap) if overlap else Overlap.PREFETCH)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Returns what the op's reference gives, on any device."""
        call = self.call(*args, **kwargs)
        call.reference(*(outs := _allocate(call)))
        return self._packed(outs)

    def _run(self, *args: Any) -> Any:
        args += self._default_values[len(args) :]
        for name in self.mutated:
            torch.autograd.graph.increment_version(args[list(self.defaults).index(name)])
        return self._packed(self._execute(args, []))

    def _execute(self, args: tuple[Any, ...], outs: list[Tensor], overlap: Overlap = Overlap.PREFETCH) -> list[Tensor]:
        """Runs a call into `outs`, or if there are none, into new tensors, which it returns."""
        key, tensors = _take_apart((*args, outs, overlap) if outs else args)
        planned, addresses = self._find(key, tensors)
        if planned is None:
            call = self.call(*args)
            wanted, device = call.check(), tensors[0].device
            kernel = dispatch.kernel_for(self.name, device)
            for observe in _observers:
                observe(self.name, call, outs or _empty(wanted, device))
            if kernel is None:
                call.reference(*(outs := outs or _empty(wanted, device)))
                return outs
            made = dispatch.new_plan(device)
            made.overlap = overlap
            planned = self._plan(kernel, made, args, outs, wanted, tensors)
            addresses = list(map(Tensor.data_ptr, tensors))
            if not _observers and plan.wanted.get() is None:
                self._keep(key, planned)
        planned.plan.run(tensors, addresses)
        return tensors[planned.outputs]

    def _find(self, key: Hashable, tensors: list[Tensor]) -> tuple[_Planned | None, list[int]]:
        """Returns the plan for a call, if it has one, and then the addresses of its tensors."""
        for planned in self._plans.get(key, ()):
            if all(map(apply, planned.guards, tensors)):
                addresses = list(map(Tensor.data_ptr, tensors))
                is_alike = planned.misalignments == _misalignments(addresses)
                if is_alike and planned.kernel is dispatch.kernel_for(self.name, planned.plan.device):
                    return planned, addresses
        return None, []

    def _plan(
        self,
        kernel: Launch,
        made: Plan,
        args: tuple[Any, ...],
        outs: list[Tensor],
        wanted: list[Output],
        tensors: list[Tensor],
    ) -> _Planned:
        *fields, stand_ins = _map_tensors(made.stand_in, (*args, outs))
        stand_ins = stand_ins or [made.empty(*output) for output in wanted]
        self.call(*fields).launch(kernel, made, *stand_ins)
        first = len(tensors) - len(outs)
        return _Planned(
            tuple(map(_guard, tensors)),
            _misalignments(list(map(Tensor.data_ptr, tensors))),
            kernel,
            made,
            slice(first, first + len(stand_ins)),
            is_plain=all(map(_is_plain, tensors)) and not self.mutated,
            requires_grad=any(x.requires_grad for x in tensors),
        )

    def _keep(self, key: Hashable, planned: _Planned) -> None:
        if len(self._plans) >= _MAX_KEYS:
            self._plans.clear()
        self._plans[key] = [planned, *self._plans.get(key, ())][:_MAX_PLANS]

    def _packed(self, outs: list[Tensor]) -> Any:
        returns = self.call.returns
        return outs[0] if returns == "Tensor" else outs if returns == "Tensor[]" else tuple(outs)


@contextmanager
def observing(observe: Callable[[str, Call, Sequence[Tensor]], None]) -> Iterator[None]:
    """Tells `observe` the op's name, the arguments and the outputs of every call, in any thread. No plan is kept."""
    _observers.append(observe)
    plan.forget()
    try:
        yield
    finally:
        _observers.remove(observe)


def _take_apart(args: Iterable[Any]) -> tuple[Hashable, list[Tensor]]:
    """Returns the key of a call's plans, and its tensors. The key has enough sizes that few plans share it."""
    key: list[Any] = []
    tensors: list[Tensor] = []
    for argument in args:
        kind = type(argument)
        if kind in _OPTION_TYPES:
            key += argument, kind  # True equals 1, and only one of them is valid.
        elif isinstance(argument, Tensor):
            key.append(argument.shape if len(tensors) < 2 else Tensor)
            tensors.append(argument)
        elif kind is list:
            inner, more = _take_apart(argument)
            key += inner, kind
            tensors += more
        else:
            key += argument, kind
    return tuple(key), tensors


def _guard(tensor: Tensor) -> Callable[[Tensor], bool]:
    """Returns Dynamo's guard. One for several tensors would fail whenever a tensor is passed twice."""
    layout = {"dynamic_dims_sizes": [list(tensor.shape)], "dynamic_dims_strides": [list(tensor.stride())]}
    return torch._C._dynamo.guards.TensorGuards(tensor, **layout).check  # type: ignore[arg-type, call-arg]


def _misalignments(addresses: list[int]) -> Hashable:
    return reduce(or_, addresses) % ALIGNMENT and tuple(address % ALIGNMENT for address in addresses)


def _is_plain(tensor: Tensor) -> bool:
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    return type(tensor) in (Tensor, torch.nn.Parameter) and (keys | _IDLE_KEYS) == _IDLE_KEYS


def _map_tensors(function: Callable[[Tensor], Tensor], args: Iterable[Any]) -> list[Any]:
    return [function(x) if isinstance(x, Tensor) else _map_tensors(function, x) if type(x) is list else x for x in args]


def _allocate(call: Call) -> list[Tensor]:
    return _empty(call.check(), library.tensors_in(*vars(call).values())[0].device)


def _empty(outputs: list[Output], device: torch.device) -> list[Tensor]:
    return [torch.empty(tuple(shape), dtype=dtype, device=device) for shape, dtype in outputs]
