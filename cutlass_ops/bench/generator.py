"""A full-depth model with random weights, and calls of `generate()` on it that can be checked, timed and profiled."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import cutlass_ops
from cutlass_ops.bench.profiling import PROFILED_STEPS, gpu_launches, new_profiler
from cutlass_ops.bench.workloads import Setup, Workload, release_memory, to_fp8

_CHECKED_TOKENS = 4
_CHECKED_LOGITS = 4096  # of each token
_HOST_EVENTS = 20
_STEPS_BEFORE_PROFILE = 3


@dataclass(frozen=True)
class Recipe:
    """What a user does to a model before calling `generate()`."""

    attention: str = "sdpa"
    static_cache: bool = False  # With it, `generate()` compiles its decode step.
    is_ours: bool = False  # `prepare` and `enable`
    compile_prefill: bool = False
    compile_decode: bool = False


class _RandomModel(Workload):
    """A model whose layers have no memory yet. The prompt and the `new_tokens` make up `setup.capacity`."""

    def __init__(self, setup: Setup, new_tokens: int, attention: str = "sdpa") -> None:
        import transformers

        self._setup, self._new_tokens = setup, new_tokens
        config = transformers.AutoConfig.for_model(**setup.config)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        self._model: Any = model.eval().requires_grad_(False)
        self._layers = model.model.layers
        with torch.device(setup.device):
            model.model.rotary_emb = type(model.model.rotary_emb)(config)
            for seed, part in enumerate((model.model.embed_tokens, model.model.norm, model.lm_head), len(self._layers)):
                self._randomize(part, seed)
            tokens = torch.randint(config.vocab_size, (setup.batch, setup.capacity))
        self._prompt, self._continuation = tokens.split([setup.capacity - new_tokens, new_tokens], dim=1)

    def _randomize(self, module: nn.Module, seed: int) -> None:
        module.to("meta", torch.bfloat16).to_empty(device=self._setup.device).requires_grad_(False)
        torch.manual_seed(seed)
        for weight in module.parameters():
            weight.normal_(std=0.02) if weight.ndim == 2 else weight.fill_(1)


class Float32(_RandomModel):
    """The reference: no cache, no quantization, and one layer's weights at a time."""

    def outputs(self, length: int) -> Tensor:
        def fill(layer: nn.Module, _: object) -> None:
            self._randomize(layer, list(self._layers).index(layer))
            layer.float()

        def drop(layer: nn.Module, *_: object) -> None:
            layer.to("meta")

        whole = _first_and_last(torch.cat([self._prompt, self._continuation[:, : _CHECKED_TOKENS - 1]], dim=1))
        for layer in self._layers:
            layer.register_forward_pre_hook(fill)
            layer.register_forward_hook(drop)
        logits = self._model.float()(whole, use_cache=False, logits_to_keep=_CHECKED_TOKENS).logits
        return logits[..., :_CHECKED_LOGITS].cpu()


