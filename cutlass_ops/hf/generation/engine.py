"""What takes the place of a model's `generate`: transformers' own, up to the token loop, and then ours where it can."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as every_module
from transformers import CompileConfig, DynamicCache, GenerationMixin

from cutlass_ops import settings
from cutlass_ops.hf.generation import loop
from cutlass_ops.hf.generation.cache import entries_of
from cutlass_ops.hf.generation.library import Library
from cutlass_ops.hf.generation.passes import STEP, Passes
from cutlass_ops.hf.generation.program import Form, Program
from cutlass_ops.hf.generation.template import has_hooks
from cutlass_ops.hf.generation.tracing import cache_keyword, parameters_of
from cutlass_ops.hf.generation.workspace import Workspace
from cutlass_ops.lowering.capturable import NotCapturableError

_MAX_IDLE_WORKSPACES = 4  # Calls that overlap each have their own.
_LOOP_METHODS = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
_OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


class Engine:
    """A copy or a pickle of the model gets an engine of its own, with nothing compiled."""

    def __init__(
        self, model: Any, passes: frozenset[str] = frozenset(), cache_dtype: torch.dtype | None = None
    ) -> None:
        self.passes = passes  # those to compile
        self._model, self._library = model, Library(model)
        self._idle: list[Workspace] = []
        self.cache_dtype = cache_dtype

    @property
    def cache_dtype(self) -> torch.dtype | None:
        """That of the compiled passes' keys and values, if it is not the model's."""
        return self._library.cache_dtype

    @cache_dtype.setter
    def cache_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype != self._library.cache_dtype:
            self._library.cache_dtype = dtype
            self._idle.clear()

    @classmethod
    def of(cls, model: Any) -> "Engine":
        """The model's engine, which is installed if it has none."""
        if not isinstance(engine := vars(model).get("generate"), cls):
            engine = cls(model)
            vars(model).setdefault("generate", engine)  # A checkpoint's own `generate` stays.
        return engine

    def __getstate__(self) -> tuple[Any, ...]:
        return self._model, self.passes, self.cache_dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Engine.__init__(self, *state)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._model).generate.__get__(self._model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("custom_generate") is not None or self.why_never():
            self._idle.clear()
            return type(self._model).generate(self._model, *args, **kwargs)
        # transformers takes its loop from the model's class. This view of the model differs in nothing else.
        kind: Any = type(self._model)
        view: Any = object.__new__(_with_our_loop(kind))
        object.__setattr__(view, "__dict__", vars(self._model))
        object.__setattr__(view, "_engine", self)
        try:
            return type(view).generate(view, *args, **kwargs)
        except torch.OutOfMemoryError:
            self._idle.clear()
            raise

    def why_never(self) -> str | None:
        """Why every call of this model, where it is now, runs transformers' own loop."""
        model = self._model
        if model.device.type != "cuda" and settings.route() != "always":
            return "the model is not on an NVIDIA GPU"
        if model.config.is_encoder_decoder:
            reason = "it has an encoder"
        elif any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in _LOOP_METHODS):
            reason = "the model has a token loop of its own"
        elif "position_ids" not in parameters_of(model):
            reason = "the model takes no position_ids"
        else:
            return None
        self._library.warn("generate()", reason)
        return reason

    def why_not_compiled(self, which: str) -> str | None:
        """Traces a pass for plain text, and compiles nothing."""
        model = self._model
        if vars(model).get("generate") is not self:
            return "the model has a generate() of its own"
        if reason := self.why_never():
            return reason
        if not model._supports_default_dynamic_cache():
            return "the model has a cache of its own"
        try:
            self.traced(which)
        except NotCapturableError as refusal:
            return str(refusal)
        return None

    def traced(self, which: str) -> Program:
        """The program of a pass for plain text. It may raise `NotCapturableError`."""
        model = self._model
        config = model.config.get_text_config(decoder=True)
        cache, tokens = DynamicCache(config=config), torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        self._library.refresh()
        axes = tuple(model._prepare_position_ids_for_generation(tokens, {}).shape[:-2])
        return self._library.program(Form(which == STEP, axes, entries_of(cache, config)), compiles=False)

    def get_compiled_call(self, compile_config: CompileConfig | None = None) -> Callable[..., Any]:
        """transformers' own loops ask for this with a static cache."""
        model = self._model
        compiled = type(model).get_compiled_call(model, compile_config or CompileConfig(backend="cutlass_ops"))

        def call(*args: Any, **kwargs: Any) -> Any:
            # Dynamo does not notice a hook that is added after it has compiled.
            is_hooked = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
            return (model if is_hooked or any(map(has_hooks, model.modules())) else compiled)(*args, **kwargs)

        return compiled if compile_config is not None else call

    def sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **options: Any,
    ) -> Any:
        """Takes the arguments of transformers' `_sample`."""
        request = loop.Request(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        if not (
            generation_config.disable_compile or generation_config.compile_config or generation_config.is_assistant
        ):
            with self._workspace() as workspace:
                try:
                    self._check(request, synced_gpus, options)
                    passes = Passes(self._library, workspace, generation_config, options)
                except NotCapturableError as refusal:
                    self._library.warn("generate()", refusal)
                else:
                    return self._run(request, passes)
        return self._model._sample(
            input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **options
        )

    def other_loop(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._library.warn("generate()", f"it runs transformers' {_OTHER_LOOPS[name]}")
        return getattr(self._model, name)(*args, **kwargs)

    def _check(self, request: loop.Request, synced_gpus: bool, options: dict[str, Any]) -> None:
        model, cache = self._model, options.get(cache_keyword(self._model))
        preparer = getattr(model.prepare_inputs_for_generation, "__self__", None)
        reasons = {
            "it has no cache": cache is None or not options.get("use_cache"),
            "it has no maximum length": request.criteria.max_length is None,
            "it returns attentions or hidden states": request.returns("attentions") or request.returns("hidden_states"),
            "it keeps several GPUs in step": synced_gpus,
            "its tokens are not on the model's device": request.tokens.device != model.device,
            "TORCH_COMPILE_DISABLE is set": torch._dynamo.config.disable,
            "autocast is on": torch.is_autocast_enabled(model.device.type),
            "its inputs are prepared by other code, as in prompt tuning": preparer is not model,
            "its own processors or criteria may use its cache between two tokens": request.has_own_rules
            and getattr(cache, "_is_user_defined", False),
        }
        for reason, holds in reasons.items():
            if holds:
                raise NotCapturableError(reason)
        entries_of(cache, model.config.get_text_config(decoder=True))

    def _run(self, request: loop.Request, passes: Passes) -> Any:
        prompt = functools.partial(passes.prompt, request.tokens, self.passes, request.new_tokens)
        if STEP not in self.passes or request.new_tokens <= 1:
            return loop.on_host(request, passes, prompt())
        options = request.for_kernels()  # first, so that the rest is set up while the prompt runs
        logits = prompt()
        passes.compile_steps(request.tokens)
        if passes.is_step_compiled:
            if isinstance(options := passes.why_steps_end(request.new_tokens - 1) or options, dict):
                return loop.on_gpu(request, passes, logits, options)
            self._library.warn("choosing each token", options)
        return loop.on_host(request, passes, logits)

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        """After an error, such as running out of memory, it is dropped with all that it holds."""
        device = self._model.device
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(device)
        workspace = workspace if workspace.device == device else Workspace(device)
        with workspace.in_use():
            yield workspace
        self._idle.append(workspace)
        del self._idle[:-_MAX_IDLE_WORKSPACES]


@functools.cache
def _with_our_loop(kind: Any) -> type:
    def diverted(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(kind, name))  # `generate()` reads the signature.
        def method(view: Any, *args: Any, **kwargs: Any) -> Any:
            if name != "_assisted_decoding":
                kwargs.pop("tokenizer", None)  # It was for the stop strings, and would reach the model.
            if name in _OTHER_LOOPS:
                return view._engine.other_loop(name, *args, **kwargs)
            return view._engine.sample(*args, **kwargs)

        return method

    methods = {name: diverted(name) for name in ("_sample", *_OTHER_LOOPS)}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__slots__": ("_engine",), **methods})
