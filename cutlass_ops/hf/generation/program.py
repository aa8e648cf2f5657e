"""Cuts a model's pass into what comes before its layers, the layers, and what comes after. Each is traced once."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from cutlass_ops.hf.generation import stand_ins
from cutlass_ops.hf.generation.snapshot import Part
from cutlass_ops.hf.generation.template import Copy, Description, Template, unchanged
from cutlass_ops.kernels.runtime import overlap
from cutlass_ops.lowering.capturable import Function, NotCapturableError, Sizes, Spec, Trace

# Kernels are chosen for these sizes, whichever come first, so that the disk cache serves every process.
_STEP_HINTS = {"batch": 3, "slots": 2304}
_PROMPT_HINTS = {"batch": 3, "queries": 683, "slots": 2304}
# One sequence gets a step of its own, since some rewrites, such as that of the experts' sort, need constant sizes.
_SINGLE_STEP_HINTS = _STEP_HINTS | {"batch": 1}
_MAX_TRACES = 8  # of one piece, whose code holds only for some sizes


class Attention(NamedTuple):
    """A layer's entry in the cache: its keys and values. With a `ring`, only that many of the last."""

    ring: int | None


class Recurrent(NamedTuple):
    """A layer's entry in the cache: a state of fixed size, in transformers' own object."""

    template: Template
    specs: tuple[Spec, ...]


Entry = Attention | Recurrent


class Form(NamedTuple):
    """What a pass's code depends on, beside the model."""

    is_step: bool  # one token a sequence, rather than a prompt
    position_axes: tuple[int, ...]  # the sizes of `position_ids` before the batch
    entries: tuple[Entry, ...]


class Piece:
    """A traced function. It is traced again only for sizes that its code does not hold for, such as past 2³¹ elements.

    `weights` are the places of the model's tensors among its inputs. The last of `hints` must have no size of 1.
    """

    def __init__(
        self, function: Function, specs: Sequence[Spec], weights: range, hints: Sequence[Sizes], compiles: bool = True
    ) -> None:
        self.specs, self.weights, self._function, self._compiles = specs, weights, function, compiles
        self._hints = hints
        self.general = Trace(function, specs, hints[-1])
        self._traces: list[Trace] = []

    @property
    def is_finished(self) -> bool:
        return bool(self._traces)

    def finish(self) -> None:
        if not self.is_finished:
            traces = [*(Trace(self._function, self.specs, hints) for hints in self._hints[:-1]), self.general]
            for trace in traces:
                trace.finish(self._compiles)
            self._traces = traces

    def for_sizes(self, sizes: Sizes) -> Trace:
        self.finish()
        if found := next((trace for trace in self._traces if trace.takes(sizes)), None):
            return found
        if len(self._traces) == _MAX_TRACES:
            raise NotCapturableError("its code depends on the sizes")
        trace = Trace(self._function, self.specs, sizes)
        trace.finish(self._compiles)
        self._traces.append(trace)
        return trace


