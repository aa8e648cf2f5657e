"""`generate()` from end to end on a whole Llama-3-8B, against stock's default call and its compiled one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass_ops.bench import profiling
from cutlass_ops.bench.cases import OURS, Suite, Target
from cutlass_ops.bench.generator import Float32, Generator, Recipe
from cutlass_ops.bench.model_case import COLD, PEAK, ModelCase, Sample, Summary
from cutlass_ops.bench.workloads import FLOAT32, MODELS, STOCK, Setup, Workload

STOCK_COMPILED, FIRST_TOKEN, LATER_TOKEN = "stock_compiled", "first_token_ms", "later_token_us"
_KERNELS_SHOWN = 30
PROMPT, NEW_TOKENS = 2048, 128
LLAMA = MODELS["llama"] | dict(
    num_hidden_layers=32, vocab_size=128256, rope_theta=500000.0, rms_norm_eps=1e-5, eos_token_id=None
)
# Measured in this order. Another way to use our ops is one more entry, whose name starts with "ours".
RECIPES = {
    OURS: Recipe("cutlass_ops", static_cache=True, is_ours=True, compile_prefill=True, compile_decode=True),
    STOCK_COMPILED: Recipe(static_cache=True),
    STOCK: Recipe(),
    "ours_eager": Recipe("cutlass_ops", is_ours=True),
}


@dataclass(frozen=True)
class Generate(ModelCase):
    weights: str
    batch: int

    kind = label = "generate"
    baselines, rounds, enough_seconds, interleaved = (STOCK, STOCK_COMPILED), 3, 5, False

    @property
    def setup(self) -> Setup:
        return Setup(LLAMA, self.weights, self.batch, PROMPT + NEW_TOKENS)

    def length(self) -> int:
        return NEW_TOKENS

    def variants(self) -> Sequence[str]:
        return list(RECIPES)

    def compiles(self, variant: str) -> bool:
        return RECIPES[variant].static_cache

    def workload(self, variant: str) -> Callable[[], Workload]:
        if variant == FLOAT32:
            return partial(Float32, self.setup, NEW_TOKENS)
        return partial(Generator, self.setup, NEW_TOKENS, RECIPES[variant])

    def summarize(self, samples: Sequence[Sample], profile: Any) -> Summary:
        call = min(samples, key=lambda sample: sample["whole"])
        step = (call["whole"] - call["first_token"]) / (NEW_TOKENS - 1)
        figures = {"tokens_a_second": self.batch * NEW_TOKENS / call["whole"], "decoding_alone": self.batch / step}
        figures |= {FIRST_TOKEN: 1e3 * call["first_token"], LATER_TOKEN: 1e6 * step}
        figures |= {PEAK: call["peak_bytes"] / 2**20} if "peak_bytes" in call else {}
        seconds = {"prefill": call["first_token"], "decode": call["median_step"]}
        phases = {
            phase: {
                "by_kind": profiling.by_kind(seen["launches"], seen["steps"], 1e6 * seconds[phase], math.inf),
                "kernels": profiling.by_kernel(seen["launches"], seen["steps"])[:_KERNELS_SHOWN],
                "host": seen["host"],
            }
            for phase, seen in (profile or {}).items()
        }
        return 1e6 * call["whole"], figures, {"calls": samples, "profile": phases}


SUITE = Suite(
    "generate",
    f"generate() on Llama-3-8B, {NEW_TOKENS} tokens after {PROMPT}, against the faster of stock's two ways",
    [
        target
        for name, case, goal in (
            ("bf16, batch 16", Generate("bf16", 16), 2.0),
            ("FP8, batch 1", Generate("fp8", 1), 1.8),
        )
        for target in (
            Target(f"{name}: tokens a second", [case], goal),
            Target(f"{name}: decoding alone", [case], figure=LATER_TOKEN),
            Target(f"{name}: time to first token", [case], 1.0, figure=FIRST_TOKEN),
            Target(f"{name}: peak memory", [case], 1.0, figure=PEAK),
            Target(f"{name}: cold time", [case], figure=COLD),
        )
    ],
)
