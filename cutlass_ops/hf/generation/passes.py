"""The model's passes in one `generate()`: compiled where that gives the model's own result, else the model itself."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.utils import ModelOutput

from cutlass_ops.hf.generation import graphs
from cutlass_ops.hf.generation.cache import GROWTH, OwnedCache, entries_of, length_of
from cutlass_ops.hf.generation.layerwise import LayerwisePass
from cutlass_ops.hf.generation.library import Library
from cutlass_ops.hf.generation.program import Form, Program
from cutlass_ops.hf.generation.sampler import Sampler
from cutlass_ops.hf.generation.tracing import Recurrent, cache_keyword
from cutlass_ops.hf.generation.workspace import Workspace
from cutlass_ops.lowering.capturable import NotCapturableError
from cutlass_ops.lowering.inspection import checking

PROMPT, STEP = "the prompt's pass", "the decode step"
_FEWEST_QUERIES = 32
_MOST_REPLAYED = 512  # tokens of a prompt, over the batch. With more, the GPU takes longer than the launches do.
_OF_NO_EFFECT = ("use_cache", "logits_to_keep", "output_attentions", "output_hidden_states")
_OF_TEXT = ("input_ids", "position_ids", "attention_mask")
_PAST_ROPE = "its rotary embedding changes past the original length"


class Passes:
    """`options` are transformers' `model_kwargs`. Call `prompt` once, then `step` for each token, and `finish`."""

    def __init__(self, library: Library, workspace: Workspace, config: Any, options: dict[str, Any]) -> None:
        self._library, self._model, self.workspace = library, library.model, workspace
        self._config, self._options = config, options
        self.keyword = cache_keyword(self._model)
        self.cache = options[self.keyword]
        self.is_cache_kept = bool(config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False))
        self._owned: OwnedCache | None = None  # While there is one, `cache` is behind.
        self._positions = length_of(self.cache)
        self._program: Program | None = None  # of the step
        self._reach = math.inf  # the most positions that compiled steps can fill
        self._forward: Callable[..., Any] | None = None
        self._weights, self._addresses = library.refresh()

    @property
    def is_step_compiled(self) -> bool:
        return self._program is not None

    @property
    def is_recurrent(self) -> bool:
        return self._program is not None and any(isinstance(x, Recurrent) for x in self._program.entries)

    def prompt(self, tokens: Tensor, compiled: frozenset[str], new_tokens: int) -> Tensor:
        """The last position's logits, which the next pass may overwrite. `compiled` names the passes to compile."""
        self._spare = min(new_tokens, GROWTH)
        if PROMPT in compiled:
            try:
                logits = self._compiled_prompt(tokens, STEP in compiled)
                self._advance(ModelOutput())
                return logits
            except NotCapturableError as refusal:
                self._library.warn(PROMPT, refusal)
                self._owned = None
        outputs = self._model._prefill(tokens, self._config, self._options)
        self._advance(outputs)
        self._positions = length_of(self.cache)
        self._weights, self._addresses = self._library.refresh()  # A first pass may change it, as by decompressing.
        return outputs.logits[:, -1]

    def compile_steps(self, tokens: Tensor) -> None:
        """Moves to compiled steps, if it can. `tokens` are the prompt's."""
        try:
            inputs, others = self._inputs(F.pad(tokens, (0, 1)), 1, is_first_iteration=False)
            positions = inputs["position_ids"]
            self._reach = self._positions + 1 + self._room(positions, self._positions + 1)
            padding = _left_padding(inputs.get("attention_mask"), len(tokens), self._positions + 1)
            program = self._step_program(Form(True, tuple(positions.shape[:-2]), self._entries(), others))
            if self._owned is None:
                self._take_cache(program, padding, self._positions + self._spare)
            self._use(program)
            assert self._owned is not None
            with graphs.launching:
                program.bind(len(tokens), 1, self._owned.slots())
        except NotCapturableError as refusal:
            self._leave(refusal)
            return
        self.tokens, *self._counters = self._buffers(program, len(tokens), 1)
        self._counters[0].copy_(positions - 1)
        self._counters[1].copy_(self._owned.lengths(self._positions), non_blocking=True)

    def why_steps_end(self, steps: int) -> str | None:
        """Why not all of the next steps can be compiled ones."""
        return _PAST_ROPE if self._positions + steps > self._reach else None

    def notice_changes(self) -> None:
        """Call it after any of the user's code that runs between two steps."""
        if self._program is not None:
            self._weights, self._addresses = self._library.refresh()
            try:
                self._use(self._library.program(self._program.form))
            except NotCapturableError as refusal:
                self._leave(refusal)

    def step(self, tokens: Tensor) -> Tensor:
        """The logits after the last of `tokens`, which the next pass may overwrite."""
        if self._program is not None:
            try:
                if reason := self.why_steps_end(1):
                    raise NotCapturableError(reason)
                self.tokens.copy_(tokens[:, -1:])
                self.sampled_step(None)
                self._advance(ModelOutput())
                return self._logits(self._program, len(tokens))
            except NotCapturableError as refusal:
                self._leave(refusal)
        if self._forward is None:
            self.finish(self._positions, needs_cache=True)
            compiles = self._model._valid_auto_compile_criteria(self._options, self._config)
            self._forward = self._model.get_compiled_call(None) if compiles else self._model
        inputs = self._model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **self._options)
        self._advance(outputs := self._forward(**inputs, return_dict=True))
        return outputs.logits[:, -1]

    def sampled_step(self, sampler: Sampler | None) -> None:
        """A compiled step on `self.tokens`, after which the sampler writes the next ones there."""
        assert self._program is not None and self._owned is not None
        self._owned.reserve(self._positions + 1)
        self._run(self._program, (self.tokens, *self._counters), sampler, is_replayed=True)
        self._positions += 1

    def finish(self, positions: int | None = None, needs_cache: bool = False) -> None:
        """Hands the first `positions`, by default all, to transformers' cache, if anything will read it."""
        if self._owned is not None and (needs_cache or self.is_cache_kept):
            self._owned.write(self.cache, self._positions if positions is None else positions)
        self._owned = None

    @property
    def positions(self) -> int:
        return self._positions

    def _compiled_prompt(self, tokens: Tensor, with_steps: bool) -> Tensor:
        past, mask, embeds = self._positions, self._options.get("attention_mask"), self._options.get("inputs_embeds")
        given = mask.shape[-1] if mask is not None else getattr(self._config, "_mask_length", -1)
        count = tokens.shape[1] - (past if given == tokens.shape[1] else 0)  # The cached tokens may be given again.
        count = count if embeds is None else embeds.shape[1] - past
        if count < 1:
            raise NotCapturableError("it is given no new tokens")
        inputs, others = self._inputs(tokens, count, is_first_iteration=True)
        positions, end = inputs["position_ids"], past + count
        self._room(positions, end)
        padding = _left_padding(inputs.get("attention_mask"), len(tokens), end)
        program = self._library.program(Form(False, tuple(positions.shape[:-2]), self._entries()))
        if with_steps:  # They compile while the prompt's kernels do.
            with suppress(NotCapturableError):
                self._library.program(program.form._replace(is_step=True))
        if others:
            logits = self._layerwise_prompt(program, inputs, others, padding, count)
        else:
            logits = self._text_prompt(program, inputs["input_ids"], positions, padding)
        self._positions = end
        return logits

    def _layerwise_prompt(
        self, program: Program, inputs: dict[str, Any], others: tuple[str, ...], padding: list[int], count: int
    ) -> Tensor:
        if self._config.prefill_chunk_size:
            raise NotCapturableError(f"it is given {others[0]} and prefill_chunk_size")
        past, queries, positions = self._positions, max(count, _FEWEST_QUERIES), inputs["position_ids"]
        owned = self._take_cache(program, padding, past + max(queries, count + self._spare))
        inputs = inputs | {"position_ids": positions.long().expand(*positions.shape[:-2], len(padding), -1)}
        self._library.wait_for_kernels()
        return LayerwisePass(program, self._weights, owned, queries)(self._model, inputs, others, past, count)

    def _text_prompt(self, program: Program, tokens: Tensor, positions: Tensor, padding: list[int]) -> Tensor:
        past, count = self._positions, tokens.shape[1]
        chunk = min(self._config.prefill_chunk_size or count, count)
        queries = max(_FEWEST_QUERIES, 1 << (chunk - 1).bit_length())
        is_replayed = len(tokens) * queries <= _MOST_REPLAYED
        queries = queries if is_replayed else max(chunk, _FEWEST_QUERIES)
        last_start = past + (count - 1) // chunk * chunk
        owned = self._take_cache(program, padding, max(last_start + queries, past + count + self._spare))
        buffers = self._buffers(program, len(tokens), queries)
        for start in range(0, count, chunk):
            stop = min(start + chunk, count)
            for buffer, values in zip(buffers, (tokens, positions), strict=False):
                buffer[..., start - stop :] = values[..., start:stop]
                buffer[..., : start - stop] = values[..., start : start + 1]
            buffers[2].copy_(lengths := owned.lengths(past + stop), non_blocking=True)
            buffers[3].copy_(lengths - owned.lengths(past + start), non_blocking=True)
            self._run(program, buffers, None, is_replayed)
        return self._logits(program, len(tokens))

    def _run(self, program: Program, inputs: tuple[Tensor, ...], sampler: Sampler | None, is_replayed: bool) -> None:
        owned, (batch, queries) = self._owned, inputs[0].shape
        assert owned is not None
        out = self._logits(program, batch)

        def prepare() -> Callable[[], None]:
            self._library.wait_for_kernels()
            run = program.bind(batch, queries, owned.slots())

            def call() -> None:
                logits = run(self._weights, owned.states, *inputs)
                sampler(logits) if sampler else out.copy_(logits)

            return call

        if is_replayed and not checking.is_on():  # Its comparisons read tensors on the host.
            key: Hashable = program, self._addresses, batch, queries, owned.capacity, sampler and sampler.key
            self.workspace.graphs.run(key, prepare)
        else:
            with graphs.launching:
                prepare()()

    def _step_program(self, form: Form) -> Program:
        try:
            return self._library.program(form)
        except NotCapturableError:
            if not form.unread:
                raise
            self._library.program(form._replace(unread=()), compiles=False)  # It may have a reason of its own.
            raise NotCapturableError(f"it reads {' or '.join(form.unread)}") from None

    def _room(self, positions: Tensor, end: int) -> float:
        """How many more tokens can follow these positions, which fill the cache up to `end`."""
        if (room := self._library.most_positions) < math.inf:
            room -= max(end, int(positions.max()) + 1)
        if room < 0:
            raise NotCapturableError(_PAST_ROPE)
        return room

    def _entries(self) -> Any:
        return entries_of(self.cache, self._model.config.get_text_config(decoder=True))

    def _take_cache(self, program: Program, padding: list[int], tokens: int) -> OwnedCache:
        self._owned = OwnedCache(self.workspace, program, padding, tokens)
        if self._positions:
            self._owned.read(self.cache, self._positions)
        return self._owned

    def _use(self, program: Program) -> None:
        assert self._owned is not None
        if program is not self._program and program.states != self._owned.specs:
            raise NotCapturableError("its cache has changed its layout")
        self._program = program

    def _leave(self, refusal: NotCapturableError) -> None:
        self._library.warn(STEP, refusal)
        self._program = None

    def _buffers(self, program: Program, batch: int, queries: int) -> tuple[Tensor, ...]:
        """The tokens, positions, lengths and counts."""
        tensor, is_step = self.workspace.tensor, program.form.is_step
        return (
            tensor(("tokens", is_step), (batch, queries), torch.int64),
            tensor(("positions", is_step), (*program.form.position_axes, batch, queries), torch.int64),
            tensor("lengths", (batch,), torch.int32),
            tensor("counts", (batch,), torch.int32),
        )

    def _logits(self, program: Program, batch: int) -> Tensor:
        return self.workspace.tensor("logits", program.logits.sized({"batch": batch}), program.logits.dtype)

    def _inputs(self, tokens: Tensor, count: int, is_first_iteration: bool) -> tuple[dict[str, Any], tuple[str, ...]]:
        """What the model itself would be given for the last `count` tokens, and the names of all that text lacks."""
        # For a static cache, transformers would expand the mask.
        cache = DynamicCache() if isinstance(self.cache, StaticCache) else self.cache
        inputs = self._model.prepare_inputs_for_generation(
            tokens,
            next_sequence_length=count,
            is_first_iteration=is_first_iteration,
            **self._options | {self.keyword: cache},
        )
        if inputs.pop(self.keyword, None) is not cache:
            raise NotCapturableError("it replaces its cache")
        inputs = {name: value for name, value in inputs.items() if not _is_absent(name, value)}
        for name in ("position_ids",) if "inputs_embeds" in inputs else ("input_ids", "position_ids"):
            if not isinstance(inputs.get(name), Tensor) or inputs[name].ndim < 2 or inputs[name].shape[-1] != count:
                raise NotCapturableError(f"it is not given {name} for the new tokens")
            if inputs[name].dtype not in (torch.int64, torch.int32):
                raise NotCapturableError(f"its {name} are {inputs[name].dtype}")
        return inputs, tuple(sorted(inputs.keys() - {*_OF_NO_EFFECT, *_OF_TEXT}))

    def _advance(self, outputs: Any) -> None:
        self._options = self._model._update_model_kwargs_for_generation(outputs, self._options)
        self.cache = self._options[self.keyword]


def _is_absent(name: str, value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value) or (name == "mm_token_type_ids" and not value.any())


def _left_padding(mask: Any, batch: int, positions: int) -> list[int]:
    if mask is None:
        return [0] * batch
    if not isinstance(mask, Tensor) or mask.shape != (batch, positions):
        raise NotCapturableError("its attention mask does not have one entry for each position")
    real = mask.cpu().bool()
    if not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise NotCapturableError("its padding is not all on the left")
    return (~real).sum(1).tolist()