class Memo(dict[Hashable, Any]):
    """Remembers refusals as well as results."""

    def of(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (found := self.get(key)) is None:
            try:
                found = self[key] = make()
            except NotCapturableError as refusal:
                self[key] = str(refusal)
                raise
        if isinstance(found, str):
            raise NotCapturableError(found)
        return found


class _Call(NamedTuple):
    """How the model calls a layer. `sources` are the entry's outputs that it passes beside the hidden states."""

    template: Template
    sources: tuple[int, ...]


class Program:
    """One form of a model's pass, from tokens to the last position's logits. Making it only traces."""

    def __init__(self, parts: Sequence[Part], form: Form, device: torch.device, memo: Memo) -> None:
        *layers, rest = parts
        self.form, self._memo = form, memo
        self._hints = _STEP_HINTS if form.is_step else _PROMPT_HINTS
        self._counter = Spec(("batch",), torch.int32, device)
        self.entry, calls = memo.of(("entry", rest, form[:2]), partial(self._entry, rest, device))
        if len(calls) != len(layers) or len(form.entries) != len(layers):
            raise NotCapturableError("its layers, its calls of them and its cache's entries differ in number")
        outputs = self.entry.general.outputs
        self._sources = [call.sources for call in calls]
        self.layers: list[Piece] = []
        self.states: list[tuple[Spec, ...]] = []  # of each layer's entry
        for index, (part, call, entry) in enumerate(zip(layers, calls, form.entries, strict=True)):
            inputs = outputs[0], *(outputs[place] for place in call.sources)
            make = partial(self._layer, part, call.template, inputs, entry)
            key = "layer", part, call.template, inputs, entry, form.is_step
            try:
                piece, state = memo.of(key, partial(make, stand_ins.Unknown("its own depth")))
            except NotCapturableError:
                piece, state = memo.of((key, index), partial(make, index))
            self.layers.append(piece)
            self.states.append(state)
        hidden = outputs[0]._replace(shape=("batch", 1, *outputs[0].shape[2:]))
        self.exit = memo.of(("exit", rest, hidden), partial(self._exit, rest, hidden, device))
        self.logits = self.exit.general.outputs[0]

    def pieces(self) -> list[Piece]:
        return list(dict.fromkeys([self.entry, *self.layers, self.exit]))

    def bind(self, batch: int, queries: int, slots: Sequence[int]) -> Callable[..., Tensor]:
        """Compiles what is missing, and returns the pass for these sizes. `slots` has a number for each layer.

        The pass takes each part's weights, each layer's state, and the tokens, positions, lengths and counts.
        A step first adds 1 to the positions and the lengths.
        """
        sizes = {"batch": batch, "queries": queries}
        first, last = self.entry.for_sizes(sizes), self.exit.for_sizes(sizes)
        kinds = list(zip(self.layers, slots, strict=True))
        found = {kind: kind[0].for_sizes(sizes | {"slots": kind[1]}) for kind in dict.fromkeys(kinds)}
        layers = [(found[kind], sizes | {"slots": kind[1]}) for kind in kinds]

        def run(weights: list[list[Tensor]], states: list[list[Tensor]], *inputs: Tensor) -> Tensor:
            tokens, positions, lengths, counts = inputs
            shared = list(first(sizes, [tokens, positions, lengths, *weights[-1]]))
            hidden, shared[0] = shared[0], tokens
            with overlap.fenced():  # by the embedding
                for (layer, known), sources, state, own in zip(layers, self._sources, states, weights, strict=False):
                    (hidden,) = layer(known, [lengths, counts, hidden, *[shared[at] for at in sources], *own, *state])
            return last(sizes, [hidden[:, -1:].contiguous(), tokens, positions, *weights[-1]])[0]

        return run

    def _token_specs(self, queries: int | str, device: torch.device) -> list[Spec]:
        shapes = ("batch", queries), (*self.form.position_axes, "batch", queries)
        return [Spec(shape, torch.int64, device) for shape in shapes]

    def _entry(self, rest: Part, device: torch.device) -> tuple[Piece, list[_Call]]:
        is_step, calls = self.form.is_step, list[_Call]()

        def entry(tokens: Tensor, positions: Tensor, lengths: Tensor, *weights: Tensor) -> list[Tensor]:
            if is_step:
                positions.add_(1)
                lengths.add_(1)
            described = _run_rest(rest, weights, tokens, positions, is_step, None)[1]
            shared = [described[0].tensors[0], *{id(x): x for each in described for x in each.tensors[1:]}.values()]
            places = {id(tensor): place for place, tensor in enumerate(shared)}
            calls[:] = [_Call(each.template, tuple(places[id(x)] for x in each.tensors[1:])) for each in described]
            return [tensor.clone(memory_format=torch.contiguous_format) for tensor in shared]

        specs = [*self._token_specs(1 if is_step else "queries", device), self._counter, *rest.specs]
        # A prompt's embedding is too small a share of its time to repay a compile.
        piece = Piece(entry, specs, range(3, len(specs)), [self._hints], compiles=is_step)
        _check_ignores_layers(piece)
        return piece, calls

    def _exit(self, rest: Part, hidden: Spec, device: torch.device) -> Piece:
        def head(last: Tensor, tokens: Tensor, positions: Tensor, *weights: Tensor) -> list[Tensor]:
            return [_run_rest(rest, weights, tokens, positions, True, last)[0][:, -1].contiguous()]

        specs = [hidden, *self._token_specs(1, device), *rest.specs]
        piece = Piece(head, specs, range(3, len(specs)), [_STEP_HINTS])
        _check_ignores_layers(piece)
        if {1, 2} & set(piece.general.used):
            raise NotCapturableError("its head reads the tokens")
        return piece

    def _layer(
        self, part: Part, call: Template, inputs: tuple[Spec, ...], entry: Entry, index: int | stand_ins.Unknown
    ) -> tuple[Piece, tuple[Spec, ...]]:
        specs = [self._counter, self._counter, *inputs, *part.specs]
        function = partial(_run_layer, part, call, len(inputs), entry, index)
        if isinstance(entry, Recurrent):
            state = entry.specs
        else:  # Given no state, the function stops at the cache and returns what it would write.
            written = Trace(function, specs, self._hints).outputs
            state = tuple(x._replace(shape=("batch", x.shape[1], "slots", x.shape[3])) for x in written)
        hints = [_SINGLE_STEP_HINTS, _STEP_HINTS] if self.form.is_step else [_PROMPT_HINTS]
        return Piece(function, [*specs, *state], range(2 + len(inputs), len(specs)), hints), state


def parameters_of(model: nn.Module) -> frozenset[str]:
    """The names that its class's forward takes."""
    return _parameters(type(model).forward)


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def cache_keyword(model: nn.Module) -> str:
    """It differs between releases of transformers."""
    return "cache" if "cache" in parameters_of(model) else "past_key_values"


class _Stub(nn.Module):
    """Takes a layer's place while the rest of the model is traced."""

    def __init__(self, on_call: Callable[..., Tensor], index: int, constants: Any) -> None:
        super().__init__()
        vars(self).update(constants, forward=partial(on_call, index))


def _run_rest(
    rest: Part, weights: Sequence[Tensor], tokens: Tensor, positions: Tensor, has_past: bool, last: Tensor | None
) -> tuple[Tensor, list[Description]]:
    """The logits that follow if the last layer returns `last`, and each layer's arguments, the hidden states first."""
    cache, calls, results, stubs = stand_ins.OuterCache(has_past), list[Description](), list[Tensor](), list[_Stub]()

    def on_call(index: int, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs["hidden_states"]
        if index != len(calls) or (results and (hidden is not results[-1] or hidden._version)):
            raise NotCapturableError("it computes between its layers")
        # A layer's own first input must not be mistaken for another argument that happens to be the same tensor.
        alias = hidden.view_as(hidden)
        args, kwargs = ((alias, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": alias})
        calls.append(Description((alias, args, kwargs), {id(cache): "cache"}))
        results.append(last if last is not None and len(calls) == len(stubs) else torch.empty_like(hidden))
        return results[-1]

    def stub(hole: Any) -> _Stub:
        stubs.append(_Stub(on_call, *hole))
        return stubs[-1]

    copy = _traceable_copy(rest.template, weights, stub)[0]
    model, before, versions = copy.value, copy.state(), [weight._version for weight in weights]
    options = {cache_keyword(model): cache} | ({"logits_to_keep": 1} if model._supports_logits_to_keep() else {})
    logits = model(input_ids=tokens, position_ids=positions, use_cache=True, return_dict=True, **options).logits
    unchanged(copy, before, "an attribute of the model")
    if versions != [weight._version for weight in weights]:
        raise NotCapturableError("it changes a buffer of the model")
    return logits, calls


def _check_ignores_layers(piece: Piece) -> None:
    if piece.general.module.graph.find_nodes(op="call_function", target=torch.ops.aten.empty_like.default):
        raise NotCapturableError("it computes between its layers")


class _Written(Exception):
    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> None:
        raise _Written(keys, values)


def _run_layer(
    part: Part, call: Template, arity: int, entry: Entry, index: int | stand_ins.Unknown, /, *tensors: Tensor
) -> list[Tensor]:
    lengths, counts, *rest = tensors
    inputs, weights, state = rest[:arity], rest[arity : arity + len(part.specs)], rest[arity + len(part.specs) :]
    layer, attention = _traceable_copy(part.template, weights, lambda _: index)
    copies = [layer]
    own: Any = _Written()
    if isinstance(entry, Recurrent):
        copies.append(Copy(entry.template, state, lambda _: None))
        own = copies[-1].value
    elif state:
        own = stand_ins.Slots(state[0], state[1], lengths, counts, entry.ring)
        own.applies_softcap = attention != "sdpa"  # which ignores it
    cache = stand_ins.LayerCache(index, own)
    copies.append(Copy(call, inputs, lambda _: cache))
    hidden, args, kwargs = copies[-1].value
    before, versions = [copy.state() for copy in copies], [weight._version for weight in weights]
    token = stand_ins.traced_slots.set(own)
    try:
        out = layer.value(*args, **kwargs)
    except _Written as written:
        return list(written.args)
    finally:
        stand_ins.traced_slots.reset(token)

    if isinstance(entry, Attention) and not getattr(own, "is_attended", False):
        raise NotCapturableError("a layer has an attention of its own, or no cache")
    if not isinstance(out, Tensor) or out.shape != hidden.shape or out.dtype != hidden.dtype:
        raise NotCapturableError("a layer returns something other than hidden states like those that it takes")
    for copy, was in zip(copies, before, strict=True):
        unchanged(copy, was, "an attribute of a layer, or an object that layers share")
    if versions != [weight._version for weight in weights]:
        raise NotCapturableError("it changes a buffer of the model")
    return [out.contiguous()]


def _traceable_copy(template: Template, weights: Sequence[Tensor], fill: Callable[[Any], object]) -> tuple[Copy, Any]:
    """A copy that uses the stand-in attention, and the name of the attention that it had."""
    copy, attention = Copy(template, weights, fill), None
    for config in reversed(copy.objects):
        if isinstance(config, PreTrainedConfig):
            attention = config._attn_implementation
            vars(config)["_attn_implementation_internal"] = stand_ins.ATTENTION
    return copy, attention
