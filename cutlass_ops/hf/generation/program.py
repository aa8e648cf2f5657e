"""Cuts a model's pass into what comes before its layers, the layers, and what comes after. Each is traced once."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.hf.generation.snapshot import Part
from cutlass_ops.hf.generation.stand_ins import Unknown
from cutlass_ops.hf.generation.template import Template
from cutlass_ops.hf.generation.tracing import Borrowed, Entry, LayerFunction, Recurrent, run_rest
from cutlass_ops.kernels.runtime import overlap
from cutlass_ops.lowering.capturable import Function, NotCapturableError, Sizes, Spec, Trace
from cutlass_ops.lowering.tail import Tail

# Kernels are chosen for these sizes, whichever come first, so that the disk cache serves every process.
_STEP_HINTS = {"batch": 3, "slots": 2304}
_PROMPT_HINTS = {"batch": 3, "queries": 683, "slots": 2304}
# One sequence gets a step of its own, since some rewrites, such as that of the experts' sort, need constant sizes.
_SINGLE_STEP_HINTS = _STEP_HINTS | {"batch": 1}
_MAX_TRACES = 8  # of one piece, whose code holds only for some sizes


class Form(NamedTuple):
    """What a pass's code depends on, beside the model."""

    is_step: bool  # one token a sequence, rather than a prompt
    position_axes: tuple[int, ...]  # the sizes of `position_ids` before the batch
    entries: tuple[Entry, ...]
    unread: tuple[str, ...] = ()  # more inputs of the model, which must have no effect


class Piece:
    """A traced function. It is traced again only for sizes that its code does not hold for, such as past 2³¹ elements.

    `weights` are the places of the model's tensors among its inputs. The last of `hints` must have no size of 1.
    """

    def __init__(
        self,
        function: Function,
        specs: Sequence[Spec],
        weights: range,
        hints: Sequence[Sizes],
        compiles: bool = True,
        leaves_tail: bool = False,
    ) -> None:
        self.specs, self.weights, self._function, self._compiles = specs, weights, function, compiles
        self._hints = hints
        self.general = Trace(function, specs, hints[-1], leaves_tail)
        self._traces: list[Trace] = []

    @property
    def is_finished(self) -> bool:
        return bool(self._traces)

    def finish(self, on_compiled: Callable[[Trace], None] = lambda _: None) -> None:
        if not self.is_finished:
            traces = [*map(self._trace, self._hints[:-1]), self.general]
            for trace in reversed(traces):  # The general one has the most kernels, which compile meanwhile.
                trace.finish(self._compiles)
                on_compiled(trace)
            self._traces = traces

    def finish_only(self, sizes: Sizes) -> None:
        """Compiles only the trace that these sizes would take, for a report to see, and does not keep it."""
        hints = next(x for x in self._hints if all(sizes[name] == 1 for name in x if x[name] == 1))
        trace = self.general if hints is self._hints[-1] else Trace(self._function, self.specs, hints)
        trace.finish(self._compiles)

    def for_sizes(self, sizes: Sizes, on_compiled: Callable[[Trace], None] = lambda _: None) -> Trace:
        self.finish(on_compiled)
        if found := next((trace for trace in self._traces if trace.takes(sizes)), None):
            return found
        if len(self._traces) == _MAX_TRACES:
            raise NotCapturableError("its code depends on the sizes")
        trace = self._trace(sizes)
        trace.finish(self._compiles)
        self._traces.append(trace)
        on_compiled(trace)
        return trace

    def _trace(self, hints: Sizes) -> Trace:
        trace = Trace(self._function, self.specs, hints, self.general.tail is not None)
        if trace.tail != self.general.tail:
            raise NotCapturableError("its code depends on the sizes")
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


class _Edge(NamedTuple):
    """What a layer gives the next piece in place of its hidden states, if it has left its last norm to that piece."""

    tail: Tail
    specs: tuple[Spec, ...]

    def before(self, function: Function, specs: Sequence[Spec], place: int) -> tuple[Function, list[Spec]]:
        """Returns the function and its inputs, with this edge at the `place` of the hidden states."""
        end = place + len(self.specs)

        def joined(*tensors: Tensor) -> Sequence[Tensor]:
            return function(*tensors[:place], self.tail(*tensors[place:end]), *tensors[end:])

        return joined, [*specs[:place], *self.specs, *specs[place + 1 :]]


