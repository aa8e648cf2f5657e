"""transformers models with random weights, and steps of work on them that can be checked, timed and profiled."""

import abc
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.baselines import MAX_AUTOTUNE
from cutlass_ops.bench.profiling import PROFILED_STEPS, Launch, gpu_launches, new_profiler

STOCK, STOCK_GQA, FLOAT32 = "stock", "stock_gqa", "float32"
_AUTOTUNED = {"reduce-overhead": "max-autotune", None: "max-autotune-no-cudagraphs"}
_SAMPLES_A_GRADIENT = 2**15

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


@dataclasses.dataclass(frozen=True)
class Setup:
    """Everything that needs a compile of its own. The same setup gives the same weights and inputs in any process."""

    config: dict[str, Any]  # keywords for `transformers.AutoConfig.for_model`
    weights: str  # "bf16" or "fp8"
    batch: int
    capacity: int
    device: str = "cuda"

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()


class Workload(abc.ABC):
    """A model in a process of its own. The float32 reference needs only `outputs`.

    A variant is asked, in this order, for `outputs` (its warm-up), `park`, `wake`, `peak_bytes`, `outputs`, `time` and
    `profile`. All but `park` take the case's length. `Step` shows what each returns.
    """

    @abc.abstractmethod
    def outputs(self, length: int) -> Tensor:
        """Returns what the work computes, as rows of float32 on the CPU."""


class Step(Workload):
    """A compiled forward pass, after which the model has seen `length` tokens.

    `variant` is "ours", "stock", "stock_gqa" (no `repeat_kv`), "max_autotune", or "float32" (eager, unquantized).
    """

    mode: str | None = None
    steps_a_round = 8

    def __init__(self, setup: Setup, variant: str) -> None:
        self._setup, self._variant = setup, variant
        self._model = self._make_model()
        self._forward: Callable[..., Any] = self._model.forward
        if variant != FLOAT32:
            backend = "inductor" if variant in (STOCK, STOCK_GQA, MAX_AUTOTUNE) else "cutlass_ops"
            mode = _AUTOTUNED[self.mode] if variant == MAX_AUTOTUNE else self.mode
            self._forward = torch.compile(self._forward, backend=backend, mode=mode, fullgraph=True)

    @abc.abstractmethod
    def _step(self) -> object: ...

    @abc.abstractmethod
    def _rewind(self, length: int, steps: int) -> None:
        """Prepares for so many steps."""

    def time(self, length: int) -> dict[str, float]:
        """Returns the seconds of a step, on the wall clock and for the host's part alone."""
        steps = self.steps_a_round
        self._rewind(length, steps + 1)
        self._step()  # Wakes the card.
        self._setup.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self._step()
        launched = time.perf_counter()
        self._setup.synchronize()
        return {"whole": (time.perf_counter() - start) / steps, "host": (launched - start) / steps}

    def peak_bytes(self, length: int) -> int | None:
        """Returns the most that tensors hold during a step, weights included. None on a CPU.

        A CUDA graph allocates only while it is recorded, so this must be the second step of all.
        """
        if self._setup.device == "cpu":
            return None
        self._rewind(length, steps=1)
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        self._step()
        # What was asked for: the size of the blocks that were handed out depends on earlier allocations.
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    def profile(self, length: int) -> list[Launch]:
        """Returns what the GPU ran in `PROFILED_STEPS` steps, in order."""
        self._rewind(length, PROFILED_STEPS)
        self._setup.synchronize()
        with new_profiler() as profiler:
            for _ in range(PROFILED_STEPS):
                self._step()
            self._setup.synchronize()
        return gpu_launches(profiler)

    def park(self) -> None:
        """Gives the weights' memory back. The tensors stay the same objects, so the compiled code still fits them."""
        for storage in _storages(self._model):
            storage.resize_(0)

    def wake(self, length: int) -> None:
        for storage, fresh in zip(_storages(self._model), _storages(self._make_model()), strict=True):
            storage.resize_(fresh.nbytes())
            storage.copy_(fresh)
            fresh.resize_(0)
        release_memory()

    def _make_model(self) -> Any:
        import transformers

        attention = "sdpa"
        if self._variant == STOCK_GQA:
            attention = "grouped_query"
            transformers.AttentionInterface.register(attention, _sdpa_without_repeat_kv)
            transformers.AttentionMaskInterface.register(attention, transformers.AttentionMaskInterface()["sdpa"])
        torch.manual_seed(0)
        with torch.device(self._setup.device):
            config = transformers.AutoConfig.for_model(**self._setup.config)
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation=attention
            )
        model.eval().requires_grad_(False)
        if "num_experts" in self._setup.config:
            model.set_experts_implementation("eager" if self._variant == FLOAT32 else "grouped_mm")
            pin_routing(model)
        if self._variant == FLOAT32:
            model.float()
            release_memory()
        elif self._setup.weights == "fp8":
            self._to_fp8(model.model.layers)
        return model

    def _to_fp8(self, layers: torch.nn.Module) -> None:
        to_fp8(layers)

    def _random_tokens(self, length: int) -> Tensor:
        torch.manual_seed(1)
        return torch.randint(self._model.config.vocab_size, (self._setup.batch, length), device=self._setup.device)


