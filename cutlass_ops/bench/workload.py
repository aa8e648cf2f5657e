"""A transformers model with random weights, and a step of work on it that can be checked, timed and profiled."""

import abc
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.breakdown import Launch
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE
from cutlass_ops.bench.router import pin_routing

STOCK, STOCK_GQA, FLOAT32 = "stock", "stock_gqa", "float32"
PROFILED_STEPS = 4
_AUTOTUNED = {"reduce-overhead": "max-autotune", None: "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Setup:
    """Everything that needs a compile of its own. The same setup gives the same weights and inputs in any process."""

    config: dict[str, Any]  # keywords for `transformers.AutoConfig.for_model`
    weights: str  # "bf16" or "fp8"
    batch: int
    capacity: int
    device: str = "cuda"


class Workload(abc.ABC):
    """`variant` is "ours", "stock", "stock_gqa" (no `repeat_kv`), "max_autotune", or "float32" (eager, unquantized).

    `filled` is how many tokens the model has seen at the end of a step.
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
    def outputs(self, filled: int) -> Tensor:
        """What a step computes, as rows of float32 on the CPU."""

    @abc.abstractmethod
    def _step(self) -> object: ...

    @abc.abstractmethod
    def _rewind(self, filled: int, steps: int) -> None:
        """Prepares for so many steps."""

    def time_steps(self, filled: int) -> tuple[float, float]:
        """Microseconds a step, on the wall clock and for the host's part alone."""
        steps = self.steps_a_round
        self._rewind(filled, steps + 1)
        self._step()  # Wakes the card.
        self._synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self._step()
        launched = time.perf_counter()
        self._synchronize()
        return (time.perf_counter() - start) * 1e6 / steps, (launched - start) * 1e6 / steps

    def peak_bytes(self, filled: int) -> int | None:
        """The most that tensors hold during a step, weights included. None on a CPU.

        A CUDA graph allocates only while it is recorded, so this must be the second step of all.
        """
        if self._setup.device == "cpu":
            return None
        self._rewind(filled, steps=1)
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        self._step()
        # What was asked for: the size of the blocks that were handed out depends on earlier allocations.
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    def profile(self, filled: int) -> list[Launch]:
        """What the GPU ran in `PROFILED_STEPS` steps, in order. Later steps are slower for it."""
        self._rewind(filled, PROFILED_STEPS)
        self._synchronize()
        with new_profiler() as profiler:
            for _ in range(PROFILED_STEPS):
                self._step()
            self._synchronize()
        return gpu_launches(profiler)

    def park(self) -> None:
        """Gives the weights' memory back. The tensors stay the same objects, so the compiled code still fits them."""
        for storage in _storages(self._model):
            storage.resize_(0)

    def wake(self) -> None:
        for storage, fresh in zip(_storages(self._model), _storages(self._make_model()), strict=True):
            storage.resize_(fresh.nbytes())
            storage.copy_(fresh)
            fresh.resize_(0)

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
            return model
        if self._setup.weights == "fp8":
            self._to_fp8(model.model.layers)
        return model

    def _to_fp8(self, layers: torch.nn.Module) -> None:
        to_fp8(layers)

    def _random_tokens(self, length: int) -> Tensor:
        torch.manual_seed(1)
        return torch.randint(self._model.config.vocab_size, (self._setup.batch, length), device=self._setup.device)

    def _synchronize(self) -> None:
        torch.get_device_module(self._setup.device).synchronize()


def to_fp8(layers: torch.nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    quantize_(layers, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    torch.set_float32_matmul_precision("highest")  # Older torchao turns TF32 on, which blurs the rotary angles.


def new_profiler() -> torch.profiler.profile:
    return torch.profiler.profile(activities=list(torch.profiler.supported_activities()))


def gpu_launches(profiler: torch.profiler.profile) -> list[Launch]:
    return sorted(
        Launch(event.time_range.start, event.time_range.elapsed_us(), event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    )


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _storages(model: torch.nn.Module) -> Iterator[torch.UntypedStorage]:
    for weight in model.parameters():
        flatten = getattr(weight, "__tensor_flatten__", None)  # torchao's tensors only wrap others.
        for part in [getattr(weight, name) for name in flatten()[0]] if flatten else [weight]:
            yield part.untyped_storage()


def _sdpa_without_repeat_kv(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    out = F.scaled_dot_product_attention(q, k, v, attention_mask, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None
