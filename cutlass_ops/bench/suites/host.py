"""What the ops cost the host: an eager call, and a second process's first call of a cached kernel."""

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from cutlass_ops import settings
from cutlass_ops.bench.baselines import like
from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import check
from cutlass_ops.bench.suites.attention import Decode
from cutlass_ops.bench.suites.matmul import Matmul
from cutlass_ops.utils.worker import WorkerError

_CALLS_A_ROUND = 100  # Few enough for the launch queue, so that the host never waits for the GPU.
_ROUNDS = 31
_CALLS = {"scaled_mm": Matmul(16, 4096, 4096, "fast"), "decode_attention": Decode(1, 1024)}


@dataclass(frozen=True)
class HostCost(Case):
    cost: str  # "load" or "call"
    op: str

    kind = "host"

    def measure(self, harness: Harness) -> Result:
        if not harness.shared:
            caches = {name: str(harness.scratch / name) for name in ("CUTLASS_OPS_CACHE_DIR", "TRITON_CACHE_DIR")}
            harness.shared = {turn: harness.start(forced_kernels() | caches) for turn in ("first", "second")}
        try:
            if self.cost == "call":
                return harness.shared["first"].call(self.time_calls, harness.options.ours_only)
            compiled, loaded = (worker.call(self.time_first_call, timeout=120) for worker in harness.shared.values())
        except WorkerError as error:
            return Result(self, failure=str(error))
        loaded.microseconds["compile"] = compiled.microseconds[OURS]
        return loaded

    def time_calls(self, ours_only: bool) -> Result:
        problem = _CALLS[self.op].problem(Inputs("cuda"))
        if self.op == "decode_attention":  # Choosing a backend by hand would add to the baseline's host time.
            problem.baselines = {"torch": like(problem.ours, partial(F.scaled_dot_product_attention, enable_gqa=True))}
        if ours_only:
            problem.baselines = {}
        result, timed = check(self, problem)
        rounds = [{name: _enqueue_us(calls[0]) for name, calls in timed.items()} for _ in range(_ROUNDS)]
        result.microseconds = {name: statistics.median(each[name] for each in rounds) for name in timed}
        return result

    def time_first_call(self) -> Result:
        for module in ("triton",) if settings.kernels() == "triton" else ("cutlass.cute", "tvm_ffi"):
            importlib.import_module(module)
        problem = _CALLS[self.op].problem(Inputs("cuda"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        problem.ours[0]()
        torch.cuda.synchronize()
        microseconds, problem.baselines = 1e6 * (time.perf_counter() - start), {}
        result, _ = check(self, problem)
        result.microseconds = {OURS: microseconds}
        return result


def _enqueue_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS_A_ROUND):
        call()
    return 1e6 * (time.perf_counter() - start) / _CALLS_A_ROUND


SUITE = Suite(
    "host",
    "Host time: a cached kernel's first call in a new process, and an eager call",
    [  # The loads come first, while the cache is empty.
        *(Target(f"loading a cached {op}", [HostCost("load", op)], limit_ms=50) for op in _CALLS),
        Target("an eager scaled_mm, over torch._scaled_mm", [HostCost("call", "scaled_mm")], 1.0),
        Target("an eager decode_attention, over SDPA", [HostCost("call", "decode_attention")], 1.0),
    ],
)
