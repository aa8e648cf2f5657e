"""Runs a copy of a layer, or of the model without its layers, as a function of tensors that can be traced."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from cutlass_ops.hf.generation import recurrence, rotary, stand_ins
from cutlass_ops.hf.generation.snapshot import Part
from cutlass_ops.hf.generation.stand_ins import Unknown
from cutlass_ops.hf.generation.template import Copy, Description, Template, unchanged
from cutlass_ops.lowering.capturable import NotCapturableError, Spec

_LENT = "shared_kv_states"  # the argument through which layers share keys and values


class Attention(NamedTuple):
    """A layer's entry in the cache: its keys and values. With a `ring`, only that many of the last."""

    ring: int | None
    lent_as: str | None = None  # the name under which later layers read them
    dtype: torch.dtype | None = None  # that they are stored in, if it is not their own


class Borrowed(NamedTuple):
    """A layer without an entry of its own, which attends to the keys and values of the layer at `source`."""

    source: int
    lender: Attention


class Recurrent(NamedTuple):
    """A layer's entry in the cache: a state of fixed size, in transformers' own object."""

    template: Template
    specs: tuple[Spec, ...]
    is_started: bool  # It has seen a token, and so has its tensors.

    @classmethod
    def of(cls, layer: Any) -> "Recurrent":
        state = Description(layer)
        specs = (Spec(("batch", *x.shape[1:]) if x.ndim else (), x.dtype, x.device) for x in state.tensors)
        return cls(state.template, tuple(specs), all(vars(layer).get("has_previous_state", {}).values()))


Entry = Attention | Borrowed | Recurrent


class Stub(nn.Module):
    """Takes a layer's place while the rest of the model runs."""

    def __init__(self, on_call: Callable[..., Tensor], index: int, constants: Any) -> None:
        super().__init__()
        vars(self).update(constants, forward=partial(on_call, index))