class Decoder(Step):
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

    def outputs(self, length: int) -> Tensor:
        """Returns the logits of the step that fills the cache to this length, a row for each token."""
        self._refill()
        self._rewind(length, steps=1)
        return self._step().flatten(0, 1).to("cpu", torch.float32, copy=True)

    def park(self) -> None:
        super().park()
        for cache in self._keys_and_values():
            cache.untyped_storage().resize_(0)

    def wake(self, length: int) -> None:
        super().wake(length)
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
        """Fills the unused slots with random values too, so that a kernel which reads them gives other logits."""
        torch.manual_seed(2)
        for cache in self._keys_and_values():
            cache.copy_(torch.randn_like(cache, dtype=torch.bfloat16))

    def _rewind(self, length: int, steps: int) -> None:
        slots = torch.arange(self._setup.capacity, device=self._setup.device)
        self._positions.copy_(slots[length - self._positions.shape[1] : length])
        self._mask.copy_(slots < length)
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(length - steps)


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
    """The prompt takes a quarter of the cache. Its last `length` tokens are real, and those before are padding."""

    slots_a_token = 4

    def outputs(self, length: int) -> Tensor:
        """Leaves out the padding tokens, whose logits differ from one attention kernel to the next."""
        return super().outputs(length).unflatten(0, self._tokens.shape)[:, -length:].flatten(0, 1)

    def _rewind(self, length: int, steps: int) -> None:
        width = self._tokens.shape[1]
        positions = torch.arange(self._setup.capacity, device=self._setup.device) - (width - length)
        self._positions.copy_(positions[:width].clamp(min=0))
        self._mask.copy_((positions >= 0) & (positions < length))


class Trainer(Step):
    """A step is the forward and backward pass of the loss.

    In FP8 the weights stay bf16, and torchao's rowwise recipe quantizes the operands of every matmul.
    """

    def __init__(self, setup: Setup, variant: str) -> None:
        super().__init__(setup, variant)
        self._model.train().requires_grad_(True)
        self._tokens = self._random_tokens(setup.capacity)

    def outputs(self, length: int) -> Tensor:
        """Returns a row for each weight, with a fixed sample of its gradient."""
        self._step()
        rng = torch.Generator().manual_seed(0)
        gradients = [weight.grad.flatten() for weight in self._model.parameters()]
        rows = [each[torch.randint(len(each), (_SAMPLES_A_GRADIENT,), generator=rng)] for each in gradients]
        self._model.zero_grad()
        return torch.stack(rows).to("cpu", torch.float32)

    def _step(self) -> None:
        self._model.zero_grad()
        with torch.enable_grad():
            self._forward(input_ids=self._tokens, labels=self._tokens, use_cache=False).loss.backward()

    def _rewind(self, length: int, steps: int) -> None:
        self._model.zero_grad()

    def _to_fp8(self, layers: torch.nn.Module) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = Float8LinearConfig.from_recipe_name("rowwise")
        convert_to_float8_training(layers, config=dataclasses.replace(recipe, emulate=self._setup.device == "cpu"))


def to_fp8(layers: torch.nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(layers, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    torch.set_float32_matmul_precision("highest")  # Older torchao turns TF32 on, which blurs the rotary angles.


def pin_routing(model: Any) -> None:
    """Makes a random MoE choose each token's experts by a wide margin, so that rounding cannot change the choice.

    Each embedding names its experts in the first channels, which no layer writes and each router shuffles.
    """
    experts, top = model.config.num_experts, model.config.num_experts_per_tok
    votes = model.model.embed_tokens.weight[:, :experts]
    chosen = torch.rand(votes.shape, device=votes.device).topk(top).indices
    votes.zero_().scatter_(1, chosen, 0.2 + 0.1 * torch.rand_like(chosen, dtype=votes.dtype))
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:experts] = 0
        layer.mlp.experts.down_proj[:, :experts] = 0
        layer.mlp.gate.weight.zero_().scatter_(1, torch.randperm(experts, device=votes.device)[:, None], 1)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def plain_parts(weight: Tensor) -> list[Tensor]:
    """Returns the tensors that hold a weight's bytes. torchao's only wrap others."""
    flatten = getattr(weight, "__tensor_flatten__", None)
    return [getattr(weight, name) for name in flatten()[0]] if flatten else [weight]


def _storages(model: torch.nn.Module) -> Iterator[torch.UntypedStorage]:
    return (part.untyped_storage() for weight in model.parameters() for part in plain_parts(weight))


def _sdpa_without_repeat_kv(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    out = F.scaled_dot_product_attention(q, k, v, attention_mask, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None
