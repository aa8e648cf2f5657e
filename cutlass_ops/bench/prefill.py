"""The steps that are limited by arithmetic, a prompt's prefill and FP8 training, against stock torch.compile."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from cutlass_ops.bench.cases import Suite, Target
from cutlass_ops.bench.decoder import MODELS, PaddedPrefiller, Prefiller
from cutlass_ops.bench.model_runner import run_models
from cutlass_ops.bench.team import COST_TARGETS, ModelCase
from cutlass_ops.bench.training import Trainer
from cutlass_ops.bench.workload import Setup, Workload

LAYERS = 2
NO_SLOWER = 0.97


@dataclass(frozen=True)
class Prefill(ModelCase):
    model: str
    weights: str
    tokens: int

    label = "prefill"
    workload: ClassVar[type[Workload]] = Prefiller

    @property
    def setup(self) -> Setup:
        return Setup(MODELS[self.model] | {"num_hidden_layers": LAYERS}, self.weights, 1, self.tokens)


@dataclass(frozen=True)
class Training(Prefill):
    label = "training"
    workload = Trainer


@dataclass(frozen=True)
class PaddedPrefill(Prefill):
    """Only the mask's values depend on the padding, so one compiled model serves every amount."""

    padding: int

    label = "roomy_cache"
    workload = PaddedPrefiller

    @property
    def setup(self) -> Setup:
        return dataclasses.replace(super().setup, capacity=self.tokens * PaddedPrefiller.slots_a_token)

    @property
    def length(self) -> int:
        return self.tokens - self.padding


LEFT_PADDED = PaddedPrefill("llama", "bf16", 2048, 256)
CASES: dict[str, ModelCase] = {
    "Llama bf16 prefill": Prefill("llama", "bf16", 2048),
    "Llama bf16 prefill into 8192 slots, left-padded": LEFT_PADDED,
    "Llama bf16 prefill into 8192 slots, unpadded": PaddedPrefill("llama", "bf16", 2048, 0),
    "Llama FP8 prefill": Prefill("llama", "fp8", 2048),
    "Qwen3-MoE bf16 prefill": Prefill("qwen3_moe", "bf16", 2048),
    "Llama FP8 training step": Training("llama", "fp8", 2048),
}
GOALS: dict[ModelCase, float] = {LEFT_PADDED: 1.15}

SUITE = Suite(
    "prefill",
    f"A prefill and a training step of {LAYERS} layers, against stock torch.compile",
    run_models,
    list(CASES.values()),
    [
        *(Target(label, (case,).__contains__, GOALS.get(case, NO_SLOWER)) for label, case in CASES.items()),
        *COST_TARGETS,
    ],
)
