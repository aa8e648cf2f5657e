"""A case that is a whole model. Each variant, a way to run the model, has a process and empty caches of its own.

The card cannot hold all the models, so a variant gives up its weights once it has compiled, and makes them again when
its turn comes.
"""

import abc
import contextlib
import importlib
import itertools
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from cutlass_ops.bench.baselines import MAX_AUTOTUNE
from cutlass_ops.bench.cases import OURS, Case, Result
from cutlass_ops.bench.harness import Harness, forced_kernels
from cutlass_ops.bench.reference import worst_row_error
from cutlass_ops.bench.workloads import FLOAT32, STOCK, Setup, Workload, release_memory
from cutlass_ops.utils.worker import Worker, WorkerError

PEAK, COLD, WARM, RECOMPILED = "peak_MiB", "cold_s", "warm_s", "recompiled"
# Rounding differences grow through the layers, so ours and stock are each judged by their distance from float32.
_ERROR_OVER_STOCKS = 1.5
_SECONDS_A_CALL = 30

Sample = dict[str, float]  # what `Workload.time` gives
Summary = tuple[float, dict[str, float], dict[str, Any]]  # a variant's microseconds, figures and details


@dataclass(frozen=True)
class ModelCase(Case):
    """Cases that differ only in their length share their compiled variants."""

    kind = "model"
    baselines: ClassVar[Sequence[str]] = (STOCK,)  # The ratio is over the fastest.
    rounds: ClassVar[int] = 5
    enough_seconds: ClassVar[float] = math.inf  # of timing, after which a variant starts no other round
    interleaved: ClassVar[bool] = True  # If not, the card holds one variant at a time, and none is autotuned.

    @property
    @abc.abstractmethod
    def setup(self) -> Setup: ...

    @abc.abstractmethod
    def workload(self, variant: str) -> Callable[[], Workload]:
        """Returns a function that builds the variant, or the float32 reference, in another process."""

    @abc.abstractmethod
    def summarize(self, samples: Sequence[Sample], profile: Any) -> Summary: ...

    def length(self) -> int:
        return self.setup.capacity

    def variants(self) -> Sequence[str]:
        return OURS, STOCK

    def compiles(self, variant: str) -> bool:
        return True

    def checks_warm_start(self) -> bool:
        return False

    def compile_jobs(self, harness: Harness) -> dict[Hashable, Callable[[], object]]:
        model = harness.shared.setdefault(key := repr((type(self), self.setup)), _Model(self, harness))
        model.lengths.append(self.length())
        jobs: dict[Hashable, Callable[[], object]] = {(key, x): partial(model.compile, x) for x in self.variants()}
        return jobs | {FLOAT32: partial(harness.compile, 120, _import_transformers)}

    def measure(self, harness: Harness) -> Result:
        return harness.shared[repr((type(self), self.setup))].result(self)


