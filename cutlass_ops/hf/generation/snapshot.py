"""A model as it is now, in the parts that are compiled, and a quick test of whether it still is so."""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, count, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as every_module
from transformers import PreTrainedConfig

from cutlass_ops.hf.generation import rotary
from cutlass_ops.hf.generation.template import FOR_GENERATE, Description, Template, why_foreign
from cutlass_ops.lowering.capturable import NotCapturableError, Spec

_DTYPE = operator.attrgetter("dtype")
_KNOWN_ATTENTION = ("eager", "sdpa", "cutlass_ops", "flex_attention", "flash_attention_2", "flash_attention_3")


class Part(NamedTuple):
    """Equal parts share compiled code."""

    template: Template
    specs: tuple[Spec, ...]
    code: tuple[object, ...]  # the functions that its modules' classes run


class Snapshot:
    """`parts` are each decoder layer, and last the rest of the model. It keeps no tensor alive."""

    def __init__(self, model: Any) -> None:
        layers = decoder_layers(model)
        if not layers:
            raise NotCapturableError("its decoder has no list of layers")
        holes = {id(layer): (index, constants_of(layer)) for index, layer in enumerate(layers)}
        described = [Description(layer, index=index) for index, layer in enumerate(layers)]
        described.append(Description(model, holes))
        self._objects = list({id(each): each for part in described for each in part.objects}.values())
        self.most_positions = min(map(rotary.limit, self._objects))
        self._types = list(map(type, self._objects))
        self._names = {kind: _code_names(kind) for kind in set(self._types) if issubclass(kind, nn.Module)}
        self.parts = [Part(part.template, tuple(map(_spec, part.tensors)), self._code(part)) for part in described]

        containers = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        self.obstacle = _obstacle(described, self.parts, any(containers), len(holes) == len(layers))
        containers += [each for part in described for each in part.containers]
        # A wrapper's context may be its own attributes, which would keep its values alive.
        inner = {id(vars(x)) for each in containers for x in _values(each) if isinstance(x, Tensor)}
        distinct = {id(each): each for each in containers if id(each) not in inner}.values()
        # Most are empty. That is quicker to test than a version, which an `update` of an empty dict may leave.
        self._empty = [each for each in distinct if not each]
        self._dicts = [each for each in distinct if each and isinstance(each, dict)]
        self._others = [each for each in distinct if each and not isinstance(each, dict)]
        self._versions = list(map(dict_version, self._dicts))
        self._ids, self._other_ids = [_ids(_values(each)) for each in self._dicts], self._ids_outside_dicts()
        values = chain(*map(_values, distinct), self._functions())
        self._kept = [each for each in values if not isinstance(each, Tensor)]  # so that no id is used again

        items: list[tuple[Any, Any, Any]]
        items = [(x, *item) for x in self._dicts for item in x.items() if item[0] not in FOR_GENERATE]
        items += [(x, *item) for x in self._others if isinstance(x, list) for item in enumerate(x)]
        held = [(holder, key, value) for holder, key, value in items if isinstance(value, Tensor)]
        self._wrappers = [(holder, key) for holder, key, value in held if _paths(value) != [()]]
        self._wrapper_versions = self._versions_of_wrappers()
        self._sources = [(holder, key) for holder, key, value in held for _ in _paths(value)]
        self._getters = [_getter(path) for _, _, value in held for path in _paths(value)]
        tensors = self._tensors()
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        if not all(id(tensor) in places for part in described for tensor in part.tensors):
            self.obstacle = self.obstacle or "a tensor is held where a change to it would go unseen"
        self._places = [[places.get(id(tensor), 0) for tensor in part.tensors] for part in described]
        self._layouts = _layouts(tensors)
        self.addresses = hash(tuple(self._layouts[0][place] for place in chain(*self._places) if tensors))

    def weights(self) -> list[list[Tensor]] | None:
        """The tensors of each part, or None if anything but their contents has changed.

        A first token waits for this, so its loops are builtins, and it reads only the dicts that were written to.
        """
        versions = list(map(dict_version, self._dicts))
        written = compress(count(), map(operator.ne, versions, self._versions))
        if any(_ids(_values(self._dicts[place])) != self._ids[place] for place in written):
            return None
        if any(self._empty) or self._ids_outside_dicts() != self._other_ids:
            return None
        if list(map(type, self._objects)) != self._types or self._versions_of_wrappers() != self._wrapper_versions:
            return None
        self._versions, tensors = versions, self._tensors()
        if _layouts(tensors) != self._layouts:
            return None
        return [list(map(tensors.__getitem__, part)) for part in self._places]

    def _functions(self) -> list[Any]:
        return [space.get(name) for names in self._names.values() for space, name in names]

    def _ids_outside_dicts(self) -> object:
        return _ids(chain(*self._others, self._functions())), list(map(len, self._others))

    def _versions_of_wrappers(self) -> list[int]:
        return list(map(dict_version, map(vars, starmap(operator.getitem, self._wrappers))))

    def _tensors(self) -> list[Tensor]:
        return list(map(operator.call, self._getters, starmap(operator.getitem, self._sources)))  # type: ignore[arg-type]

    def _code(self, part: Description) -> tuple[object, ...]:
        kinds = dict.fromkeys(map(type, part.objects))
        found = (space.get(name) for kind in kinds for space, name in self._names.get(kind, ()))
        return tuple(filter(inspect.isfunction, found))