class Generator(_RandomModel):
    """Until `wake`, every layer reads the first one's matrices, so that many such models can compile on one card."""

    def __init__(self, setup: Setup, new_tokens: int, recipe: Recipe) -> None:
        import transformers

        hf = cutlass_ops.hf if recipe.is_ours else None
        super().__init__(setup, new_tokens, recipe.attention)
        self._recipe, self._is_awake, self._graphs = recipe, False, 0
        for index, layer in enumerate(self._layers):
            self._fill(layer, index)
            _lend(self._layers[0], layer)
        if hf:
            if skipped := hf.prepare(self._model).skipped:
                raise RuntimeError(f"prepare skipped {skipped}")
            if recipe.compile_prefill:
                hf.compile_prefill(self._model)
            if recipe.compile_decode:
                hf.compile_decode(self._model)
            cutlass_ops.enable()

        self._options: dict[str, Any] = {"max_new_tokens": new_tokens, "do_sample": False}
        if recipe.static_cache:
            self._options["cache_implementation"] = "static"
        if recipe.static_cache and setup.device == "cpu":
            self._options["compile_config"] = config = transformers.CompileConfig(mode="default")
            config._compile_all_devices = True

    def park(self) -> None:
        self._graphs = _graphs_traced()

    def wake(self, length: int) -> None:
        for index, layer in enumerate(self._layers):
            with torch.device("meta"):
                fresh = type(layer)(self._model.config, index)
            self._fill(fresh, index)
            _lend(fresh, layer)
        self._is_awake = True
        release_memory()

    def peak_bytes(self, length: int) -> None:
        """Does nothing, since `time` measures the memory of each call."""

    def outputs(self, length: int) -> Tensor:
        """Returns the first and the last sequence's logits. The tokens are imposed, so a near tie changes nothing."""
        logits = []

        def impose(index: int, scores: Tensor) -> None:
            if index < _CHECKED_TOKENS:
                logits.append(_first_and_last(scores)[:, :_CHECKED_LOGITS].cpu())
                scores.scatter_(1, self._continuation[:, index, None], torch.inf)
            if not self._is_awake and index % 16 == 0:
                torch.cuda.empty_cache()  # Others are warming up too.

        # A growing cache has a new shape at each step, and cuDNN makes a plan for each shape in the warm-up.
        self._generate(impose, _CHECKED_TOKENS if self._is_awake or self._recipe.static_cache else length)
        return torch.stack(logits, dim=1)

    def time(self, length: int) -> dict[str, float]:
        """Times one call in seconds, from the prompt on the GPU to the last token there."""
        stamps: list[float] = []
        is_on_gpu = self._recipe.compile_decode  # A processor would bring the token loop back to the host.

        def stamp(index: int, scores: Tensor) -> None:
            if index == 0:
                self._setup.synchronize()
            stamps.append(time.perf_counter())

        memory = {}
        if self._setup.device != "cpu":
            torch.cuda.reset_peak_memory_stats()
            memory["bytes_before"] = torch.cuda.memory_allocated()
        self._setup.synchronize()
        start = time.perf_counter()
        self._generate(None if is_on_gpu else stamp, length)
        self._setup.synchronize()
        whole = time.perf_counter() - start
        if is_on_gpu:  # A call for one token gives the first one's time, and the others share the rest.
            before = time.perf_counter()
            self._generate(None, 1)
            self._setup.synchronize()
            stamps = torch.linspace(time.perf_counter() - before, whole, length).double().add(start).tolist()
        if memory:
            memory["peak_bytes"] = torch.cuda.memory_stats()["requested_bytes.all.peak"]
            memory["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
        # A new static cache at another address has the CUDA graph recorded again, which shows as one long step.
        steps = [after - before for before, after in itertools.pairwise(stamps)]
        times = {"whole": whole, "first_token": stamps[0] - start}
        return times | {"median_step": statistics.median(steps), "longest_step": max(steps)} | memory

    def profile(self, length: int) -> dict[str, dict[str, Any]] | None:
        """Returns the GPU's launches and the host's events, of the prefill and of some decode steps. Only for ours."""
        if not (self._recipe.is_ours and self._recipe.static_cache):
            return None
        prefill, decode, skipped = new_profiler(), new_profiler(), _STEPS_BEFORE_PROFILE
        switches = {0: prefill.stop, skipped: decode.start, skipped + PROFILED_STEPS: decode.stop}

        def switch(index: int, scores: Tensor) -> None:
            if index in switches:
                self._setup.synchronize()
                switches[index]()

        prefill.start()
        self._generate(switch, skipped + PROFILED_STEPS + 1)
        return {
            name: {"steps": steps, "launches": gpu_launches(profiler), "host": _host_events(profiler, steps)}
            for name, profiler, steps in (("prefill", prefill, 1), ("decode", decode, PROFILED_STEPS))
        }

    def _generate(self, at_each_token: Callable[[int, Tensor], None] | None, tokens: int) -> None:
        """Calls `generate()` and stops it after so many tokens, with a cache that is sized for all."""
        width = self._prompt.shape[1]

        def process(sequences: Tensor, scores: Tensor) -> Tensor:
            assert at_each_token is not None
            at_each_token(sequences.shape[1] - width, scores)
            return scores

        def is_done(sequences: Tensor, scores: object) -> bool:
            return sequences.shape[1] >= width + tokens

        options: dict[str, Any] = {"max_new_tokens": tokens}
        if at_each_token is not None:
            criteria = [is_done] if tokens < self._new_tokens else None
            options = {"logits_processor": [process], "stopping_criteria": criteria}
        mask = torch.ones_like(self._prompt)
        sequences = self._model.generate(self._prompt, attention_mask=mask, **self._options | options)
        if sequences.shape[1] != width + tokens:
            raise RuntimeError(f"generate() made {sequences.shape[1] - width} tokens, not {tokens}")
        if self._is_awake and _graphs_traced() != self._graphs:
            raise RuntimeError("generate() compiled again after its warm-up")

    def _fill(self, layer: nn.Module, index: int) -> None:
        self._randomize(layer, index)
        if self._setup.weights == "fp8":
            to_fp8(layer)


def _first_and_last(batch: Tensor) -> Tensor:
    return batch[sorted({0, len(batch) - 1})]


def _lend(lender: nn.Module, layer: nn.Module) -> None:
    """Points a layer's matrices at the lender's. The tensors stay the same objects, so compiled code still fits."""
    for theirs, own in zip(_matrices(lender), _matrices(layer), strict=True):
        own.data = theirs.data


def _matrices(layer: nn.Module) -> Iterator[Tensor]:
    return (getattr(weight, "qdata", weight) for weight in layer.parameters() if weight.ndim == 2)


def _graphs_traced() -> int:
    from cutlass_ops.lowering.inspection.counts import compiler_counts

    return compiler_counts()["graphs_traced"]


def _host_events(profiler: torch.profiler.profile, steps: int) -> list[dict[str, Any]]:
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)[:_HOST_EVENTS]
    return [
        {"event": event.key[:160], "calls": event.count / steps, "microseconds": event.self_cpu_time_total / steps}
        for event in events
    ]
