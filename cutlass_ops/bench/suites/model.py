"""A few layers of a model against stock torch.compile: a decode step, a prompt's prefill, and an FP8 training step."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from cutlass_ops.bench import diffusion, profiling, workloads
from cutlass_ops.bench.cases import OURS, Result, Suite, Target
from cutlass_ops.bench.harness import Harness
from cutlass_ops.bench.model_case import COLD, PEAK, RECOMPILED, ModelCase, Sample, Summary
from cutlass_ops.bench.profiling import PROFILED_STEPS
from cutlass_ops.bench.workloads import MODELS, STOCK, STOCK_GQA, Setup, Workload

_CAPACITY, _PREFILL_LAYERS = 8192, 2
_MOST_BYTES_A_MICROSECOND = 6e6  # more than a card writes, its L2 included


@dataclass(frozen=True)
class StepCase(ModelCase):
    model: str
    weights: str

    step: ClassVar[type[workloads.Step]]

    def workload(self, variant: str) -> Callable[[], Workload]:
        return partial(self.step, self.setup, variant)

    def shortest_kv_copy(self) -> float:
        """Returns the microseconds from which a pointwise kernel counts as a copy of the cache."""
        return math.inf

    def summarize(self, samples: Sequence[Sample], profile: Any) -> Summary:
        wall, host = (1e6 * statistics.median(sample[part] for sample in samples) for part in ("whole", "host"))
        if not profile:
            return wall, {}, {"host_microseconds": host}
        timeline = profiling.last_step(profile, PROFILED_STEPS, self.shortest_kv_copy())
        kinds = profiling.by_kind(profile, PROFILED_STEPS, wall, self.shortest_kv_copy())
        details = dict(host_microseconds=host, kernels=profiling.by_kernel(profile, PROFILED_STEPS), timeline=timeline)
        return wall, kinds | {"launches": len(timeline)}, details


@dataclass(frozen=True)
class DecodeStep(StepCase):
    batch: int
    filled: int

    step = workloads.Decoder

    @property
    def setup(self) -> Setup:
        return Setup(MODELS[self.model], self.weights, self.batch, _CAPACITY)

    def length(self) -> int:
        return self.filled

    def variants(self) -> Sequence[str]:
        return (OURS, STOCK, STOCK_GQA) if (self.model, self.weights) == ("llama", "bf16") else (OURS, STOCK)

    def checks_warm_start(self) -> bool:
        return self.batch == 1

    def shortest_kv_copy(self) -> float:
        config = self.setup.config
        width = config["num_attention_heads"] * config["head_dim"] if "head_dim" in config else config["hidden_size"]
        return 2 * self.batch * _CAPACITY * width / _MOST_BYTES_A_MICROSECOND

    def measure(self, harness: Harness) -> Result:
        result = super().measure(harness)
        if not (result.failure or result.details["first_step"][OURS]["our_kernels_built"]):
            result.failure = "no kernel of ours ran"
        if not result.failure and STOCK_GQA in (us := result.microseconds) and us[OURS] < us[STOCK]:
            result.note += f"; the copy is {(us[STOCK] - us[STOCK_GQA]) / (us[STOCK] - us[OURS]):.0%} of the gain"
        return result


@dataclass(frozen=True)
class Prefill(StepCase):
    tokens: int

    label = "prefill"
    step: ClassVar[type[workloads.Step]] = workloads.Prefiller

    @property
    def setup(self) -> Setup:
        return Setup(MODELS[self.model] | {"num_hidden_layers": _PREFILL_LAYERS}, self.weights, 1, self.tokens)


class Training(Prefill):
    label = "training"
    step = workloads.Trainer


@dataclass(frozen=True)
class PaddedPrefill(Prefill):
    padding: int

    label = "roomy_cache"
    step = workloads.PaddedPrefiller

    @property
    def setup(self) -> Setup:
        return replace(super().setup, capacity=self.tokens * workloads.PaddedPrefiller.slots_a_token)

    def length(self) -> int:
        return self.tokens - self.padding


class Diffusion(Prefill):
    label = "diffusion"
    step = diffusion.Denoiser

    @property
    def setup(self) -> Setup:
        return Setup(diffusion.FLUX, self.weights, 1, self.tokens)


def _with_costs(targets: list[Target]) -> list[Target]:
    cases = list(dict.fromkeys(case for target in targets for case in target.cases))
    peak, cold = "peak memory, the worst case", "cold compile time, the worst case"
    return [*targets, Target(peak, cases, 1.0, figure=PEAK), Target(cold, cases, figure=COLD)]


_STEPS = [DecodeStep("llama", w, batch, n) for w in ("bf16", "fp8") for batch in (1, 16) for n in (2048, _CAPACITY)]
_STEPS += [DecodeStep("qwen3_moe", "bf16", batch, 2048) for batch in (1, 16)]
_DECODE_TARGETS = [
    Target("Llama bf16, batch 1", [DecodeStep("llama", "bf16", 1, 2048)], 1.6),
    Target("Llama bf16, batch 16", [DecodeStep("llama", "bf16", 16, 2048)], 6.0),
    Target("Llama FP8, batch 1", [DecodeStep("llama", "fp8", 1, 2048)], 2.2),
    Target("Llama FP8, batch 16", [DecodeStep("llama", "fp8", 16, 2048)], 9.0),
    Target("Qwen3-MoE bf16, batch 1", [DecodeStep("qwen3_moe", "bf16", 1, 2048)], 2.0),
    Target("Qwen3-MoE bf16, batch 16", [DecodeStep("qwen3_moe", "bf16", 16, 2048)], 5.3),
    Target("all with a full cache", [case for case in _STEPS if case.filled == _CAPACITY]),
    Target("Llama bf16, over stock without its copy", _STEPS[:4], versus=STOCK_GQA),
]
_WARM = Target("compiled again at a warm start", [x for x in _STEPS if x.batch == 1], figure=RECOMPILED, at_most=0)
DECODE = Suite(
    "model",
    f"A decode step of four layers with a static cache of {_CAPACITY} slots, against stock torch.compile",
    [*_with_costs(_DECODE_TARGETS), _WARM],
    _STEPS,
)

_PREFILL_TARGETS = [
    Target("Llama bf16 prefill", [Prefill("llama", "bf16", 2048)], 0.97),
    Target("Llama bf16 prefill into 8192 slots, left-padded", [PaddedPrefill("llama", "bf16", 2048, 256)], 1.15),
    Target("Llama bf16 prefill into 8192 slots, unpadded", [PaddedPrefill("llama", "bf16", 2048, 0)], 0.97),
    Target("Llama FP8 prefill", [Prefill("llama", "fp8", 2048)], 0.97),
    Target("Qwen3-MoE bf16 prefill", [Prefill("qwen3_moe", "bf16", 2048)], 0.97),
    Target("Llama FP8 training step", [Training("llama", "fp8", 2048)], 1.3),
    Target("Flux-style blocks in FP8", [Diffusion("flux", "fp8", 4608)], 1.2),
]
PREFILL = Suite(
    "prefill",
    f"A prefill, a training step and a diffusion step of {_PREFILL_LAYERS} layers, against stock torch.compile",
    _with_costs(_PREFILL_TARGETS),
)
