"""A transformers model with random weights and a static cache, ready to take decode steps."""

import collections
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.router import pin_routing

# Keywords for `transformers.AutoConfig.for_model`.
MODELS: dict[str, dict[str, Any]] = {
    "llama": dict(  # four layers of Llama-3-8B
        model_type="llama", num_hidden_layers=4, hidden_size=4096, intermediate_size=14336, num_attention_heads=32,
        num_key_value_heads=8, vocab_size=1024, max_position_embeddings=8192,
    ),
    "qwen3_moe": dict(  # four layers of Qwen3-30B-A3B
        model_type="qwen3_moe", num_hidden_layers=4, hidden_size=2048, moe_intermediate_size=768, num_experts=128,
        num_experts_per_tok=8, num_attention_heads=32, num_key_value_heads=4, head_dim=128, vocab_size=1024,
        max_position_embeddings=8192,
    ),
}  # fmt: skip

STOCK, STOCK_GQA = "stock", "stock_gqa"
STEPS_A_ROUND = 32


@dataclass(frozen=True)
class Setup:
    """Everything that needs a compile of its own. The same setup gives the same weights and cache in any process."""

    config: dict[str, Any]
    weights: str  # "bf16" or "fp8"
    batch: int
    capacity: int
    device: str = "cuda"


class Decoder:
    """`variant` is "ours", "stock", "stock_gqa" (no `repeat_kv`), or "float32" (eager, never quantized)."""

    def __init__(self, setup: Setup, variant: str) -> None:
        import transformers

        self._device = setup.device
        self._model = _make_model(setup, variant)
        config = self._model.config
        torch.manual_seed(1)
        self._tokens = torch.randint(config.vocab_size, (setup.batch, 1), device=setup.device)
        self._positions = torch.zeros_like(self._tokens)
        self._mask = torch.ones(setup.batch, setup.capacity, dtype=torch.int64, device=setup.device)
        self._cache = transformers.StaticCache(config, setup.capacity)
        shape = (setup.batch, config.num_key_value_heads, setup.capacity, config.head_dim)
        self._cache.early_initialization(*shape[:2], shape[3], self._model.dtype, torch.device(setup.device))
        self._forward: Callable[..., Any] = self._model.forward
        if variant != "float32":
            backend = "inductor" if variant in (STOCK, STOCK_GQA) else "cutlass_ops"
            self._forward = torch.compile(self._forward, backend=backend, mode="reduce-overhead", fullgraph=True)
        self._refill()

    def logits(self, filled: int) -> Tensor:
        """The result of the step that fills the cache to this length."""
        self._refill()
        self._rewind(filled, steps=1)
        return self._step()[:, 0].to("cpu", torch.float32, copy=True)

    def time_steps(self, filled: int) -> tuple[float, float]:
        """Microseconds a step, on the wall clock and for the host's part alone, over the steps up to this length."""
        self._rewind(filled, STEPS_A_ROUND + 1)
        self._step()  # Wakes the card.
        self._synchronize()
        start = time.perf_counter()
        for _ in range(STEPS_A_ROUND):
            self._step()
        launched = time.perf_counter()
        self._synchronize()
        return (time.perf_counter() - start) * 1e6 / STEPS_A_ROUND, (launched - start) * 1e6 / STEPS_A_ROUND

    def profile(self, filled: int, steps: int = 8) -> list[dict[str, Any]]:
        """Each GPU kernel's launches and microseconds a step, the largest first. Later steps are slower for it."""
        self._rewind(filled, steps)
        with torch.profiler.profile(activities=list(torch.profiler.supported_activities())) as profile:
            for _ in range(steps):
                self._step()
            self._synchronize()
        durations = collections.defaultdict(list)
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
                durations[event.name].append(event.time_range.elapsed_us())
        by_total = sorted(durations.items(), key=lambda item: -sum(item[1]))
        return [{"kernel": name, "launches": len(us) / steps, "microseconds": sum(us) / steps} for name, us in by_total]

    def _step(self) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        inputs = dict(input_ids=self._tokens, position_ids=self._positions, attention_mask=self._mask)
        return self._forward(**inputs, past_key_values=self._cache, use_cache=True).logits

    def _refill(self) -> None:
        """Random values in the unused slots too, so that a kernel which reads them gives other logits."""
        torch.manual_seed(2)
        for layer in self._cache.layers:
            for cache in (layer.keys, layer.values):
                cache.copy_(torch.randn_like(cache, dtype=torch.bfloat16))

    def _rewind(self, filled: int, steps: int) -> None:
        self._positions.fill_(filled - 1)
        self._mask.copy_(torch.arange(self._mask.shape[1], device=self._device) < filled)
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(filled - steps)

    def _synchronize(self) -> None:
        torch.get_device_module(self._device).synchronize()


def _make_model(setup: Setup, variant: str) -> Any:
    import transformers

    attention = "sdpa"
    if variant == STOCK_GQA:
        attention = "grouped_query"
        transformers.AttentionInterface.register(attention, _sdpa_without_repeat_kv)
        transformers.AttentionMaskInterface.register(attention, transformers.AttentionMaskInterface()["sdpa"])
    torch.manual_seed(0)
    with torch.device(setup.device):
        config = transformers.AutoConfig.for_model(**setup.config)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    model.eval().requires_grad_(False)
    if "num_experts" in setup.config:
        model.set_experts_implementation("eager" if variant == "float32" else "grouped_mm")
        pin_routing(model)
    if variant == "float32":
        return model.float()
    if setup.weights == "fp8":
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

        quantize_(model.model.layers, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
        torch.set_float32_matmul_precision("highest")  # torchao turns TF32 on, which would blur the rotary angles.
    return model


def _sdpa_without_repeat_kv(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    out = F.scaled_dot_product_attention(q, k, v, attention_mask, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None
