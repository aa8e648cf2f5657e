"""A model as it is now, in the parts that are compiled, and a quick test of whether it still is so."""

import inspect
import operator
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers import PreTrainedConfig

from cutlass_ops.hf.generation.template import Description, Template, contents, why_foreign
from cutlass_ops.lowering.capturable import NotCapturableError, Spec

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
        holes = {id(layer): (index, _constants(layer)) for index, layer in enumerate(layers)}
        described = [Description(layer, index=index) for index, layer in enumerate(layers)]
        described.append(Description(model, holes))
        self._objects = [each for part in described for each in part.objects]
        self._types = list(map(type, self._objects))
        self._names = {kind: _code_names(kind) for kind in set(self._types) if issubclass(kind, nn.Module)}
        self.parts = [Part(part.template, tuple(map(_spec, part.tensors)), self._code(part)) for part in described]

        containers = [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
        self.obstacle = _obstacle(described, self.parts, any(containers), len(holes) == len(layers))
        containers += [each for part in described for each in part.containers]
        # A wrapper's context may be its own attributes, which would keep its values alive.
        inner = {id(vars(x)) for each in containers for x in contents(each) if isinstance(x, Tensor)}
        self._containers = list({id(each): each for each in containers if id(each) not in inner}.values())
        self._views = list(map(contents, self._containers))

        values = self._values()
        self._ids, self._lengths = list(map(id, values)), list(map(len, self._views))
        self._kept = [each for each in values if not isinstance(each, Tensor)]  # so that no id is used again
        self._tensor_places = [place for place, each in enumerate(values) if isinstance(each, Tensor)]
        tensors = self._tensors(values)
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        if not all(id(tensor) in places for part in described for tensor in part.tensors):
            self.obstacle = self.obstacle or "a tensor is held where a change to it would go unseen"
        self._places = [[places.get(id(tensor), 0) for tensor in part.tensors] for part in described]
        self._layouts = _layouts(tensors)
        self.addresses = hash(tuple(self._layouts[place][0] for place in chain(*self._places) if tensors))

    def weights(self) -> list[list[Tensor]] | None:
        """The tensors of each part, or None if anything but their contents has changed."""
        values = self._values()
        if list(map(id, values)) != self._ids or list(map(len, self._views)) != self._lengths:
            return None
        tensors = self._tensors(values)
        if list(map(type, self._objects)) != self._types or _layouts(tensors) != self._layouts:
            return None
        return [[tensors[place] for place in part] for part in self._places]

    def _values(self) -> list[Any]:
        code = (space.get(name) for names in self._names.values() for space, name in names)
        return list(chain(chain.from_iterable(self._views), code))

    def _tensors(self, values: list[Any]) -> list[Tensor]:
        return list(_plain([values[place] for place in self._tensor_places]))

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


def _constants(layer: nn.Module) -> tuple[tuple[str, object], ...]:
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


def _plain(values: Any) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (Tensor, nn.Parameter) or not hasattr(value, "__tensor_flatten__"):
            yield value
        else:
            yield from _plain([each for each in vars(value).values() if isinstance(each, Tensor)])


def _layouts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    with torch._C.DisableTorchFunctionSubclass():
        columns = map(Tensor.data_ptr, tensors), map(operator.attrgetter("dtype", "shape"), tensors)
        return list(zip(*columns, map(Tensor.stride, tensors), strict=True))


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
