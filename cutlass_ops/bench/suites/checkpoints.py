"""Whole 4-bit checkpoints with random weights, from their files to a token's time; and attention on an FP8 cache."""

import functools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.bench import profiling
from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import KernelCase, Problem
from cutlass_ops.bench.suites import chat
from cutlass_ops.bench.suites.generate import LLAMA
from cutlass_ops.ops import fused_decode_attention
from cutlass_ops.utils.worker import WorkerError

_GROUP = 128
_W4A16 = {"weights": {"num_bits": 4, "strategy": "group", "group_size": _GROUP}}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama_8b_int4": LLAMA
    | {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": _W4A16}}},
    "gpt_oss_20b_mxfp4": chat.CONFIGS["gpt_oss_20b"]
    | {"num_hidden_layers": 24, "quantization_config": {"quant_method": "mxfp4"}},
}
_SECONDS = 600


def write_checkpoint(folder: Path, settings: Mapping[str, Any], device: str) -> int:
    """Writes a file for each layer, all with the same weights, and returns the bytes of all files."""
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.for_model(**{**settings, "eos_token_id": None}, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {
            name: x.shape for name, x in transformers.AutoModelForCausalLM.from_config(config).state_dict().items()
        }

    @functools.cache
    def stored(name: str, shape: torch.Size) -> dict[str, Tensor]:
        with torch.device(device):
            return {key: x.cpu() for key, x in _random_tensors(name, shape, config.model_type == "gpt_oss")}

    files: dict[str, dict[str, Tensor]] = {}
    for name, shape in shapes.items():
        layer = match[0] if (match := re.match(r"model\.layers\.\d+\.", name)) else ""
        own = {layer + key: x for key, x in stored(name.removeprefix(layer), shape).items()}
        files.setdefault(f"{layer or 'rest.'}safetensors", {}).update(own)
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    index = {"metadata": {}, "weight_map": {name: file for file, tensors in files.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum((folder / file).stat().st_size for file in files)


def _random_tensors(name: str, shape: torch.Size, is_mxfp4: bool) -> Iterator[tuple[str, Tensor]]:
    if is_mxfp4 and name.endswith("_proj"):
        experts, k, n = shape
        yield f"{name}_blocks", torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        yield f"{name}_scales", torch.randint(118, 121, (experts, n, k // 32), dtype=torch.uint8)
    elif not is_mxfp4 and name.endswith("_proj.weight"):
        n, k = shape
        yield f"{name}_packed", torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32)
        yield f"{name}_scale", (0.5 + torch.rand(n, k // _GROUP, dtype=torch.bfloat16)) / 256
    else:
        yield name, torch.randn(shape, dtype=torch.bfloat16).mul_(0.02).add_("norm" in name)


class Loaded(chat.Session):
    def __init__(self, folder: Path) -> None:
        from cutlass_ops import hf

        self.model = hf.from_pretrained(folder)


_loaded: list[tuple[Loaded, dict[str, float]]] = []  # in this process


@dataclass(frozen=True)
class Checkpoint(Case):
    model: str

    kind = label = "checkpoint"

    def compile_jobs(self, harness: Harness) -> Mapping[Hashable, Callable[[], object]]:
        def start() -> None:
            worker = harness.shared[self] = harness.start(forced_kernels())
            worker.call(self.start, harness.scratch / self.model, timeout=_SECONDS)

        return {self: start}

    def measure(self, harness: Harness) -> Result:
        if error := harness.errors.get(self):
            return Result(self, failure=error)
        try:
            with harness.shared[self] as worker:
                return worker.call(self.run, timeout=_SECONDS)
        except WorkerError as error:
            return Result(self, failure=str(error))

    def start(self, folder: Path) -> None:
        """Writes the checkpoint, loads it and compiles."""
        size = write_checkpoint(folder, CONFIGS[self.model], "cuda")
        torch.cuda.reset_peak_memory_stats()
        session = Loaded(folder)
        figures = {"loading_peak_percent": 100 * torch.cuda.max_memory_allocated() / size}
        session.seconds(*chat.REQUESTS[0])
        _loaded.append((session, figures))

    def run(self) -> Result:
        session, figures = _loaded.pop()
        torch.cuda.reset_peak_memory_stats()
        first, whole = (
            min(session.seconds(*chat.REQUESTS[0], count) for _ in range(3)) for count in (1, chat.NEW_TOKENS)
        )
        token_us = 1e6 * (whole - first) / (chat.NEW_TOKENS - 1)
        figures |= {"peak_GB": torch.cuda.max_memory_allocated() / 1e9, "first_token_2048_ms": 1e3 * first}
        figures |= {"percent_of_floor": 100 * token_us / session.floor_us(*chat.REQUESTS[0])}
        kernels = profiling.by_kernel(session.step_launches(*chat.REQUESTS[0]), chat.PROFILED_TOKENS)
        columns = {name: {OURS: value} for name, value in figures.items()}
        return Result(self, {OURS: token_us}, figures=columns, details={"kernels": kernels})


@dataclass(frozen=True)
class Fp8Cache(KernelCase):
    """A step's attention in a layer of Llama-3-8B, which also writes the new token."""

    batch: int
    length: int

    label = "fp8_cache"

    def problem(self, make: Inputs) -> Problem:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=make.device)
        new = normal(self.batch, 48, 1, 128).to(torch.float8_e4m3fn).bfloat16().split([32, 8, 8], 1)
        narrow = [normal(self.batch, 8, self.length, 128).to(torch.float8_e4m3fn) for _ in range(2)]
        wide, lengths = (
            [cache.bfloat16() for cache in narrow],
            torch.full([self.batch], self.length, device=make.device),
        )
        options: dict[str, Any] = {"positions": lengths, "position_offset": -1, "seqlens": lengths}
        ours, in_bf16 = (
            [partial(fused_decode_attention.OP, *new, *each, **options) for each in make.rotation(*caches)]
            for caches in (narrow, wide)
        )
        expected = partial(fused_decode_attention.OPERATOR.reference, *new, *wide, **options)
        return Problem(ours, {}, expected, 2**-6, 2 * narrow[0].nbytes, {"bf16": in_bf16})  # type: ignore[dict-item]


_LLAMA, _GPT_OSS = map(Checkpoint, CONFIGS)
SUITE = Suite(
    "checkpoints",
    "from_pretrained on 4-bit checkpoints, and then generate() at batch 1; attention on an FP8 cache",
    [
        Target("int4 Llama: a token's time, in % of its floor", [_LLAMA], figure="percent_of_floor", at_most=140),
        Target("gpt-oss-20b: a token's time", [_GPT_OSS], limit_ms=1.8),
        Target("gpt-oss-20b: GB at the peak", [_GPT_OSS], figure="peak_GB", at_most=16),
        Target("peak while loading, in % of the files", [_LLAMA, _GPT_OSS], figure="loading_peak_percent", at_most=115),
        Target("attention on an FP8 cache, over bf16", [Fp8Cache(16, 8192)], 1.8, versus="bf16"),
    ],
)
