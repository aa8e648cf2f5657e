"""`generate()` from end to end on a whole Llama-3-8B, against stock's default call and its compiled one."""

from dataclasses import dataclass

from cutlass_ops.bench.cases import OURS, Suite, Target
from cutlass_ops.bench.decoder import MODELS
from cutlass_ops.bench.generate_runner import run_generations
from cutlass_ops.bench.generate_team import FIRST_TOKEN, LATER_TOKEN, STOCK_COMPILED, GenerationCase
from cutlass_ops.bench.generator import Recipe
from cutlass_ops.bench.team import COLD, PEAK
from cutlass_ops.bench.workload import STOCK, Setup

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
class Generate(GenerationCase):
    weights: str
    batch: int

    label = "generate"
    new_tokens = NEW_TOKENS
    recipes = RECIPES

    @property
    def setup(self) -> Setup:
        return Setup(LLAMA, self.weights, self.batch, PROMPT + self.new_tokens)


BF16, FP8 = Generate("bf16", 16), Generate("fp8", 1)

SUITE = Suite(
    "generate",
    f"generate() on Llama-3-8B, {NEW_TOKENS} tokens after {PROMPT}, against the faster of stock's two ways",
    run_generations,
    [BF16, FP8],
    [
        target
        for name, case, goal in (("bf16, batch 16", BF16, 2.0), ("FP8, batch 1", FP8, 1.8))
        for target in (
            Target(f"{name}: tokens a second", case.__eq__, goal),
            Target(f"{name}: decoding alone", case.__eq__, figure=LATER_TOKEN),
            Target(f"{name}: time to first token", case.__eq__, 1.0, figure=FIRST_TOKEN),
            Target(f"{name}: peak memory", case.__eq__, 1.0, figure=PEAK),
            Target(f"{name}: cold time", case.__eq__, figure=COLD),
        )
    ],
)
