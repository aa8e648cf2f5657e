"""What the ops cost the host: an eager call, and a second process's first call of a cached kernel."""

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops import settings
from cutlass_ops.bench.cases import OURS, Case, Result, Suite, Target
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import KernelCase, Problem, check
from cutlass_ops.bench.reference import EPS
from cutlass_ops.bench.suites.attention import Decode, Fmha
from cutlass_ops.bench.suites.formats import Mixed
from cutlass_ops.bench.suites.grouped import Experts
from cutlass_ops.bench.suites.matmul import Matmul, Mm
from cutlass_ops.bench.suites.quantize import Norm
from cutlass_ops.utils.worker import WorkerError

_CALLS_A_ROUND = 100  # Few enough for the launch queue, so that the host never waits for the GPU.
_ROUNDS = 31
_CALLS: dict[str, tuple[KernelCase, str]] = {  # each op that PyTorch has as one call, and that call's name
    "scaled_mm": (Matmul(16, 4096, 4096, "fast"), "torch._scaled_mm"),
    "decode_attention": (Decode(1, 1024), "SDPA"),
    "attention": (Fmha(1, 256), "SDPA"),
    "mm": (Mm(16, 4096, 4096), "torch.mm"),
    "mixed_mm": (Mixed(16, 4096, 4096, 4), "torch._weight_int4pack_mm"),
    "grouped_mm": (Experts(8, 1024, 1024, 8, "bf16"), "torch._grouped_mm"),
    "rms_norm": (Norm(16, 4096), "F.rms_norm"),
}
_LOADED = "scaled_mm", "decode_attention"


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

    def problem(self) -> Problem:
        """Returns the op's case with both sides called as a user would: no backend chosen by hand, nothing compiled."""
        problem = _CALLS[self.op][0].problem(Inputs("cuda"))
        args = problem.ours[0].args
        if self.op == "attention":
            problem.ours = [partial(cutlass_ops.attention, *args)]
        if self.op.endswith("attention"):
            q, k, v = args
            problem.baselines = {"torch": [partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)]}
        elif self.op == "rms_norm":
            problem.baselines = {"torch": [partial(F.rms_norm, args[0], args[1].shape, args[1], EPS)]}
        elif self.op == "mixed_mm":
            del problem.baselines["cublas"]
        return problem

    def time_calls(self, ours_only: bool) -> Result:
        problem = self.problem()
        if ours_only:
            problem.baselines = {}
        result, timed = check(self, problem)
        rounds = [{name: _enqueue_us(calls[0]) for name, calls in timed.items()} for _ in range(_ROUNDS)]
        result.microseconds = {name: statistics.median(each[name] for each in rounds) for name in timed}
        return result

    def time_first_call(self) -> Result:
        for module in ("triton",) if settings.kernels() == "triton" else ("cutlass.cute", "tvm_ffi"):
            importlib.import_module(module)
        problem = self.problem()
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
        *(Target(f"loading a cached {op}", [HostCost("load", op)], limit_ms=50) for op in _LOADED),
        *(Target(f"an eager {op}, over {stock}", [HostCost("call", op)], 1.0) for op, (_, stock) in _CALLS.items()),
    ],
)
