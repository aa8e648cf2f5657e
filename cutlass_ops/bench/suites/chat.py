"""What a user of `optimize` sees: the wait for the first answer, a chat's later stalls, and the time of a token."""

import random
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from cutlass_ops.bench import profiling
from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.suites.generate import LLAMA
from cutlass_ops.bench.workloads import MODELS, STOCK, plain_parts, release_memory, to_fp8
from cutlass_ops.kernels.runtime.target import named_target, target_of
from cutlass_ops.lowering.inspection.floor import floor_us
from cutlass_ops.lowering.inspection.work import Work
from cutlass_ops.utils.worker import Worker, WorkerError

PROMPT = 2048
REQUESTS = ((1, PROMPT), (1, 37), (1, 700), (1, 2500), (1, 3100), (2, 300), (3, 5000))  # batch, prompt length
NEW_TOKENS = 128
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
PROFILED_TOKENS = 16
COMPILED = "stock_compiled"
_STATIC: dict[str, Any] = {"cache_implementation": "static"}
_SECONDS_A_CALL = 600
MIXED_REQUESTS = 1000
_CACHES = "CUTLASS_OPS_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"


def _sizes(kind: str, layers: int, hidden: int, mlp: int, heads: tuple[int, ...], vocabulary: int) -> dict[str, Any]:
    sizes = dict(model_type=kind, num_hidden_layers=layers, hidden_size=hidden, intermediate_size=mlp)
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    return sizes | dict(zip(names, heads, strict=False), vocab_size=vocabulary, max_position_embeddings=8192)


# They are measured in this order. The last need the most memory, which the first have then given back.
CONFIGS = {
    "llama_1b": _sizes("llama", 16, 2048, 8192, (32, 8, 64), 128256),
    "qwen3_4b": _sizes("qwen3", 36, 2560, 9728, (32, 8, 128), 151936),
    "gemma3_4b": _sizes("gemma3_text", 12, 2560, 10240, (8, 4, 256), 262208) | {"sliding_window": 1024},
    "qwen3_30b_a3b": MODELS["qwen3_moe"] | {"num_hidden_layers": 8, "vocab_size": 151936},
    "moonlight_16b": _sizes("deepseek_v3", 6, 2048, 11264, (16, 16), 163840)
    | dict(moe_intermediate_size=1408, n_routed_experts=64, num_experts_per_tok=6, n_shared_experts=2)
    | dict(first_k_dense_replace=1, q_lora_rank=None, n_group=1, topk_group=1, max_position_embeddings=2**16),
    "qwen3_5_9b": _sizes("qwen3_5_text", 8, 4096, 12288, (16, 4, 256), 248320),
    "gpt_oss_20b": {"model_type": "gpt_oss", "num_hidden_layers": 6, "num_local_experts": 32},
    "llama_8b_fp8": LLAMA,
    "llama_8b_fp8_80_layers": LLAMA | {"num_hidden_layers": 80},
}


