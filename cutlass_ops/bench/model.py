"""One decode step of a whole model, against stock torch.compile.

Each variant lives in a process of its own. They compile side by side, and are then timed in turn while the others
idle. `stock_gqa` is stock without transformers' `repeat_kv` copy, which tells that part of our gain from the rest.
"""

import contextlib
import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.contest import worst_row_error
from cutlass_ops.bench.decoder import MODELS, STOCK, STOCK_GQA, Decoder, Setup
from cutlass_ops.bench.worker import FORCED, Worker, WorkerError

CAPACITY = 8192
_NEVER = {"CUTLASS_OPS_ROUTE": "never"}
_ENVIRONMENTS = {OURS: FORCED, STOCK: _NEVER, STOCK_GQA: _NEVER}
_COMPILE_TIMEOUT = 900
_ROUNDS = 5
# Rounding differences grow through the layers, so ours and stock are each judged by their distance from float32.
_ERROR_OVER_STOCKS = 1.5


@dataclass(frozen=True)
class Step(Case):
    model: str
    weights: str
    batch: int
    filled: int

    @property
    def setup(self) -> Setup:
        return Setup(MODELS[self.model], self.weights, self.batch, CAPACITY)


# In a worker

_decoders: list[Decoder] = []


def _compile(setup: Setup, variant: str) -> float:
    """Returns the seconds that the first steps took: compiling, warming up, and recording the CUDA graph."""
    _decoders.append(Decoder(setup, variant))
    start = time.perf_counter()
    for _ in range(3):
        _decoders[0].logits(setup.capacity)
    seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    return seconds


def _ask(method: Callable[[Decoder, int], Any], filled: int) -> Any:
    if not _decoders:
        raise RuntimeError("the process that compiled this variant was lost to an earlier failure")
    return method(_decoders[0], filled)


def _float32_logits(setup: Setup, lengths: Sequence[int]) -> list[torch.Tensor]:
    decoder = Decoder(setup, "float32")
    logits = [decoder.logits(filled) for filled in lengths]
    del decoder
    gc.collect()
    torch.cuda.empty_cache()
    return logits


# In the main process


