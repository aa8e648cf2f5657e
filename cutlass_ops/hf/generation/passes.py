"""The model's passes in one `generate()`: compiled where that gives the model's own result, else the model itself."""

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
from cutlass_ops.hf.generation.library import Library
from cutlass_ops.hf.generation.program import Form, Program, Recurrent, cache_keyword
from cutlass_ops.hf.generation.sampler import Sampler
from cutlass_ops.hf.generation.workspace import Workspace
from cutlass_ops.lowering.capturable import NotCapturableError
from cutlass_ops.lowering.inspection import checking

PROMPT, STEP = "the prompt's pass", "the decode step"
_FEWEST_QUERIES = 32
_MOST_REPLAYED = 512  # tokens of a prompt, over the batch. With more, the GPU takes longer than the launches do.
_OF_NO_EFFECT = ("use_cache", "logits_to_keep", "output_attentions", "output_hidden_states")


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
        self._forward: Callable[..., Any] | None = None
        self._weights, self._addresses = library.refresh()

    @property
    def is_step_compiled(self) -> bool:
        return self._program is not None

    @property
    def is_recurrent(self) -> bool:
        return self._program is not None and any(isinstance(x, Recurrent) for x in self._program.form.entries)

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
            inputs = self._inputs(F.pad(tokens, (0, 1)), 1, is_first_iteration=False)
            positions = inputs["position_ids"]
            padding = _left_padding(inputs.get("attention_mask"), len(tokens), self._positions + 1)
            program = self._library.program(Form(True, tuple(positions.shape[:-2]), self._entries()))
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
        self._counters[1].copy_(self._owned.lengths(self._positions))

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
        past, mask, entries = self._positions, self._options.get("attention_mask"), self._entries()
        if any(isinstance(entry, Recurrent) for entry in entries):
            raise NotCapturableError("its recurrent layers loop over the prompt")
        given = mask.shape[-1] if mask is not None else getattr(self._config, "_mask_length", -1)
        count = tokens.shape[1] - (past if given == tokens.shape[1] else 0)  # The cached tokens may be given again.
        if count < 1:
            raise NotCapturableError("it is given no new token ids")
        inputs = self._inputs(tokens, count, is_first_iteration=True)
        tokens, positions, end = inputs["input_ids"], inputs["position_ids"], past + count
        padding = _left_padding(inputs.get("attention_mask"), len(tokens), end)
        program = self._library.program(Form(False, tuple(positions.shape[:-2]), entries))
        if with_steps:  # They compile while the prompt's kernels do.
            with suppress(NotCapturableError):
                self._library.program(program.form._replace(is_step=True))

        chunk = min(self._config.prefill_chunk_size or count, count)
        queries = max(_FEWEST_QUERIES, 1 << (chunk - 1).bit_length())
        is_replayed = len(tokens) * queries <= _MOST_REPLAYED
        queries = queries if is_replayed else max(chunk, _FEWEST_QUERIES)
        last_start = past + (count - 1) // chunk * chunk
        owned = self._take_cache(program, padding, max(last_start + queries, end + self._spare))
        buffers = self._buffers(program, len(tokens), queries)
        for start in range(0, count, chunk):
            stop = min(start + chunk, count)
            for buffer, values in zip(buffers, (tokens, positions), strict=False):
                buffer[..., start - stop :] = values[..., start:stop]
                buffer[..., : start - stop] = values[..., start : start + 1]
            buffers[2].copy_(owned.lengths(past + stop))
            buffers[3].copy_(owned.lengths(past + stop) - owned.lengths(past + start))
            self._run(program, buffers, None, is_replayed)
        self._positions = end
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

    def _inputs(self, tokens: Tensor, count: int, is_first_iteration: bool) -> dict[str, Any]:
        """What the model itself would be given for the last `count` tokens, if that is no more than our passes take."""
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
        ignored = (*_OF_NO_EFFECT, "input_ids", "position_ids", "attention_mask")
        for name, value in inputs.items():
            is_text = name == "mm_token_type_ids" and value is not None and not value.any()
            if not (name in ignored or value is None or is_text or (isinstance(value, dict) and not value)):
                raise NotCapturableError(f"it is given {name}")
        for name in ("input_ids", "position_ids"):
            if not isinstance(inputs.get(name), Tensor) or inputs[name].ndim < 2 or inputs[name].shape[-1] != count:
                raise NotCapturableError(f"it is not given {name} for the new tokens")
            if inputs[name].dtype not in (torch.int64, torch.int32):
                raise NotCapturableError(f"its {name} are {inputs[name].dtype}")
        return inputs

    def _advance(self, outputs: Any) -> None:
        self._options = self._model._update_model_kwargs_for_generation(outputs, self._options)
        self.cache = self._options[self.keyword]


def _left_padding(mask: Any, batch: int, positions: int) -> list[int]:
    if mask is None:
        return [0] * batch
    if not isinstance(mask, Tensor) or mask.shape != (batch, positions):
        raise NotCapturableError("its attention mask does not have one entry for each position")
    real = mask.cpu().bool()
    if not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise NotCapturableError("its padding is not all on the left")
    return (~real).sum(1).tolist()
