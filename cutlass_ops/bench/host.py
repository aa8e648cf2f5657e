"""What the ops cost the host: an eager call, and a second process's first call of a cached kernel."""

import importlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from cutlass_ops import settings
from cutlass_ops.bench.attention import Decode
from cutlass_ops.bench.cases import OURS, Case, Limits, Result, Suite, Target
from cutlass_ops.bench.contest import Contest, check
from cutlass_ops.bench.forced import forced
from cutlass_ops.bench.matmul import Matmul
from cutlass_ops.utils.worker import Worker, WorkerError

# Few enough for the launch queue, so that the host never waits for the GPU.
_CALLS_A_ROUND = 100
_ROUNDS = 31
_PROBLEMS = {"scaled_mm": Matmul(16, 4096, 4096, "fast"), "decode_attention": Decode(1, 1024)}


@dataclass(frozen=True)
class HostCost(Case):
    cost: str  # "load" or "call"
    op: str

    def contest(self, device: str) -> Contest:
        """A decode-sized call, against what a user would write without us."""
        contest = _PROBLEMS[self.op].contest(device, lambda nbytes: 1)
        if self.op == "decode_attention":  # Choosing a backend by hand would add to the rival's host time.
            q, k, v = contest.ours[0].args
            contest.rivals = {"torch": [partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)]}
        return contest


def time_calls(case: HostCost, device: str) -> Result:
    contest = case.contest(device)
    result = check(case, contest)
    if result.failure:
        return result
    calls = {OURS: contest.ours[0], **{name: contest.rivals[name][0] for name in result.rivals}}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS_A_ROUND):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / _CALLS_A_ROUND)
    result.microseconds = {name: statistics.median(times) for name, times in samples.items()}
    return result


def time_first_call(case: HostCost, device: str) -> Result:
    contest = case.contest(device)
    torch.cuda.synchronize()
    start = time.perf_counter()
    contest.ours[0]()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    contest.rivals = {}
    result = check(case, contest)
    result.microseconds = {OURS: elapsed * 1e6}
    return result


def _import_the_compiler() -> None:
    for module in ("triton",) if settings.kernels() == "triton" else ("cutlass.cute", "tvm_ffi"):
        importlib.import_module(module)


def run_host_costs(cases: Sequence[HostCost], limits: Limits, say: Callable[[str], None]) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = forced() | {"CUTLASS_OPS_CACHE_DIR": empty_cache, "TRITON_CACHE_DIR": f"{empty_cache}/triton"}
        with Worker(environment) as first, Worker(environment) as second:
            for case in cases:
                say(case.name)
                try:
                    if case.cost == "call":
                        yield first.call(time_calls, case, "cuda")
                        continue
                    first.call(_import_the_compiler)
                    compiled = first.call(time_first_call, case, "cuda", timeout=min(limits.compile_seconds, 60))
                    second.call(_import_the_compiler)
                    loaded = second.call(time_first_call, case, "cuda")
                    loaded.microseconds["compile"] = compiled.microseconds[OURS]
                    yield loaded
                except WorkerError as error:
                    yield Result(case, failure=str(error))


SUITE = Suite(
    "host",
    "Host time: a cached kernel's first call in a new process, and an eager call",
    run_host_costs,
    # The loads come first, while the cache is empty.
    [HostCost(cost, op) for cost in ("load", "call") for op in _PROBLEMS],
    [
        *(Target(f"loading a cached {op}", HostCost("load", op).__eq__, limit_ms=50) for op in _PROBLEMS),
        Target("an eager scaled_mm, over torch._scaled_mm", HostCost("call", "scaled_mm").__eq__, 1.0),
        Target("an eager decode_attention, over SDPA", HostCost("call", "decode_attention").__eq__),
    ],
)