def parameters_of(model: nn.Module) -> frozenset[str]:
    """The names that its class's forward takes."""
    return _parameters(type(model).forward)


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def cache_keyword(model: nn.Module) -> str:
    """It differs between releases of transformers."""
    return "cache" if "cache" in parameters_of(model) else "past_key_values"


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any], cache: object) -> Description:
    """Describes a layer's arguments. The first of its tensors is the hidden states."""
    hidden = args[0] if args else kwargs["hidden_states"]
    # A layer's own first input must not be mistaken for another argument that happens to be the same tensor.
    alias = hidden.view_as(hidden)
    args, kwargs = ((alias, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": alias})
    holes = {id(cache): "cache"} | ({id(kwargs[_LENT]): _LENT} if kwargs.get(_LENT) is not None else {})
    return Description((alias, args, dict(sorted(kwargs.items()))), holes)


def run_rest(
    rest: Part,
    weights: Sequence[Tensor],
    tokens: Tensor,
    positions: Tensor,
    unread: Sequence[str],
    last: Tensor | None = None,
) -> tuple[Tensor, list[Description]]:
    """The logits that follow if the last layer returns `last`, and each layer's arguments.

    `unread` names more inputs of the model, of which any use is refused.
    """
    cache, calls, results, stubs = stand_ins.OuterCache(), list[Description](), list[Tensor](), list[Stub]()

    def on_call(index: int, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs["hidden_states"]
        if index != len(calls) or (results and (hidden is not results[-1] or hidden._version)):
            raise NotCapturableError("it computes between its layers")
        calls.append(describe_call(args, kwargs, cache))
        results.append(last if last is not None and len(calls) == len(stubs) else torch.empty_like(hidden))
        return results[-1]

    def stub(hole: Any) -> Stub:
        stubs.append(Stub(on_call, *hole))
        return stubs[-1]

    copy = _traceable_copy(rest.template, weights, stub)[0]
    for each in copy.objects:
        if hasattr(each, "get_rope_index"):  # Such a model may hand on what it kept from the last prompt's images.
            each.rope_deltas = Unknown("rope_deltas")
    model, before, versions = copy.value, copy.state(), [weight._version for weight in weights]
    options: dict[str, object] = {cache_keyword(model): cache} | {name: Unknown(name) for name in unread}
    options |= {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
    logits = model(input_ids=tokens, position_ids=positions, use_cache=True, return_dict=True, **options).logits
    unchanged(copy, before, "an attribute of the model")
    if versions != [weight._version for weight in weights]:
        raise NotCapturableError("it changes a buffer of the model")
    return logits, calls


class _Written(Exception):
    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> None:
        raise _Written(keys, values)


@dataclass(frozen=True)
class LayerFunction:
    """A call takes the lengths, the counts, the `arity` tensors of the layer's arguments, its weights and its state."""

    part: Part
    call: Template
    arity: int
    entry: Entry
    index: int | Unknown
    on_start: Callable[[Recurrent], None] | None = None  # is told what a recurrent entry has become

    def __call__(self, lengths: Tensor, counts: Tensor, *tensors: Tensor) -> list[Tensor]:
        """Returns the hidden states. Without a state, attention stops at the cache and returns what it would write."""
        end = self.arity + len(self.part.specs)
        inputs, weights, state = tensors[: self.arity], tensors[self.arity : end], tensors[end:]
        layer, attention = _traceable_copy(self.part.template, weights, lambda _: self.index)
        copies, entry = [layer], self.entry
        own: Any = _Written()
        if isinstance(entry, Recurrent):
            held = Copy(entry.template, state, lambda _: None)
            own, copies = held.value, copies if self.on_start else [layer, held]
        elif state:
            entry = entry.lender if isinstance(entry, Borrowed) else entry
            own = stand_ins.Slots(state[0], state[1], lengths, counts, entry.ring, inputs[0].dtype)
            own.applies_softcap = attention != "sdpa"  # which ignores it
        cache = stand_ins.LayerCache(self.index, own)
        lent = stand_ins.Lent(own, getattr(entry, "lent_as", None), isinstance(self.entry, Borrowed))
        copies.append(Copy(self.call, inputs, {"cache": cache, _LENT: lent}.get))
        hidden, args, kwargs = copies[-1].value
        before, versions = [copy.state() for copy in copies], [weight._version for weight in weights]
        with ExitStack() as stack:
            stack.callback(stand_ins.traced_slots.reset, stand_ins.traced_slots.set(own))
            if isinstance(entry, Recurrent):
                stack.enter_context(recurrence.in_plain_pytorch(layer.objects))
                if hidden.shape[1] != 1:
                    stack.enter_context(recurrence.without_padding(layer.objects, own, counts))
            try:
                out = layer.value(*args, **kwargs)
            except _Written as written:
                return list(written.args)

        if isinstance(entry, Attention) and not getattr(own, "is_attended", False):
            raise NotCapturableError("a layer has an attention of its own, or no cache")
        if not lent.is_as_expected:
            raise NotCapturableError("a layer does not share its keys and values as its config says")
        if not isinstance(out, Tensor) or out.shape != hidden.shape or out.dtype != hidden.dtype:
            raise NotCapturableError("a layer returns something other than hidden states like those that it takes")
        for copy, was in zip(copies, before, strict=True):
            unchanged(copy, was, "an attribute of a layer, or an object that layers share")
        if versions != [weight._version for weight in weights]:
            raise NotCapturableError("it changes a buffer of the model")
        if self.on_start:
            self.on_start(Recurrent.of(own))
        return [out.contiguous()]


def _traceable_copy(template: Template, weights: Sequence[Tensor], fill: Callable[[Any], object]) -> tuple[Copy, Any]:
    """A copy that uses the stand-in attention, and the name of the attention that it had."""
    copy, attention = Copy(template, weights, fill), None
    for each in reversed(copy.objects):
        rotary.freeze(each)
        if isinstance(each, PreTrainedConfig):
            attention = each._attn_implementation
            vars(each)["_attn_implementation_internal"] = stand_ins.ATTENTION
    return copy, attention
