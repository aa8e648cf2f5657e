"""The models, and their inference steps on a static cache."""

from typing import Any

import torch
from torch import Tensor

from cutlass_ops.bench.workload import Setup, Workload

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


class Decoder(Workload):
    """A step takes one token for each sequence, in a CUDA graph."""

    mode: str | None = "reduce-overhead"
    steps_a_round = 32

    def __init__(self, setup: Setup, variant: str, queries: int = 1) -> None:
        import transformers

        super().__init__(setup, variant)
        config = self._model.config
        self._tokens = self._random_tokens(queries)
        self._positions = torch.zeros_like(self._tokens)
        self._mask = torch.ones(setup.batch, setup.capacity, dtype=torch.int64, device=setup.device)
        self._cache = transformers.StaticCache(config, setup.capacity)
        self._cache.early_initialization(
            setup.batch, config.num_key_value_heads, config.head_dim, self._model.dtype, torch.device(setup.device)
        )
        self._refill()

    def logits(self, filled: int) -> Tensor:
        """The result of the step that fills the cache to this length, a row for each token."""
        self._refill()
        self._rewind(filled, steps=1)
        return self._step().flatten(0, 1).to("cpu", torch.float32, copy=True)

    def outputs(self, filled: int) -> Tensor:
        return self.logits(filled)

    def park(self) -> None:
        super().park()
        for cache in self._keys_and_values():
            cache.untyped_storage().resize_(0)

    def wake(self) -> None:
        super().wake()
        for cache in self._keys_and_values():
            cache.untyped_storage().resize_(cache.nbytes)
        self._refill()

    def _step(self) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        inputs = dict(input_ids=self._tokens, position_ids=self._positions, attention_mask=self._mask)
        return self._forward(**inputs, past_key_values=self._cache, use_cache=True).logits

    def _keys_and_values(self) -> list[Tensor]:
        return [cache for layer in self._cache.layers for cache in (layer.keys, layer.values)]

    def _refill(self) -> None:
        """Random values in the unused slots too, so that a kernel which reads them gives other logits."""
        torch.manual_seed(2)
        for cache in self._keys_and_values():
            cache.copy_(torch.randn_like(cache, dtype=torch.bfloat16))

    def _rewind(self, filled: int, steps: int) -> None:
        slots = torch.arange(self._setup.capacity, device=self._setup.device)
        self._positions.copy_(slots[filled - self._positions.shape[1] : filled])
        self._mask.copy_(slots < filled)
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(filled - steps)


class Prefiller(Decoder):
    """A step takes a prompt as long as the cache, without a CUDA graph."""

    mode = None
    steps_a_round = 8
    slots_a_token = 1

    def __init__(self, setup: Setup, variant: str) -> None:
        super().__init__(setup, variant, queries=setup.capacity // self.slots_a_token)

    def _step(self) -> Tensor:
        for layer in self._cache.layers:
            layer.cumulative_length.zero_()
        return super()._step()


class PaddedPrefiller(Prefiller):
    """The prompt takes a quarter of the cache. Its last `filled` tokens are real, and those before are padding."""

    slots_a_token = 4

    def outputs(self, filled: int) -> Tensor:
        """What a padding token gets differs from one attention kernel to the next, and means nothing."""
        return self.logits(filled).unflatten(0, self._tokens.shape)[:, -filled:].flatten(0, 1)

    def _rewind(self, filled: int, steps: int) -> None:
        width = self._tokens.shape[1]
        positions = torch.arange(self._setup.capacity, device=self._setup.device) - (width - filled)
        self._positions.copy_(positions[:width].clamp(min=0))
        self._mask.copy_((positions >= 0) & (positions < filled))
