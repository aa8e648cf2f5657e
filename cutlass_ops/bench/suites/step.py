"""How close the GPU's time for a decode step comes to the time in which it could read the weights and the cache."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cutlass_ops.bench import plain_decoder, profiling
from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.suites.chat import CONFIGS, PROFILED_TOKENS, PROMPT, Session, read_us
from cutlass_ops.bench.suites.generate import LLAMA
from cutlass_ops.utils.worker import WorkerError

_PLAIN = "plain_decoder_1b"
_CONFIGS = CONFIGS | {"llama_8b": LLAMA}


class PlainSession:
    """The hand-written model under `torch.compile`, with the methods of a `Session` that a step needs."""

    def __init__(self, sizes: plain_decoder.Sizes, batch: int, length: int, device: str = "cuda") -> None:
        with torch.device(device):
            self.model = plain_decoder.Decoder(sizes, batch).bfloat16().requires_grad_(False)
            self._inputs = torch.zeros(batch, 1, dtype=torch.int64), torch.tensor([length])
        self._step = torch.compile(self.model, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True)
        for _ in range(3):  # The third call replays.
            self._step(*self._inputs)

    def step_launches(self, batch: int, length: int) -> list[profiling.Launch]:
        with profiling.new_profiler() as profiler:
            for _ in range(PROFILED_TOKENS):
                logits = self._step(*self._inputs)
            logits[0, 0].item()
        return profiling.gpu_launches(profiler)

    def floor_us(self, batch: int, length: int) -> float:
        weights = sum(x.nbytes for x in self.model.parameters()) - self.model.embedding.weight.nbytes
        cache = sum(x[:, :, :length].nbytes for x in self.model.layers.buffers())
        return read_us(weights + cache, self._inputs[0].device)


_sessions: list[Any] = []  # of this process


@dataclass(frozen=True)
class Step(Case):
    """Each model has a process of its own."""

    model: str
    batch: int = 1
    cached: int = PROMPT

    kind = label = "step"

    def compile_jobs(self, harness: Harness) -> Mapping[Hashable, Callable[[], object]]:
        return {self: partial(self._set_up, harness)}

    def measure(self, harness: Harness) -> Result:
        try:
            with harness.shared[self] as worker:
                return (
                    Result(self, failure=error)
                    if (error := harness.errors.get(self))
                    else worker.call(self.run, timeout=120)
                )
        except WorkerError as error:
            return Result(self, failure=str(error))

    def start(self) -> None:
        if self.model == _PLAIN:
            _sessions.append(PlainSession(plain_decoder.Sizes(), self.batch, self.cached))
        else:
            _sessions.append(Session(_CONFIGS[self.model], "fp8" in self.model))
            _sessions[-1].start(self.batch, self.cached, new_tokens=2 + PROFILED_TOKENS)

    def run(self) -> Result:
        session = _sessions[-1]
        floor, launches = session.floor_us(self.batch, self.cached), session.step_launches(self.batch, self.cached)
        kernels = profiling.by_kernel(launches, PROFILED_TOKENS)
        microseconds = sum(kernel["microseconds"] for kernel in kernels)
        figures = {"floor_us": floor, "percent_of_floor": 100 * microseconds / floor}
        figures["launches_a_layer"] = launches_a_layer(launches[-len(launches) // PROFILED_TOKENS :])
        columns = {name: {OURS: value} for name, value in figures.items()}
        return Result(self, {OURS: microseconds}, figures=columns, details={"kernels": kernels})

    def _set_up(self, harness: Harness) -> None:
        worker = harness.shared[self] = harness.start(forced_kernels() | {"TORCHINDUCTOR_COMPILE_THREADS": "2"})
        worker.call(self.start, timeout=harness.deadline - time.monotonic())


class LargeStep(Step):
    """It has a round of its own, since the card cannot hold every model at once."""

    kind = "large step"


def launches_a_layer(step: Sequence[profiling.Launch]) -> float:
    """Returns the mean number of launches from one layer's attention to the next one's."""
    places = [
        place for place, launch in enumerate(step) if "decode" in launch.kernel and "cutlass_ops" in launch.kernel
    ]
    return (places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else len(step)


_GOALS = {  # in % of the floor, and in launches
    Step("llama_1b"): (127, 6),
    Step(_PLAIN): (None, 6),
    Step("gemma3_4b"): (127, 7),
    Step("qwen3_4b"): (120, 6),
    Step("qwen3_30b_a3b"): (135, 8),
    Step("moonlight_16b", cached=32768): (160, None),
    LargeStep("gpt_oss_20b"): (125, 8),
    LargeStep("llama_8b_fp8"): (116, 6),
    LargeStep("llama_8b", 16): (115, 7),
}
SUITE = Suite(
    "step",
    f"The GPU's time for a decode step after {PROMPT} tokens, beside its floor",
    [
        Target(f"{case.name}: {label}", [case], figure=figure, at_most=goal)
        for case, goals in _GOALS.items()
        for label, figure, goal in zip(
            ("% of the floor", "launches"), ("percent_of_floor", "launches_a_layer"), goals, strict=True
        )
        if goal
    ],
)