def run_steps(cases: Sequence[Step], jobs: int, say: Callable[[str], None]) -> Iterator[Result]:
    groups = [list(group) for _, group in itertools.groupby(cases, lambda case: case.setup)]
    groups_at_once = max(jobs // len(_ENVIRONMENTS), 1)
    for start in range(0, len(groups), groups_at_once):
        yield from _run_side_by_side(groups[start : start + groups_at_once], say)


def _run_side_by_side(groups: list[list[Step]], say: Callable[[str], None]) -> Iterator[Result]:
    processes = len(groups) * len(_ENVIRONMENTS)
    cores = {"TORCHINDUCTOR_COMPILE_THREADS": str(max((os.cpu_count() or 1) // processes, 1))}
    say(f"compiling {processes} models, which takes minutes")
    with contextlib.ExitStack() as stack:
        teams = [
            {
                variant: stack.enter_context(Worker(environment | cores))
                for variant, environment in _ENVIRONMENTS.items()
            }
            for _ in groups
        ]
        with ThreadPoolExecutor(len(teams)) as threads:
            compiles = list(threads.map(_compile_team, teams, [group[0].setup for group in groups]))
        for group, team, compiled in zip(groups, teams, compiles, strict=True):
            say(group[0].name)
            try:
                yield from _measure_group(group, dict(team), compiled)
            except WorkerError as error:
                yield from (Result(case, failure=str(error)) for case in group)
            for worker in team.values():
                worker.close()


def _compile_team(team: dict[str, Worker], setup: Setup) -> dict[str, Future[float]]:
    with ThreadPoolExecutor(len(team)) as threads:
        compiled = {
            variant: threads.submit(worker.call, _compile, setup, variant, timeout=_COMPILE_TIMEOUT)
            for variant, worker in team.items()
        }
        if compiled[OURS].exception():  # Nothing is left to compare, so the rivals need not finish.
            for worker in team.values():
                worker.close()
    return compiled


def _measure_group(group: list[Step], team: dict[str, Worker], compiled: dict[str, Future[float]]) -> list[Result]:
    """The cases of one setup, which differ only in how full the cache is."""
    left_out = {}
    if error := compiled[STOCK_GQA].exception():
        left_out[STOCK_GQA] = str(error)
        del team[STOCK_GQA]
    seconds = {variant: compiled[variant].result() for variant in team}
    exact = team[STOCK].call(_float32_logits, group[0].setup, [case.filled for case in group])
    results = [_measure(case, team, logits) for case, logits in zip(group, exact, strict=True)]
    for case, result in zip(group, results, strict=True):  # The profiler slows what follows it, so it comes last.
        result.details |= {"compile_seconds": seconds, "left_out": left_out}
        try:
            kernels = {variant: worker.call(_ask, Decoder.profile, case.filled) for variant, worker in team.items()}
        except WorkerError as error:
            result.failure = result.failure or f"the profile that shows which kernels ran failed: {error}"
            continue
        result.details["kernels"] = kernels
        if not any("cutlass_ops" in row["kernel"] for row in kernels[OURS]):
            result.failure = result.failure or "no kernel of ours ran"
    return results


def _measure(case: Step, team: dict[str, Worker], exact: torch.Tensor) -> Result:
    logits = {variant: worker.call(_ask, Decoder.logits, case.filled) for variant, worker in team.items()}
    errors = {variant: worst_row_error(each, exact) for variant, each in logits.items()}
    result = Result(case, rivals=[STOCK], note=f"error {errors[OURS]:.3f} (stock {errors[STOCK]:.3f})")
    result.details = {"error_from_float32": errors, "ours_from_stock": worst_row_error(logits[OURS], logits[STOCK])}
    if not errors[OURS] < _ERROR_OVER_STOCKS * errors[STOCK]:
        result.failure = f"wrong logits: {errors[OURS]:.3g} from float32, where stock's are {errors[STOCK]:.3g}"
        return result

    rounds = [
        {variant: worker.call(_ask, Decoder.time_steps, case.filled) for variant, worker in team.items()}
        for _ in range(_ROUNDS)
    ]
    wall, host = ({variant: statistics.median(each[variant][i] for each in rounds) for variant in team} for i in (0, 1))
    result.microseconds = wall
    result.details["host_microseconds"] = host
    if STOCK_GQA in wall and wall[OURS] < wall[STOCK]:
        share = (wall[STOCK] - wall[STOCK_GQA]) / (wall[STOCK] - wall[OURS])
        result.details["share_of_gain_from_removed_copy"] = share
        result.note += f"; the copy is {share:.0%} of the gain"
    return result


SUITE = Suite(
    "model",
    f"A decode step with a static cache of {CAPACITY} slots, against stock torch.compile",
    run_steps,
    [
        Step("llama", weights, batch, filled)
        for weights in ("bf16", "fp8")
        for batch in (1, 16)
        for filled in (2048, CAPACITY)
    ]
    + [Step("qwen3_moe", "bf16", batch, 2048) for batch in (1, 16)],
    [
        Target("Llama bf16, batch 1", Step("llama", "bf16", 1, 2048).__eq__, 1.4),
        Target("Llama bf16, batch 16", Step("llama", "bf16", 16, 2048).__eq__, 6.0),
        Target("Llama FP8, batch 1", Step("llama", "fp8", 1, 2048).__eq__, 1.15),
        Target("Llama FP8, batch 16", Step("llama", "fp8", 16, 2048).__eq__),
        Target("Qwen3-MoE bf16, batch 1", Step("qwen3_moe", "bf16", 1, 2048).__eq__, 1.7),
        Target("Qwen3-MoE bf16, batch 16", Step("qwen3_moe", "bf16", 16, 2048).__eq__, 5.3),
        Target("all with a full cache", lambda case: case.filled == CAPACITY),
        Target("all, over stock without its copy", lambda case: True, versus=STOCK_GQA),
    ],
)
