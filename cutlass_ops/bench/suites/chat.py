"""What a user of `optimize` sees: the wait for the first answer, a chat's later stalls, and the time of a token."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_ops.bench import profiling
from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.suites.generate import LLAMA
from cutlass_ops.bench.workloads import MODELS, STOCK, release_memory, to_fp8
from cutlass_ops.utils.worker import WorkerError

REQUESTS = ((1, 2048), (1, 37), (1, 700), (1, 2500), (1, 3100), (2, 300), (3, 5000))  # batch, prompt length
NEW_TOKENS = 128
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
_PROFILED_TOKENS = 16
_SECONDS_A_CASE = 600


def _sizes(kind: str, layers: int, hidden: int, mlp: int, heads: tuple[int, ...], vocabulary: int) -> dict[str, Any]:
    sizes = dict(model_type=kind, num_hidden_layers=layers, hidden_size=hidden, intermediate_size=mlp)
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    return sizes | dict(zip(names, heads, strict=False), vocab_size=vocabulary, max_position_embeddings=8192)


CONFIGS = {
    "llama_8b_fp8": LLAMA,
    "llama_8b_fp8_80_layers": LLAMA | {"num_hidden_layers": 80},
    "llama_1b": _sizes("llama", 16, 2048, 8192, (32, 8, 64), 128256),
    "qwen3_4b": _sizes("qwen3", 36, 2560, 9728, (32, 8, 128), 151936),
    "gemma3_4b": _sizes("gemma3_text", 12, 2560, 10240, (8, 4, 256), 262208) | {"sliding_window": 1024},
    "qwen3_30b_a3b": MODELS["qwen3_moe"] | {"num_hidden_layers": 8, "vocab_size": 151936},
    "gpt_oss_20b": {"model_type": "gpt_oss", "num_hidden_layers": 6, "num_local_experts": 32},
    "moonlight_16b": _sizes("deepseek_v3", 6, 2048, 11264, (16, 16), 163840)
    | dict(moe_intermediate_size=1408, n_routed_experts=64, num_experts_per_tok=6, n_shared_experts=2)
    | dict(first_k_dense_replace=1, q_lora_rank=None, n_group=1, topk_group=1),
    "qwen3_5_9b": _sizes("qwen3_5_text", 8, 4096, 12288, (16, 4, 256), 248320),
}


class Session:
    """A model with random weights, on which no token ends a sequence."""

    def __init__(self, config: Mapping[str, Any], is_fp8: bool, device: str = "cuda") -> None:
        import transformers

        made = transformers.AutoConfig.for_model(**{**config, "eos_token_id": None})
        torch.manual_seed(0)
        with torch.device(device):
            self.model = transformers.AutoModelForCausalLM.from_config(made, dtype=torch.bfloat16).eval()
        if is_fp8:
            to_fp8(self.model.model.layers)

    def seconds(self, batch: int, length: int, new_tokens: int = NEW_TOKENS, **options: Any) -> float:
        prompt = torch.randint(self.model.config.vocab_size, (batch, length), device=self.model.device)
        mask = torch.ones_like(prompt)
        prompt.tolist()  # Reading a tensor waits for the GPU.
        start = time.perf_counter()
        tokens = self.model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, **options)
        tokens[0, -1].item()
        if tokens.shape[1] != length + new_tokens:
            raise RuntimeError(f"generate() made {tokens.shape[1] - length} tokens, not {new_tokens}")
        return time.perf_counter() - start

    def start(self) -> float:
        """Returns the seconds of `optimize` and the first request."""
        from cutlass_ops import hf

        start = time.perf_counter()
        summary = hf.optimize(self.model)
        if "the decode step" not in summary.on:
            raise RuntimeError(f"optimize left the decode step:\n{summary}")
        return time.perf_counter() - start + self.seconds(*REQUESTS[0])

    def stalls(self) -> list[float]:
        """Returns how much longer each later request takes the first time than the second."""
        first = [self.seconds(*request) for request in REQUESTS[1:]]
        return [seconds - self.seconds(*request) for seconds, request in zip(first, REQUESTS[1:], strict=True)]

    def speed(self) -> dict[str, float]:
        def fastest(*request: int, **options: Any) -> float:
            return min(self.seconds(*request, **options) for _ in range(3))

        first_token, whole = fastest(*REQUESTS[0], 1), fastest(*REQUESTS[0])
        return {
            "token_us": 1e6 * (whole - first_token) / (NEW_TOKENS - 1),
            "sampling_adds_us": 1e6 * (fastest(*REQUESTS[0], **SAMPLING) - whole) / NEW_TOKENS,
            "first_token_2048_ms": 1e3 * first_token,
            "first_token_64_ms": 1e3 * fastest(1, 64, 1),
        }

    def step_kernels(self) -> list[dict[str, Any]]:
        """Returns each kernel's launches and time in a step: the difference between a longer and a shorter call."""
        calls = []
        for new_tokens in (2, 2 + _PROFILED_TOKENS):
            with profiling.new_profiler() as profiler:
                self.seconds(*REQUESTS[0], new_tokens)
            calls.append(profiling.gpu_launches(profiler))
        return profiling.by_kernel(calls[1][len(calls[0]) :], _PROFILED_TOKENS)

    def peak_mib(self, new_tokens: int) -> float:
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        self.seconds(*REQUESTS[-1], new_tokens)
        return torch.cuda.max_memory_allocated() / 2**20