class Layer(NamedTuple):
    piece: Piece
    entry: Entry  # once it has seen a token
    state: tuple[Spec, ...]  # the entry's tensors


class Program:
    """One form of a model's pass, from tokens to the last position's logits. Making it only traces."""

    def __init__(self, parts: Sequence[Part], form: Form, device: torch.device, memo: Memo) -> None:
        *self._parts, rest = parts
        self.form, self._memo, self._rest = form, memo, rest
        self._hints = _STEP_HINTS if form.is_step else _PROMPT_HINTS
        self._counter = Spec(("batch",), torch.int32, device)
        if not form.is_step and any(isinstance(entry, Borrowed) for entry in form.entries):
            raise NotCapturableError("its layers share their keys and values")
        self._holders = [x.source if isinstance(x, Borrowed) else index for index, x in enumerate(form.entries)]
        self.entry, calls = memo.of(("entry", rest, form._replace(entries=())), partial(self._entry, rest, device))
        if len(calls) != len(self._parts) or len(form.entries) != len(self._parts):
            raise NotCapturableError("its layers, its calls of them and its cache's entries differ in number")
        outputs = self.entry.general.outputs
        self._sources = [call.sources for call in calls]
        self.layers: list[Piece] = []
        self.entries: list[Entry] = []
        self.states: list[tuple[Spec, ...]] = []  # of each layer's own entry
        edge = None
        for index, call in enumerate(calls):
            layer = self.layer(index, call.template, (outputs[0], *(outputs[place] for place in call.sources)), edge)
            trace = layer.piece.general
            edge = _Edge(trace.tail, tuple(trace.outputs)) if trace.tail else None
            self.layers.append(layer.piece)
            self.entries.append(layer.entry)
            self.states.append(() if isinstance(layer.entry, Borrowed) else layer.state)
        if not form.is_step and outputs[0].shape[:2] != ("batch", "queries"):
            raise NotCapturableError(f"its hidden states have the sizes {list(outputs[0].shape)}")
        hidden = outputs[0]._replace(shape=tuple(1 if size == "queries" else size for size in outputs[0].shape))
        self.exit = memo.of(("exit", rest, hidden, form.unread, edge), partial(self._exit, rest, hidden, edge))
        self.logits = self.exit.general.outputs[0]

    def layer(self, index: int, call: Template, inputs: tuple[Spec, ...], edge: _Edge | None = None) -> Layer:
        """Layers of one kind share their code, unless it depends on their depth."""
        function = LayerFunction(self._parts[index], call, len(inputs), self.form.entries[index], index)
        try:
            return self._layer(replace(function, index=Unknown("its own depth")), inputs, edge, None)
        except NotCapturableError:
            return self._layer(function, inputs, edge, index)

    def pieces(self) -> list[Piece]:
        return list(dict.fromkeys([*self.layers, self.exit, self.entry]))

    def depths_of(self, piece: Piece) -> list[int]:
        return [depth for depth, layer in enumerate(self.layers) if layer is piece]

    def on(self, device: torch.device) -> "Program":
        """The same program, traced as if the model were on that device."""
        parts = (*self._parts, self._rest)
        moved = [part._replace(specs=tuple(x._replace(device=device) for x in part.specs)) for part in parts]
        return Program(moved, self.form, device, Memo())

    def bind(self, batch: int, queries: int, slots: Sequence[int]) -> Callable[..., Tensor]:
        """Compiles what is missing, and returns the pass for these sizes. `slots` has a number for each layer.

        The pass takes each part's weights, each layer's state, and the tokens, positions, lengths and counts.
        A step first adds 1 to the positions and the lengths.
        """
        sizes = {"batch": batch, "queries": queries}
        first, last = self.entry.for_sizes(sizes), self.exit.for_sizes(sizes)
        kinds = [(piece, slots[holder]) for piece, holder in zip(self.layers, self._holders, strict=True)]
        found = {kind: kind[0].for_sizes(sizes | {"slots": kind[1]}) for kind in dict.fromkeys(kinds)}
        layers = [(found[kind], sizes | {"slots": kind[1]}) for kind in kinds]

        def run(weights: list[list[Tensor]], states: list[list[Tensor]], *inputs: Tensor) -> Tensor:
            tokens, positions, lengths, counts = inputs
            shared = list(first(sizes, [tokens, positions, lengths, *weights[-1]]))
            hidden: Sequence[Tensor] = shared[:1]
            shared[0] = tokens
            for index, ((layer, known), sources, holder) in enumerate(
                zip(layers, self._sources, self._holders, strict=True)
            ):
                given = [lengths, counts, *hidden, *[shared[at] for at in sources], *weights[index], *states[holder]]
                # The embedding is the fence, but not for a borrowed cache, which a layer after it has written.
                with overlap.fenced() if holder == index else nullcontext():
                    hidden = layer(known, given)
            hidden = hidden if self.form.is_step else [hidden[0][:, -1:].contiguous()]
            return last(sizes, [*hidden, tokens, positions, *weights[-1]])[0]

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
            described = run_rest(rest, weights, tokens, positions, self.form.unread)[1]
            shared = [described[0].tensors[0], *{id(x): x for each in described for x in each.tensors[1:]}.values()]
            places = {id(tensor): place for place, tensor in enumerate(shared)}
            calls[:] = [_Call(each.template, tuple(places[id(x)] for x in each.tensors[1:])) for each in described]
            return [tensor.clone(memory_format=torch.contiguous_format) for tensor in shared]

        specs = [*self._token_specs(1 if is_step else "queries", device), self._counter, *rest.specs]
        # A prompt's embedding is too small a share of its time to repay a compile.
        piece = Piece(entry, specs, range(3, len(specs)), [self._hints], compiles=is_step)
        _check_ignores_layers(piece)
        return piece, calls

    def _exit(self, rest: Part, hidden: Spec, edge: _Edge | None) -> Piece:
        def head(last: Tensor, tokens: Tensor, positions: Tensor, *weights: Tensor) -> list[Tensor]:
            return [run_rest(rest, weights, tokens, positions, self.form.unread, last)[0][:, -1].contiguous()]

        specs = [hidden, *self._token_specs(1, hidden.device), *rest.specs]
        function, specs = edge.before(head, specs, 0) if edge else (head, specs)
        first_weight = len(specs) - len(rest.specs)
        piece = Piece(function, specs, range(first_weight, len(specs)), [_STEP_HINTS])
        _check_ignores_layers(piece)
        if {first_weight - 2, first_weight - 1} & set(piece.general.used):
            raise NotCapturableError("its head reads the tokens")
        return piece

    def _layer(self, function: LayerFunction, inputs: tuple[Spec, ...], edge: _Edge | None, depth: int | None) -> Layer:
        specs = [self._counter, self._counter, *inputs, *function.part.specs]
        if isinstance(entry := function.entry, Recurrent) and not entry.is_started:
            entry = self._memo.of(("started", function.part, entry, depth), partial(_started, function, specs))

        def trace() -> Layer:
            if isinstance(entry, Recurrent):
                state = entry.specs
            elif isinstance(entry, Borrowed):
                state = self.states[entry.source]
            else:
                written = Trace(function, specs, self._hints).outputs
                shapes = (("batch", x.shape[1], "slots", x.shape[3]) for x in written)
                state = tuple(
                    Spec(shape, entry.dtype or x.dtype, x.device) for shape, x in zip(shapes, written, strict=True)
                )
            hints = [_SINGLE_STEP_HINTS, _STEP_HINTS] if self.form.is_step else [_PROMPT_HINTS]
            whole: Function = replace(function, entry=entry)
            whole, given = edge.before(whole, specs, 2) if edge else (whole, specs)
            weights = range(len(given) - len(function.part.specs), len(given))
            return Layer(Piece(whole, [*given, *state], weights, hints, leaves_tail=self.form.is_step), entry, state)

        key = "layer", function.part, function.call, inputs, edge, entry, depth, self.form.is_step
        return self._memo.of(key, trace)


def _started(function: LayerFunction, specs: list[Spec]) -> Recurrent:
    """Returns what the function's recurrent entry is after a first token."""
    assert isinstance(function.entry, Recurrent)
    found: list[Recurrent] = []
    Trace(replace(function, on_start=found.append), [*specs, *function.entry.specs], _STEP_HINTS | {"queries": 1})
    return found[0]


def _check_ignores_layers(piece: Piece) -> None:
    if piece.general.module.graph.find_nodes(op="call_function", target=torch.ops.aten.empty_like.default):
        raise NotCapturableError("it computes between its layers")