def read_us(nbytes: float, device: torch.device) -> float:
    """Returns the time in which the card reads so many bytes. An H100 stands in for a CPU."""
    return floor_us(Work(round(nbytes), 0, torch.bfloat16), target_of(device) or named_target("sm90"), device)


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
        vocabulary = self.model.config.get_text_config().vocab_size
        prompt = torch.randint(vocabulary, (batch, length), device=self.model.device)
        mask = torch.ones_like(prompt)
        prompt.tolist()  # Reading a tensor waits for the GPU.
        start = time.perf_counter()
        tokens = self.model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, **options)
        tokens[0, -1].item()
        if tokens.shape[1] != length + new_tokens:
            raise RuntimeError(f"generate() made {tokens.shape[1] - length} tokens, not {new_tokens}")
        return time.perf_counter() - start

    def start(self, batch: int, length: int, new_tokens: int = NEW_TOKENS) -> float:
        """Returns the seconds of `optimize` and the first request."""
        from cutlass_ops import hf

        start = time.perf_counter()
        summary = hf.optimize(self.model)
        if summary.off:
            raise RuntimeError(f"optimize left a part as it was:\n{summary}")
        return time.perf_counter() - start + self.seconds(batch, length, new_tokens)

    def stalls(self) -> list[float]:
        """Returns how much longer each later request takes the first time than the second."""
        first = [self.seconds(*request) for request in REQUESTS[1:]]
        return [seconds - self.seconds(*request) for seconds, request in zip(first, REQUESTS[1:], strict=True)]

    def speed(self) -> dict[str, float]:
        def fastest(calls: int, *request: int, **options: Any) -> float:
            return min(self.seconds(*request, **options) for _ in range(calls))

        first_token, whole = fastest(8, *REQUESTS[0], 1), fastest(3, *REQUESTS[0])
        return {
            "token_us": 1e6 * (whole - first_token) / (NEW_TOKENS - 1),
            "sampling_adds_us": 1e6 * (fastest(3, *REQUESTS[0], **SAMPLING) - whole) / NEW_TOKENS,
            "first_token_2048_ms": 1e3 * first_token,
            "first_token_64_ms": 1e3 * fastest(8, 1, 64, 1),
        }

    def step_launches(self, batch: int, length: int) -> list[profiling.Launch]:
        """Returns what the GPU runs in `PROFILED_TOKENS` steps: the difference between a longer and a shorter call."""
        calls = []
        for new_tokens in (2, 2 + PROFILED_TOKENS):
            with profiling.new_profiler() as profiler:
                self.seconds(batch, length, new_tokens)
            calls.append(profiling.gpu_launches(profiler))
        return calls[1][len(calls[0]) :]

    def floor_us(self, batch: int, length: int) -> float:
        return read_us(self.step_bytes(batch, length), self.model.device)

    def step_bytes(self, batch: int, length: int) -> float:
        """Returns what a step after the prompt must read: the decoder's live weights, the head and the cache."""
        model, config = self.model, self.model.config.get_text_config(decoder=True)
        prompt = torch.zeros(1, length, dtype=torch.int64, device=model.device)
        cache = next(reversed(model.generate(prompt, max_new_tokens=1, return_dict_in_generate=True).values()))
        held = tree_leaves([vars(layer) for layer in getattr(cache, "layers", ())])
        total: float = batch * sum(x.nbytes for x in held if isinstance(x, torch.Tensor))
        if getattr(model.generate, "cache_dtype", None):  # Ours is in FP8, and is handed back in 16 bits.
            total -= batch * sum(x.keys.numel() + x.values.numel() for x in cache.layers if hasattr(x, "keys"))
        choices = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 1)
        read = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
        for name, layer in model.named_modules():
            if layer in read and not isinstance(layer, torch.nn.Embedding):
                for weight in (*layer.parameters(False), *layer.buffers(False)):  # A packed weight is buffers.
                    is_experts = ".experts" in name and "shared" not in name and weight.ndim
                    share = min(batch * choices / len(weight), 1) if is_experts else 1
                    total += share * sum(part.nbytes for part in plain_parts(weight))
        return total

    def peak_mib(self, new_tokens: int) -> float:
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        self.seconds(*REQUESTS[-1], new_tokens)
        return torch.cuda.max_memory_allocated() / 2**20

    def growth_mib(self) -> float:
        """Returns how much more memory the process holds after all the mixed requests than after the first half."""
        draw, held = random.Random(0), []
        for _ in range(MIXED_REQUESTS):
            batch, length = draw.randint(1, 3), int(2 ** draw.uniform(0, 10))
            self.seconds(batch, length, 2, **draw.choice([SAMPLING, {}]))
            held.append(torch.cuda.memory_reserved())
        return (max(held) - max(held[: MIXED_REQUESTS // 2])) / 2**20


_sessions: list[Session] = []  # of this process


@dataclass(frozen=True)
class Chat(Case):
    """Each model has a process of its own. Most compile side by side, but one whose start is timed compiles alone."""

    model: str

    kind = label = "chat"

    def compile_jobs(self, harness: Harness) -> Mapping[Hashable, Callable[[], object]]:
        kinds = {_LLAMA: ("cold", "warm", COMPILED), _SMALL: ("untimed", COMPILED), _DEEP: ("cold",)}
        starts = kinds.get(self, ("untimed",))
        return {(self, start): partial(self._set_up, harness, start) for start in starts}

    def measure(self, harness: Harness) -> Result:
        def process(start: str) -> Worker:
            if error := harness.errors.get((self, start)):
                raise WorkerError(error)
            return harness.shared[self, start]

        def call(worker: Worker, function: Callable[[], Any]) -> Any:
            return worker.call(function, timeout=_SECONDS_A_CALL)

        try:
            with process("cold" if self in (_LLAMA, _DEEP) else "untimed") as worker:
                figures = {"cold_start_s": call(worker, self.start)} if self in (_LLAMA, _DEEP) else {}
                result = call(worker, self.time_a_token if self == _DEEP else self.run)
            if self == _LLAMA:
                harness.shared["cold_start_s"] = figures["cold_start_s"]
                with process("warm") as worker:
                    figures["warm_start_s"] = call(worker, self.start)
            elif self == _DEEP and "cold_start_s" in harness.shared:
                figures["percent_of_32_layers"] = 100 * figures["cold_start_s"] / harness.shared["cold_start_s"]
        except WorkerError as error:
            return Result(self, failure=str(error))
        result.figures |= {name: {OURS: value} for name, value in figures.items()}
        try:
            if self in (_LLAMA, _SMALL):
                with process(COMPILED) as worker:
                    result.microseconds[COMPILED] = call(worker, self.time_stock)
        except WorkerError as error:
            result.left_out[COMPILED] = str(error)
        return result

    def session(self) -> Session:
        return Session(CONFIGS[self.model], "fp8" in self.model)

    def start(self) -> float:
        _sessions.append(self.session())
        return _sessions[-1].start(*REQUESTS[0])

    def compile_stock(self) -> None:
        _sessions.append(self.session())
        _sessions[-1].seconds(*REQUESTS[0], **_STATIC)

    def time_stock(self) -> float:
        """Returns the microseconds of a token. The cache of the longer call serves the shorter."""
        session = _sessions[-1]
        whole, first = (min(session.seconds(*REQUESTS[0], x, **_STATIC) for _ in range(3)) for x in (NEW_TOKENS, 1))
        return 1e6 * (whole - first) / (NEW_TOKENS - 1)

    def time_a_token(self) -> Result:
        first, whole = (_sessions[-1].seconds(*REQUESTS[0], tokens) for tokens in (2, 34))
        return Result(self, {OURS: 1e6 * (whole - first) / 32})

    def run(self) -> Result:
        """Measures the model that `start` has left in this process."""
        session = _sessions.pop()
        stalls = session.stalls()
        figures = {"worst_stall_ms": 1e3 * max(stalls)} | session.speed()
        peaks = {OURS: session.peak_mib(2)}
        figures |= {"growth_MiB": session.growth_mib()} if self == _SMALL else {}
        figures["floor_us"] = session.floor_us(*REQUESTS[0])
        figures["percent_of_floor"] = 100 * figures["token_us"] / figures["floor_us"]
        # Last, since launches stay slower after a profile.
        kernels = profiling.by_kernel(session.step_launches(*REQUESTS[0]), PROFILED_TOKENS)
        figures["GPU_us"] = sum(kernel["microseconds"] for kernel in kernels)
        figures["percent_of_GPU"] = 100 * figures["token_us"] / figures["GPU_us"]
        del session
        release_memory()
        peaks[STOCK] = self.session().peak_mib(2)
        columns = {name: {OURS: value} for name, value in figures.items()} | {"peak_MiB": peaks}
        details = {"stalls": stalls, "kernels": kernels}
        return Result(self, {OURS: figures["token_us"]}, [STOCK, COMPILED], figures=columns, details=details)

    def _set_up(self, harness: Harness, start: str) -> None:
        caches = {name: str(harness.scratch / self.model / name) for name in _CACHES}
        environment = caches if start in ("cold", "warm") else {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
        environment |= {"CUTLASS_OPS_ROUTE": "never"} if start == COMPILED else forced_kernels()
        worker = harness.shared[self, start] = harness.start(environment)
        first = {"untimed": self.start, COMPILED: self.compile_stock}.get(start, _import_libraries)
        worker.call(first, timeout=min(_SECONDS_A_CALL, harness.deadline - time.monotonic()))


def _import_libraries() -> None:
    """Does ahead what a timed start does not count anyway."""
    Session(_sizes("llama", 1, 128, 128, (1, 1), 128), is_fp8=True)


_LLAMA, _DEEP, _SMALL = Chat("llama_8b_fp8"), Chat("llama_8b_fp8_80_layers"), Chat("llama_1b")
_LATENT, _HYBRID = Chat("moonlight_16b"), Chat("qwen3_5_9b")
_ALL = [Chat(name) for name in CONFIGS if name != _DEEP.model]
SUITE = Suite(
    "chat",
    f"optimize(model), and then {len(REQUESTS)} requests of {NEW_TOKENS} tokens; the time is a token's",
    [
        Target("FP8 Llama-3-8B, over stock compiled", [_LLAMA], 1.8),
        Target("Llama-3.2-1B, over stock compiled", [_SMALL], 1.5),
        Target("a token's time, in % of the GPU's", _ALL, figure="percent_of_GPU", at_most=104),
        Target("µs that sampling adds", _ALL, figure="sampling_adds_us", at_most=60),
        Target("the worst later stall, in ms", _ALL, figure="worst_stall_ms", at_most=1000),
        Target("peak memory", _ALL, 1 / 1.05, figure="peak_MiB"),
        Target(f"MiB of growth over {MIXED_REQUESTS} mixed requests", [_SMALL], figure="growth_MiB", at_most=32),
        Target("FP8 Llama: a token's time, in % of its floor", [_LLAMA], figure="percent_of_floor", at_most=120),
        Target("FP8 Llama: seconds to start, cold", [_LLAMA], figure="cold_start_s", at_most=30),
        Target("the same at 80 layers, in % of that", [_DEEP], figure="percent_of_32_layers", at_most=130),
        Target("FP8 Llama: seconds to start, warm", [_LLAMA], figure="warm_start_s", at_most=10),
        Target("FP8 Llama: ms to the first token after 2048", [_LLAMA], figure="first_token_2048_ms", at_most=30),
        Target("FP8 Llama: ms to the first token after 64", [_LLAMA], figure="first_token_64_ms", at_most=10),
        Target("Moonlight: a token's time, in % of its floor", [_LATENT], figure="percent_of_floor", at_most=150),
        Target("Qwen3.5: a token's time, in % of its floor", [_HYBRID], figure="percent_of_floor", at_most=122),
        Target("Qwen3.5: ms to the first token after 2048", [_HYBRID], figure="first_token_2048_ms", at_most=20),
    ],
)