@dataclass(frozen=True)
class Chat(Case):
    """A new process finds what an earlier one compiled, unless it is `cold`."""

    model: str
    cold: bool = False

    kind = label = "chat"

    def measure(self, harness: Harness) -> Result:
        try:
            if not self.cold:
                self._in_new_process(harness, self.start)
            return self._in_new_process(harness, self.run)
        except WorkerError as error:
            return Result(self, failure=str(error))

    def session(self) -> Session:
        return Session(CONFIGS[self.model], "fp8" in self.model)

    def start(self) -> float:
        return self.session().start()

    def run(self) -> Result:
        session = self.session()
        start, stalls = session.start(), session.stalls()
        figures = {"start_s": start, "worst_stall_ms": 1e3 * max(stalls)} | session.speed()
        kernels = session.step_kernels()
        figures["GPU_us"] = sum(kernel["microseconds"] for kernel in kernels)
        figures["percent_of_GPU"] = 100 * figures["token_us"] / figures["GPU_us"]
        peaks = {OURS: session.peak_mib(2)}
        del session
        release_memory()
        peaks[STOCK] = self.session().peak_mib(2)
        columns = {name: {OURS: value} for name, value in figures.items()} | {"peak_MiB": peaks}
        details = {"stalls": stalls, "kernels": kernels}
        return Result(self, {OURS: figures["token_us"]}, [STOCK], figures=columns, details=details)

    def _in_new_process(self, harness: Harness, function: Callable[[], Any]) -> Any:
        folder = harness.scratch / (self.model if self.cold else "warm")
        names = "CUTLASS_OPS_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
        with harness.start(forced_kernels() | {name: str(folder / name) for name in names}) as worker:
            return worker.call(function, timeout=_SECONDS_A_CASE)


_LLAMA, _COLD = Chat("llama_8b_fp8"), Chat("llama_8b_fp8", cold=True)
_ALL = [Chat(name) for name in CONFIGS if "80_layers" not in name]
SUITE = Suite(
    "chat",
    f"optimize(model), and then {len(REQUESTS)} requests of {NEW_TOKENS} tokens; the time is a token's",
    [
        Target("a token's time, in % of the GPU's", _ALL, figure="percent_of_GPU", at_most=104),
        Target("µs that sampling adds", _ALL, figure="sampling_adds_us", at_most=60),
        Target("the worst later stall, in ms", _ALL, figure="worst_stall_ms", at_most=1000),
        Target("peak memory", _ALL, 1 / 1.05, figure="peak_MiB"),
        Target("FP8 Llama: seconds to start, cold", [_COLD], figure="start_s", at_most=30),
        Target("the same at 80 layers", [Chat("llama_8b_fp8_80_layers", cold=True)], figure="start_s", at_most=39),
        Target("FP8 Llama: seconds to start, warm", [_LLAMA], figure="start_s", at_most=10),
        Target("FP8 Llama: ms to the first token after 2048", [_LLAMA], figure="first_token_2048_ms", at_most=30),
        Target("FP8 Llama: ms to the first token after 64", [_LLAMA], figure="first_token_64_ms", at_most=10),
    ],
)