class _Variant:
    """A workload in its process. The first call that fails ends it, and later ones do nothing."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.worker: Worker
        self.answers: dict[tuple[str, int], list[Any]] = defaultdict(list)  # by method and length
        self.first_step: dict[str, float] = {}  # its seconds, and counts of what it compiled

    def start(self, harness: Harness, environment: dict[str, str], *first_step: Any) -> None:
        self.worker = harness.start(environment)
        seconds = harness.deadline - time.monotonic()
        self.first_step = self._call("compiling", seconds, _first_step, *first_step) or {}

    def ask(self, method: str, length: int) -> None:
        if (answer := self._call(method, _SECONDS_A_CALL, _ask, method, length)) is not None:
            self.answers[method, length].append(answer)

    def latest(self, method: str, length: int) -> Any:
        return next(reversed(self.answers[method, length]), None)

    def _call(self, doing: str, seconds: float, *call: Any) -> Any:
        try:
            return None if self.failure else self.worker.call(*call, timeout=seconds)
        except WorkerError as error:
            self.failure = f"failed in {doing}: {error}"
            self.worker.close()


class _Model:
    """The variants of one setup."""

    def __init__(self, case: ModelCase, harness: Harness) -> None:
        self.case, self.harness, self.lengths = case, harness, list[int]()
        self.variants, self.warm = {name: _Variant() for name in case.variants()}, _Variant()
        self._caches = harness.scratch / str(len(harness.shared))
        self._turn = threading.Lock()  # Variants that compile nothing warm up one at a time, to spare memory.
        self._float32: dict[int, Tensor] | str | None = None  # the outputs by length, or the failure

    def compile(self, name: str) -> None:
        models = self.harness.shared.values()
        busy = min(self.harness.options.jobs, sum(each.case.compiles(x) for each in models for x in each.variants))
        with contextlib.nullcontext() if self.case.compiles(name) else self._turn:
            self._start(self.variants[name], name, busy)
        if name == OURS and self.case.checks_warm_start() and not self.variants[name].failure:
            self._start(self.warm, name, busy)
            self.warm.worker.close()

    def result(self, case: ModelCase) -> Result:
        if self._float32 is None:
            self._measure()
        result, length, errors = Result(case), case.length(), {}
        for name, variant in self.variants.items():
            figures = {COLD: variant.first_step["seconds"]} if variant.first_step else {}
            details = {"first_step": variant.first_step}
            if samples := variant.answers["time", length]:
                result.microseconds[name], more, extras = case.summarize(samples, variant.latest("profile", length))
                figures, details = more | figures, details | extras
                if isinstance(self._float32, dict):
                    errors[name] = worst_row_error(variant.latest("outputs", length), self._float32[length])
            if peak := variant.latest("peak_bytes", self.lengths[0]):
                figures[PEAK] = peak / 2**20
            if name == OURS and (warm := self.warm.first_step):
                # With the caches switched off, Inductor counts neither a hit nor a miss.
                graphs = warm["graphs_compiled"] or int(not warm["graphs_loaded"])
                figures |= {WARM: warm["seconds"], RECOMPILED: graphs + warm["our_kernels_built"]}
            for key, value in figures.items():
                result.figures.setdefault(key, {})[name] = value
            for key, detail in details.items():
                result.details.setdefault(key, {})[name] = detail
        result.left_out = {x: v.failure for x, v in (*self.variants.items(), ("warm start", self.warm)) if v.failure}
        self._judge(result, errors)
        return result

    def _start(self, variant: _Variant, name: str, busy: int) -> None:
        """Takes a variant through its first step, with its share of the cores among `busy` processes."""
        caches = self._caches / name
        environment = (forced_kernels() if name.startswith(OURS) else {"CUTLASS_OPS_ROUTE": "never"}) | {
            **{f"{tool}_CACHE_DIR": str(caches / tool) for tool in ("TORCHINDUCTOR", "TRITON", "CUTLASS_OPS")},
            "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, len(os.sched_getaffinity(0)) // max(busy, 1))),
        }
        variant.start(self.harness, environment, self.case.workload(name), self.lengths[0], caches)

    def _measure(self) -> None:
        case, harness = self.case, self.harness
        try:
            self._float32 = harness.timer.call(_outputs, case.workload(FLOAT32), self.lengths, timeout=120)
        except WorkerError as error:
            self._float32 = f"the float32 run failed: {error}"
            harness.timer.close()  # It may hold a model.
        if case.interleaved and MAX_AUTOTUNE not in harness.options.unwanted:  # Alone, since it times its kernels.
            harness.deadline = time.monotonic() + harness.options.compile_seconds
            self._start(self.variants.setdefault(MAX_AUTOTUNE, _Variant()), MAX_AUTOTUNE, 1)
        everyone = list(self.variants.values())
        for awake in [everyone] if case.interleaved else [[each] for each in everyone]:
            self._side_by_side(awake, ["wake", "peak_bytes"], self.lengths[:1])
            self._side_by_side(awake, ["outputs"], self.lengths)
            for length, _, variant in itertools.product(self.lengths, range(case.rounds), awake):
                if sum(sample["whole"] for sample in variant.answers["time", length]) < case.enough_seconds:
                    variant.ask("time", length)
            # The profiler slows what follows it, so it comes last. It takes seconds to start, which all spend together.
            self._side_by_side(awake, ["profile"] * case.interleaved, self.lengths[:1])
            for variant in awake:
                self._side_by_side([variant], ["profile"], self.lengths)
                variant.worker.close()

    def _side_by_side(self, variants: Sequence[_Variant], methods: Sequence[str], lengths: Sequence[int]) -> None:
        with ThreadPoolExecutor(len(variants)) as threads:
            list(threads.map(lambda each: [each.ask(*call) for call in itertools.product(methods, lengths)], variants))

    def _judge(self, result: Result, errors: dict[str, float]) -> None:
        """Drops the times of the variants that are wrong, and picks the baseline."""
        baselines, times = self.case.baselines, result.microseconds
        stocks = min((errors[name] for name in baselines if name in errors), default=math.nan)
        result.details |= {"wall_microseconds": dict(times), "error_from_float32": errors}
        if isinstance(self._float32, str):
            result.failure = self._float32
        elif OURS not in errors or math.isnan(stocks):
            lost = baselines[0] if OURS in errors else OURS
            result.failure = f"{lost} {result.left_out[lost]}"
        elif stocks >= 1:
            result.failure = f"stock's result is {stocks:.3g} from float32, so ours cannot be judged"
        else:
            for name in [name for name, error in errors.items() if not error < _ERROR_OVER_STOCKS * stocks]:
                result.left_out[name] = f"wrong result: {errors[name]:.3g} from float32, where stock's is {stocks:.3g}"
                del times[name]
            result.failure = None if OURS in times else result.left_out[OURS]
        if result.failure:
            times.pop(OURS, None)
            return
        if all(name in times for name in baselines):  # Without one of them, another may be the slower.
            result.baselines = [min(baselines, key=times.__getitem__)]
        result.optional_baselines = [MAX_AUTOTUNE] if MAX_AUTOTUNE in times else []
        notes = [f"against {name}" for name in result.baselines if baselines[1:]]
        notes += [
            f"{x} skipped a CUDA graph" for x, v in self.variants.items() if v.first_step.get("cuda_graphs_skipped")
        ]
        notes += [] if self.variants[OURS].first_step["our_kernels_built"] else ["no kernel of ours ran"]
        result.note = "; ".join([f"error {errors[OURS]:.3f} (stock {stocks:.3f})", *notes])


# These run in the other processes.

_workload: Any


def _first_step(build: Callable[[], Workload], length: int, caches: Path) -> dict[str, float]:
    from cutlass_ops.lowering.inspection.counts import compiler_counts

    def kernels() -> int:
        return len([*caches.glob("CUTLASS_OPS/**/*.o"), *caches.glob("TRITON/**/cutlass_ops*.cubin")])

    global _workload
    _workload, before = build(), kernels()
    release_memory()
    start = time.perf_counter()
    _workload.outputs(length)
    seconds = time.perf_counter() - start
    _workload.park()  # A CUDA graph is recorded at the second step, so none holds the addresses that are given up here.
    release_memory()
    return {"seconds": seconds, **compiler_counts(), "our_kernels_built": kernels() - before}


def _ask(method: str, length: int) -> Any:
    return getattr(_workload, method)(length)


def _outputs(build: Callable[[], Workload], lengths: Sequence[int]) -> dict[int, Tensor]:
    outputs = dict(zip(lengths, map(build().outputs, lengths), strict=True))
    release_memory()
    return outputs


def _import_transformers() -> None:
    importlib.import_module("transformers.modeling_utils")
