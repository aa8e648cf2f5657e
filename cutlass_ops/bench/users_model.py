"""Times `generate()` of a transformers model of the user's choice, stock against ours, as the `chat` suite does."""

import importlib.util
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

import cutlass_ops
from cutlass_ops.bench.cases import OURS
from cutlass_ops.bench.suites import chat
from cutlass_ops.kernels.runtime.target import target_of
from cutlass_ops.lowering.inspection.floor import floor_us
from cutlass_ops.lowering.inspection.work import Work
from cutlass_ops.report.words import counted
from cutlass_ops.utils.errors import first_line
from cutlass_ops.utils.worker import Worker, WorkerError

# The arguments that each variant gives `generate()`.
VARIANTS: dict[str, dict[str, Any]] = {"stock": {}, "stock_compiled": {"cache_implementation": "static"}, OURS: {}}
_SECONDS_A_VARIANT = 4 * 3600  # The first may have to download the weights.
_CALLS = 3
_COLUMNS = {
    "token_us": "µs a token",
    "first_token_ms": "first token ms",
    "start_s": "first call s",
    "peak_MiB": "peak MiB",
}


@dataclass(frozen=True)
class Subject:
    name: str  # on the hub, or a folder
    maker: str  # the name of transformers' auto class
    dtype: str
    batch: int
    prompt: int
    weights: str | None = None  # These two are `optimize`'s, and stock has neither.
    kv_cache: str | None = None
    device: str = "cuda"

    @property
    def has_weights(self) -> bool:
        return not os.path.isdir(self.name) or any(
            x.suffix in (".safetensors", ".bin") for x in Path(self.name).iterdir()
        )


@dataclass
class Timing:
    figures: dict[str, float] = field(default_factory=dict)
    off: dict[str, str] = field(default_factory=dict)  # as in the summary of `optimize`
    failure: str | None = None


class _Loaded(chat.Session):
    """It is greedy, and no token ends a sequence."""

    def __init__(self, subject: Subject, is_ours: bool) -> None:
        import transformers
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())  # Its own is a semaphore, of which Python warns when the worker is killed.
        maker, dtype = getattr(transformers, subject.maker), getattr(torch, subject.dtype)
        if not subject.has_weights:
            with torch.device(subject.device):
                self.model = maker.from_config(
                    transformers.AutoConfig.from_pretrained(subject.name), dtype=dtype
                ).eval()
        elif is_ours:
            self.model = cutlass_ops.hf.from_pretrained(subject.name, dtype=dtype, weights=subject.weights)
        elif importlib.util.find_spec("accelerate"):  # Some formats load only straight onto the GPU.
            self.model = maker.from_pretrained(subject.name, dtype=dtype, device_map=subject.device)
        else:
            self.model = maker.from_pretrained(subject.name, dtype=dtype).to(subject.device)
        self.model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
        self.off: dict[str, str] = {}
        if is_ours:
            weights = None if subject.has_weights else subject.weights
            self.off = cutlass_ops.optimize(self.model, weights=weights, kv_cache=subject.kv_cache).off


def measure(subject: Subject, variant: str) -> Timing:
    """Loads the model into this process."""
    cutlass_ops.disable()  # CUTLASS_OPS=1 would reach stock's compiled step.
    session, is_on_gpu = _Loaded(subject, variant == OURS), subject.device == "cuda"

    def seconds(new_tokens: int) -> float:
        return session.seconds(subject.batch, subject.prompt, new_tokens, **VARIANTS[variant])

    start = seconds(chat.NEW_TOKENS)
    if is_on_gpu:
        torch.cuda.reset_peak_memory_stats()
    whole, first = (min(seconds(new_tokens) for _ in range(_CALLS)) for new_tokens in (chat.NEW_TOKENS, 1))
    figures = {
        "token_us": 1e6 * (whole - first) / (chat.NEW_TOKENS - 1),
        "first_token_ms": 1e3 * first,
        "start_s": start,
    }
    if is_on_gpu:
        figures["peak_MiB"] = torch.cuda.max_memory_allocated() / 2**20
    if variant == OURS:
        moved = figures["bytes"] = session.step_bytes(subject.batch, subject.prompt)
        if card := target_of(device := session.model.device):
            figures["floor_us"] = floor_us(Work(round(moved), 0, torch.bfloat16), card, device)
    return Timing(figures, session.off)


def run(subject: Subject, variants: list[str], on_start: Callable[[str], None]) -> dict[str, Timing]:
    """Each variant has a process of its own, and the card to itself."""
    timings = {}
    for variant in variants:
        on_start(variant)
        with Worker({}) as worker:
            try:
                timings[variant] = worker.call(measure, subject, variant, timeout=_SECONDS_A_VARIANT)
            except WorkerError as error:
                timings[variant] = Timing(failure=str(error))
    return timings


def show(console: Console, subject: Subject, timings: dict[str, Timing]) -> None:
    sizes = f"{counted(subject.batch, 'prompt')} of {subject.prompt} tokens, and then {chat.NEW_TOKENS} new ones"
    console.print(f"{subject.name}{' with random weights' * (not subject.has_weights)}: {sizes}\n")
    table = Table("", *(Column(name, justify="right") for name in _COLUMNS.values()), box=None, pad_edge=False)
    for variant, timing in timings.items():
        table.add_row(variant, *(_cell(timing.figures.get(name)) for name in _COLUMNS))
    ours = timings[OURS].figures
    table.add_row("floor", _cell(ours.get("floor_us")))
    console.print(table, "")

    stock = {name: x.figures["token_us"] for name, x in timings.items() if name != OURS and not x.failure}
    if ours and stock:
        fastest = min(stock, key=stock.__getitem__)
        console.print(f"A token comes {stock[fastest] / ours['token_us']:.2f} times as fast as with {fastest}.")
    if "floor_us" in ours:
        console.print(f"It takes {ours['token_us'] / ours['floor_us']:.0%} of its floor.")
    if subject.weights or subject.kv_cache:
        console.print("Ours is quantized as you asked, and stock is not.")
    for part, reason in timings[OURS].off.items():
        console.print(f"off  {part}: {reason}")
    for variant, timing in timings.items():
        if timing.failure:
            console.print(f"{variant} failed: {first_line(timing.failure)}")


def _cell(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}"
