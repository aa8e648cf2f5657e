"""Describes a module by value, less its tensors' contents, and builds a copy from the description.

Compiled code is traced on such a copy and is looked up by the description. So it cannot depend on anything that two
modules with one description differ in, and tracing never touches the user's model.
"""

import enum
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from cutlass_ops.lowering.capturable import NotCapturableError

Template = tuple[Any, ...]  # a kind, and what describes a value of that kind

# Other code may read or write anything, and a trace would not show it.
_TRACEABLE = {"torch", "transformers", "peft", "torchao", "compressed_tensors", "kernels", "cutlass_ops", "builtins"}
_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, type)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
# What `generate()` and `compile()` keep on a model. A forward that is given its positions needs none of it.
FOR_GENERATE = {
    "generate", "generation_config", "get_compiled_call", "prepare_inputs_for_generation", "hf_quantizer",
    "init_continuous_batching", "_cached_continuous_batching_manager",
    "_cache", "_compiled_call", "_last_compile_config", "_previous_max_cache_length", "rope_deltas",
    "_output_capturing_hooks_installed", "_compiled_call_impl",
}  # fmt: skip


class _Same:
    """An object that is shared with the copy, and compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Description:
    """The template of `root`, and what was read to make it.

    `holes` names, by id, the objects that a `Copy` is given. A `layer_idx` that equals `index` is the hole "index".
    """

    def __init__(self, root: object, holes: Mapping[int, Hashable] | None = None, index: int | None = None) -> None:
        self.tensors: list[Tensor] = []  # plain ones, in the order that `Copy` takes
        self.containers: list[Any] = []  # every dict, list and set
        self.objects: list[object] = []
        self.obstacle: str | None = None  # why it must not be traced
        self._holes, self._index = holes or {}, index
        self._numbers: dict[int, int] = {}
        self._places: dict[int, int] = {}
        self.template = self._describe(root)

    def _describe(self, value: Any) -> Template:
        kind: Any = type(value)
        if isinstance(value, _CONSTANTS):
            return "constant", kind, value
        if id(value) in self._holes:
            return "hole", self._holes[id(value)]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, dict):
            self.containers.append(value)
            return "dict", tuple((key, self._describe(each)) for key, each in value.items())
        if isinstance(value, (list, set, tuple)):
            self.containers += [] if isinstance(value, tuple) else [value]
            return "sequence", kind, tuple(map(self._describe, value))
        if kind is types.MethodType:
            return "method", self._describe(value.__func__), self._describe(value.__self__)
        if kind is functools.partial:
            return "partial", self._describe((value.func, value.args, value.keywords))
        if callable(value):
            self.obstacle = self.obstacle or why_foreign(value)
        if isinstance(value, nn.Module) or _is_plain_object(kind):
            return self._object(value)
        return "same", _Same(value)

    def _tensor(self, tensor: Any) -> Template:
        if isinstance(tensor, DTensor) or tensor.is_meta:
            self.obstacle = "a weight is sharded or offloaded"
            return "constant", type(None), None
        if is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            inner = tuple((name, self._describe(getattr(tensor, name))) for name in names)
            return "wrapper", type(tensor), inner, self._describe(context), tensor.shape, tensor.stride()
        if type(tensor).__module__.partition(".")[0] != "torch":
            self.obstacle = f"a weight is a {type(tensor).__name__}"
        if self._places.setdefault(id(tensor), len(self.tensors)) == len(self.tensors):
            self.tensors.append(tensor)
        return "tensor", self._places[id(tensor)]

    def _object(self, value: object) -> Template:
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)]
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        self.containers.append(attributes := vars(value))
        if isinstance(value, nn.Module):
            self.containers += [attributes[name] for name in _HOOKS]
            if has_hooks(value):
                self.obstacle = f"a {type(value).__name__} has a forward hook"
            attributes = {k: v for k, v in attributes.items() if k not in _BOOKKEEPING and k not in FOR_GENERATE}
        described = (
            (name, ("hole", "index") if self._is_index(name, each) else self._describe(each))
            for name, each in attributes.items()
        )
        return "object", type(value), tuple(described)

    def _is_index(self, name: str, value: object) -> bool:
        return name == "layer_idx" and type(value) is int and value == self._index


class Copy:
    """A new object like the one that was described, which holds `tensors`. `fill` gives the object for a hole."""

    def __init__(self, template: Template, tensors: Sequence[Tensor], fill: Callable[[Any], object]) -> None:
        self._tensors, self._fill = tensors, fill
        self.objects: list[Any] = []
        self._containers: list[Any] = []
        self.value = self._build(template)

    def state(self) -> list[object]:
        """Differs after any change to the copy, other than to a tensor's contents."""
        values = [each for container in self._containers for each in contents(container)]
        return [each if isinstance(each, _CONSTANTS) else _Same(each) for each in values]

    def _build(self, template: Template) -> Any:
        match template:
            case "constant", _, value:
                return value
            case "same", same:
                return same.value
            case "hole", name:
                return self._fill(name)
            case "tensor", place:
                return self._tensors[place]
            case "wrapper", kind, inner, context, shape, stride:
                parts = {name: self._build(each) for name, each in inner}
                return kind.__tensor_unflatten__(parts, self._build(context), shape, stride)
            case "dict", items:
                return self._watched({key: self._build(each) for key, each in items})
            case "sequence", kind, items:
                values = list(map(self._build, items))
                return self._watched(kind(*values) if hasattr(kind, "_fields") else kind(values))
            case "method", function, owner:
                return types.MethodType(self._build(function), self._build(owner))
            case "partial", parts:
                function, args, keywords = self._build(parts)
                return functools.partial(function, *args, **keywords)
            case "again", number:
                return self.objects[number]
        _, kind, items = template
        self.objects.append(value := object.__new__(kind))
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        self._watched(vars(value)).update((name, self._build(each)) for name, each in items)
        return value

    def _watched(self, container: Any) -> Any:
        self._containers.append(container)
        return container


def contents(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def has_hooks(module: nn.Module) -> bool:
    """The hooks that transformers leaves after `output_hidden_states=True` do nothing in other calls."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def why_foreign(function: Any) -> str | None:
    """Why a function or a callable object is not known to do only what a trace of it shows."""
    if inspect.isfunction(function):  # `functools.wraps` copies `__module__`, but not the globals.
        source, name = function.__globals__.get("__name__", ""), function.__qualname__
    else:
        source, name = type(function).__module__, type(function).__qualname__
    if source == "contextlib" and hasattr(function, "__wrapped__"):
        return why_foreign(function.__wrapped__)
    if source.partition(".")[0] in _TRACEABLE:
        return None
    return f"it runs {name} of {source}, which may do more than a trace shows"


def unchanged(copy: Copy, before: list[object], what: str) -> None:
    if copy.state() != before:
        raise NotCapturableError(f"it changes {what}")


@functools.cache
def _is_plain_object(kind: Any) -> bool:
    return (
        kind.__module__.partition(".")[0] in _TRACEABLE - {"builtins"}
        and kind.__new__ is object.__new__
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and kind.__dictoffset__ != 0
    )
