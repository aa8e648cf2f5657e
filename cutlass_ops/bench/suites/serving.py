"""Many requests through transformers' `generate_batch`, after `optimize` and in each of stock's settings."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.suites.chat import NEW_TOKENS, Session
from cutlass_ops.bench.suites.generate import LLAMA
from cutlass_ops.utils.worker import WorkerError

STOCKS: dict[str, tuple[str, dict[str, Any]]] = {  # an attention, and the batching's settings
    "sdpa": ("sdpa", {}),
    "sdpa_graphs": ("sdpa", {"use_cuda_graph": True}),
    "flash_2": ("flash_attention_2", {}),
    "flash_3": ("flash_attention_3", {}),
}
_SECONDS_A_VARIANT = 900
_ENOUGH_SECONDS = 60  # Stock compiles nothing, so a call as long as this is not repeated.


@dataclass(frozen=True)
class Serving(Case):
    requests: int
    shortest: int
    longest: int

    kind = label = "serving"

    def prompts(self, vocabulary: int) -> list[list[int]]:
        draw = random.Random(0)
        lengths = [draw.randint(self.shortest, self.longest) for _ in range(self.requests)]
        return [draw.choices(range(vocabulary), k=length) for length in lengths]

    def measure(self, harness: Harness) -> Result:
        """Each variant has a process of its own, as its cache takes all the memory that is free."""
        result = Result(self)
        for variant in (OURS,) if harness.options.ours_only else (OURS, *STOCKS):
            with harness.start(forced_kernels() if variant == OURS else {"CUTLASS_OPS_ROUTE": "never"}) as worker:
                try:
                    result.microseconds[variant] = 1e6 * worker.call(self.seconds, variant, timeout=_SECONDS_A_VARIANT)
                except WorkerError as error:
                    if variant == OURS:
                        return Result(self, failure=str(error))
                    result.left_out[variant] = str(error)
        result.baselines = [name for name in STOCKS if name in result.microseconds]
        tokens = 1e6 * self.requests * NEW_TOKENS
        result.figures["tokens_a_second"] = {name: tokens / us for name, us in result.microseconds.items()}
        return result

    def seconds(self, variant: str, config: Mapping[str, Any] = LLAMA, device: str = "cuda", **batching: Any) -> float:
        """Returns the time of the faster of two calls."""
        from cutlass_ops import hf

        model = Session(config, is_fp8=False, device=device).model
        if variant != OURS:
            model.set_attn_implementation(STOCKS[variant][0])
            batching |= STOCKS[variant][1]
        elif (summary := hf.optimize(model)).off:
            raise RuntimeError(f"optimize left a part as it was:\n{summary}")
        prompts = self.prompts(config["vocab_size"])
        first = _serve(model, prompts, batching)
        return first if variant != OURS and first > _ENOUGH_SECONDS else min(first, _serve(model, prompts, batching))


def _serve(model: Any, prompts: Sequence[Sequence[int]], batching: Mapping[str, Any]) -> float:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    answers = model.generate_batch(prompts, greedy, ContinuousBatchingConfig(**batching), progress_bar=False).values()
    seconds = time.perf_counter() - start
    if (whole := sum(len(answer.generated_tokens) == NEW_TOKENS for answer in answers)) != len(prompts):
        cause = next((f": {answer.error}" for answer in answers if answer.error), "")
        raise RuntimeError(f"{whole} of {len(prompts)} requests got their {NEW_TOKENS} tokens{cause}")
    return seconds


SUITE = Suite(
    "serving",
    f"generate_batch on Llama-3-8B in bf16, with {NEW_TOKENS} new tokens a request, against stock's fastest setting",
    [Target("256 requests", [Serving(256, 100, 2000)], 2.0)],
)