def decoder_layers(model: Any) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", None)
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    return nn.ModuleList()


def layer_paths(model: Any) -> list[str]:
    paths = {module: path for path, module in model.named_modules()}
    return [paths[layer] for layer in decoder_layers(model)]


def constants_of(layer: nn.Module) -> tuple[tuple[str, object], ...]:
    """What the rest of the model may ask of a layer, such as its kind of attention."""
    return tuple((name, value) for name, value in vars(layer).items() if type(value) in (str, bool, int))


def _code_names(kind: Any) -> list[tuple[Any, str]]:
    """Where a patch could replace the class's forward, or a function or method that it calls, as (namespace, name)."""
    forward = inspect.unwrap(kind.forward)
    spaces = [vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__]
    called = forward.__code__.co_names if inspect.isfunction(forward) else ()
    names = [(space, "forward") for space in spaces]
    for space in (*spaces, getattr(forward, "__globals__", {})):
        names += [(space, name) for name in called if callable(space.get(name))]
    return names


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride())


def _values(container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
        return [value for key, value in container.items() if key not in FOR_GENERATE]
    return container


def _ids(values: Iterable[object]) -> list[tuple[int, type]]:
    return [(id(value), type(value)) for value in values]


def _paths(tensor: Tensor) -> list[tuple[str, ...]]:
    """The attributes that lead to each plain tensor within it."""
    if type(tensor) in (Tensor, nn.Parameter) or not hasattr(tensor, "__tensor_flatten__"):
        return [()]
    return [(name, *path) for name, each in vars(tensor).items() if isinstance(each, Tensor) for path in _paths(each)]


def _getter(path: tuple[str, ...]) -> Callable[[Tensor], Tensor]:
    return operator.attrgetter(".".join(path)) if path else lambda tensor: tensor


def _layouts(tensors: Sequence[Tensor]) -> list[list[Any]]:
    with torch._C.DisableTorchFunctionSubclass():
        return [list(map(read, tensors)) for read in (Tensor.data_ptr, _DTYPE, Tensor.size, Tensor.stride)]


def _obstacle(described: list[Description], parts: list[Part], has_global_hook: bool, are_distinct: bool) -> str | None:
    if has_global_hook:
        return "a forward hook is registered for every module"
    if not are_distinct:
        return "a layer is used at several depths"
    reasons = [part.obstacle for part in described] + [why_foreign(each) for part in parts for each in part.code]
    if reason := next(filter(None, reasons), None):
        return reason
    if len({spec.device for part in parts for spec in part.specs if spec.shape}) > 1:
        return "the model is on more than one device"
    for config in described[0].objects:
        if isinstance(config, PreTrainedConfig) and config._attn_implementation not in (None, *_KNOWN_ATTENTION):
            return f"its attention is {config._attn_implementation!r}"
    return None
