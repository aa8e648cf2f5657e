"""One decode step of a whole model, against stock torch.compile.

`stock_gqa` is stock without transformers' `repeat_kv` copy, which tells that part of our gain from the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_ops.bench.cases import OURS, Suite, Target
from cutlass_ops.bench.decoder import MODELS, Decoder
from cutlass_ops.bench.model_runner import run_models
from cutlass_ops.bench.team import COMPILED_AGAIN, COST_TARGETS, ModelCase
from cutlass_ops.bench.workload import STOCK, STOCK_GQA, Setup

CAPACITY = 8192
_MOST_BYTES_A_MICROSECOND = 6e6  # more than a card writes, its L2 included


@dataclass(frozen=True)
class Step(ModelCase):
    model: str
    weights: str
    batch: int
    filled: int

    workload = Decoder

    @property
    def setup(self) -> Setup:
        return Setup(MODELS[self.model], self.weights, self.batch, CAPACITY)

    @property
    def length(self) -> int:
        return self.filled

    @property
    def variants(self) -> Sequence[str]:
        return (OURS, STOCK, STOCK_GQA) if (self.model, self.weights) == ("llama", "bf16") else (OURS, STOCK)

    @property
    def checks_warm_start(self) -> bool:
        return self.batch == 1

    @property
    def needs_our_kernels(self) -> bool:
        return True

    @property
    def shortest_kv_copy(self) -> float:
        config = self.setup.config
        width = config["num_attention_heads"] * config["head_dim"] if "head_dim" in config else config["hidden_size"]
        return 2 * self.batch * CAPACITY * width / _MOST_BYTES_A_MICROSECOND


SUITE = Suite(
    "model",
    f"A decode step of four layers with a static cache of {CAPACITY} slots, against stock torch.compile",
    run_models,
    [
        Step("llama", weights, batch, filled)
        for weights in ("bf16", "fp8")
        for batch in (1, 16)
        for filled in (2048, CAPACITY)
    ]
    + [Step("qwen3_moe", "bf16", batch, 2048) for batch in (1, 16)],
    [
        Target("Llama bf16, batch 1", Step("llama", "bf16", 1, 2048).__eq__, 1.6),
        Target("Llama bf16, batch 16", Step("llama", "bf16", 16, 2048).__eq__, 6.0),
        Target("Llama FP8, batch 1", Step("llama", "fp8", 1, 2048).__eq__, 2.2),
        Target("Llama FP8, batch 16", Step("llama", "fp8", 16, 2048).__eq__, 9.0),
        Target("Qwen3-MoE bf16, batch 1", Step("qwen3_moe", "bf16", 1, 2048).__eq__, 2.0),
        Target("Qwen3-MoE bf16, batch 16", Step("qwen3_moe", "bf16", 16, 2048).__eq__, 5.3),
        Target("all with a full cache", lambda case: case.filled == CAPACITY),
        Target("Llama bf16, over stock without its copy", lambda case: STOCK_GQA in case.variants, versus=STOCK_GQA),
        *COST_TARGETS,
        Target("compiled again at a warm start", lambda case: case.checks_warm_start, figure=COMPILED_AGAIN, at_most=0),
    ],
)
