"""`compile_decode`: within one `generate()`, the decode step is checked once and then replayed.

At every call of a compiled function, Dynamo checks each layer and Inductor each weight's address. For a large model
that takes the host milliseconds, about as long as the step takes the GPU.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten
from transformers import Cache, CompileConfig, PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer

from cutlass_ops.hf.capture import Captured, Snapshot

log = logging.getLogger("cutlass_ops")

_CONSTANTS = (type(None), bool, int, float, str)
_REFUSED: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # Finding out took a trace.


def compile_decode(model: PreTrainedModel) -> None:
    """Has `generate()` with a static cache compile its decode step with our backend, and replay it as one CUDA graph.

    It works in place. The model is checked at the start of each call, and must not be changed during one. A step that
    cannot be replayed is checked every time. A call that has its own `compile_config` runs as before.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a transformers.PreTrainedModel")
    _REFUSED.pop(model, None)
    vars(model)["get_compiled_call"] = partial(_get_compiled_call, model)


def _get_compiled_call(model: PreTrainedModel, compile_config: CompileConfig | None = None) -> Callable[..., Any]:
    """`generate()` asks for this once a call."""
    theirs = type(model).get_compiled_call(model, compile_config or CompileConfig(backend="cutlass_ops"))
    return theirs if compile_config is not None or theirs == model.__call__ else _Steps(model, theirs)


class _Steps:
    """The first step runs compiled code, the second captures it, and the others replay that."""

    def __init__(self, model: nn.Module, checked_step: Callable[..., Any]) -> None:
        self._model, self._checked_step = model, checked_step
        self._gave_up = False
        self._step: _Step | None = None

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if not self._gave_up:
            leaves, structure = tree_flatten(inputs)
            if self._step is not None and self._step.takes(leaves, structure) and not args:
                return self._step.replay(leaves)
            if reason := _why_not(self._model, args, inputs):
                self._give_up(reason)
            elif (outputs := self._start(inputs)) is not None:
                return outputs
        return self._checked_step(*args, **inputs)

    def _start(self, inputs: dict[str, Any]) -> Any:
        from cutlass_ops.lowering import capturable

        before = Snapshot(self._model.modules())
        self._step = _Step(capturable.compiled(self._model.__call__), inputs)
        try:
            outputs = self._step.run()
        except capturable.REFUSALS as error:  # Nothing has run yet.
            outputs, _REFUSED[self._model] = None, capturable.reason(error)
        if not before.holds():
            _REFUSED[self._model] = "it changes an attribute of the model"
        if self._model in _REFUSED:
            self._give_up(_REFUSED[self._model])
        return outputs

    def _give_up(self, reason: str) -> None:
        log.info("the decode step is checked every time, not replayed: %s", reason)
        self._gave_up, self._step = True, None


class _Step:
    """A step on inputs of fixed sizes, which it keeps at fixed addresses."""

    def __init__(self, function: Callable[..., Any], inputs: dict[str, Any]) -> None:
        leaves, self._structure = tree_flatten(inputs)
        self._leaves = [x.clone(memory_format=torch.contiguous_format) if type(x) is Tensor else x for x in leaves]
        self._function, self._device = function, inputs["input_ids"].device
        cache = _cache_of(inputs)
        self._cache = Snapshot([cache, *cache.layers])  # Beam search, for one, gives it new tensors.
        self._captured: Captured | None = None

    def run(self) -> Any:
        return self._function(**tree_unflatten(self._leaves, self._structure))

    def takes(self, leaves: list[Any], structure: TreeSpec) -> bool:
        return structure == self._structure and all(map(_is_like, leaves, self._leaves)) and self._cache.holds()

    def replay(self, leaves: list[Any]) -> Any:
        for given, kept in zip(leaves, self._leaves, strict=True):
            if type(kept) is Tensor:
                kept.copy_(given)
        self._captured = self._captured or Captured(self.run, self._device)
        return tree_map_only(Tensor, Tensor.clone, self._captured.replay())


def _cache_of(inputs: dict[str, Any]) -> Any:
    """Its keyword differs between releases of transformers."""
    return next((x for x in inputs.values() if isinstance(x, Cache)), None)


def _is_like(given: Any, kept: Any) -> bool:
    if type(given) is not type(kept):
        return False
    if type(kept) is Tensor:
        return bool(given.shape == kept.shape and given.dtype == kept.dtype and given.device == kept.device)
    return given is kept or (type(kept) in _CONSTANTS and given == kept)


def _why_not(model: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> str | None:
    from cutlass_ops.lowering.inspection import checking

    tokens, cache = inputs.get("input_ids"), _cache_of(inputs)
    if model in _REFUSED:
        return _REFUSED[model]
    if args or not isinstance(tokens, Tensor) or tokens.shape[1:] != (1,):
        return "it is not given one token a sequence"
    if not Captured.works_on(tokens.device) or torch.is_grad_enabled():
        return "it is not inference on an NVIDIA GPU"
    if not (type(cache) is StaticCache and {type(x) for x in cache.layers} == {StaticLayer}) or cache.offloading:
        return "its cache is not a plain static one; a sliding window, for one, counts its tokens on the host"
    if not all(x is cache or type(x) in (Tensor, *_CONSTANTS) for x in tree_flatten(inputs)[0]):
        return "it is given other objects than tensors and its cache"
    if checking.is_on():
        return "the rewrites are being checked"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "torch.distributed is in use"
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    if any(hooks) or any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules()):
        return "a layer has a forward hook"
    return None
