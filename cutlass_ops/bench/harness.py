"""The harness runs cases in other processes: first they all compile side by side, then each is measured alone."""

import collections
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cutlass_ops import settings
from cutlass_ops.bench.baselines import MAX_AUTOTUNE
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import target_of
from cutlass_ops.utils.worker import Worker, WorkerError


@dataclass(frozen=True)
class Options:
    jobs: int  # processes that compile at once
    compile_seconds: float = 900  # for a whole round of compiling
    unwanted: frozenset[str] = frozenset({MAX_AUTOTUNE})  # optional baselines
    ours_only: bool = False


def forced_kernels() -> dict[str, str]:
    """Returns the environment in which no op hands off to PyTorch: the chosen family, else the card's best."""
    family = settings.kernels()
    if family not in ("cute", "triton"):
        card = target_of(torch.device("cuda")) if torch.cuda.is_available() else None
        family = dispatch.best_family(card) if card else "cute"
    return {"CUTLASS_OPS_KERNELS": family}


class Harness(ExitStack):
    """Owns the processes and the scratch folder of one round of cases."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.shared: dict[Hashable, Any] = {}  # what several cases use
        self.errors: dict[Hashable, str] = {}  # by the key of the compile job that failed
        self.deadline = time.monotonic() + options.compile_seconds
        # A compiled baseline is stock's own work, and the cores are shared out among the processes already.
        self._environment = forced_kernels() | {"CUTLASS_OPS_ROUTE": "never", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if is_tuning := MAX_AUTOTUNE not in options.unwanted:
            self._environment["TRITON_CACHE_DIR"] = str(self.scratch / "triton")
        self.timer = self.start(self._environment)  # the process that measures
        if is_tuning:  # Inductor's choices on a shared card are noise. The timer gets only the compiled kernels.
            self._environment = self._environment | {"TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "inductor")}
        self._idle = collections.deque([] if is_tuning else [self.timer])

    def run(self, cases: Sequence[Any], say: Callable[[str], None]) -> Iterator[Any]:
        """Yields the result of each case."""
        # The first job of every case goes before the second of any, since time may run out.
        ranked = [each for case in cases for each in enumerate(case.compile_jobs(self).items())]
        jobs = dict(job for _, job in sorted(ranked, key=lambda each: each[0]))
        say(f"compiling, in {len(jobs)} jobs")
        threads = ThreadPoolExecutor(self.options.jobs)
        try:
            list(threads.map(self._attempt, jobs, jobs.values()))
        finally:
            self.deadline = 0  # After an interruption, no job starts another call.
            threads.shutdown(wait=False, cancel_futures=True)
        for worker in set(self._idle) - {self.timer}:
            worker.close()
        for case in cases:
            say(case.name)
            yield case.measure(self)

    def start(self, environment: Mapping[str, str]) -> Worker:
        """Starts a process that ends with the round at the latest."""
        return self.enter_context(Worker(environment))

    def compile(self, seconds: float, function: Callable[..., object], *args: Any) -> None:
        """Calls a function in any idle process, for what it leaves in the caches on disk."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self.start(self._environment)
        try:
            worker.call(function, *args, timeout=min(seconds, self.deadline - time.monotonic()))
        finally:
            self._idle.append(worker)

    def _attempt(self, key: Hashable, job: Callable[[], object]) -> None:
        try:
            job()
        except WorkerError as error:
            self.errors[key] = str(error)
