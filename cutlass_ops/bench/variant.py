"""One way to compile a workload, in a process of its own. A call that fails is noted, and answers None."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from cutlass_ops.bench.cases import OURS
from cutlass_ops.bench.forced import forced
from cutlass_ops.bench.workload import Setup, Workload, release_memory
from cutlass_ops.utils.worker import Worker, WorkerError


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
TeamT = TypeVar("TeamT", bound=_Closable)

_SECONDS_A_CALL = 30


class Variant:
    """`caches` holds all that it compiles. Each starts empty, so that no compile is helped by another."""

    def __init__(self, name: str, caches: Path, compile_threads: int) -> None:
        self.name, self.caches, self.compile_threads = name, caches, compile_threads
        self.failures: dict[str, str] = {}  # by what it was doing
        self.first_step: dict[str, float] | None = None  # its seconds, and counts of what it compiled
        self._worker: Worker | None = None

    def build(self, workload: Callable[[Setup, str], Any], setup: Setup, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) <= 0:
            self.failures["starting"] = "no time was left to start it"
            return
        self._worker = Worker(self._environment())
        self._call("building the model", _build, workload, setup, self.name, timeout=seconds)

    def compile(self, filled: int, deadline: float) -> None:
        """Takes the first step, and parks the workload."""
        if not self.failures:
            seconds = deadline - time.monotonic()
            self.first_step = self._call("compiling", _first_step, filled, self.caches, timeout=seconds)
        if self.first_step is None:
            self.close()

    def park(self) -> None:
        self._call("parking", _park)

    def wake(self) -> None:
        if not self._call("waking", _wake):
            self.close()

    def ask(self, method: str, filled: int) -> Any:
        """Calls a method of the workload."""
        return self._call(method, _ask, method, filled)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _call(self, doing: str, function: Callable[..., T], *args: Any, timeout: float = _SECONDS_A_CALL) -> T | None:
        if not (self._worker and self._worker.is_alive):
            if not self.failures:
                self.failures[doing] = "the process died while it waited"
            return None
        try:
            return self._worker.call(function, *args, timeout=timeout)
        except WorkerError as error:
            self.failures.setdefault(doing, str(error))
            return None

    def _environment(self) -> Mapping[str, str]:
        return (forced() if self.name.startswith(OURS) else {"CUTLASS_OPS_ROUTE": "never"}) | {
            "TORCHINDUCTOR_CACHE_DIR": str(self.caches / "inductor"),
            "TRITON_CACHE_DIR": str(self.caches / "triton"),
            "CUTLASS_OPS_CACHE_DIR": str(self.caches / "cutlass_ops"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(self.compile_threads),
        }


@contextlib.contextmanager
def open_teams(make: Callable[[T, Path, int], TeamT], tasks: Sequence[T], compiling: int) -> Iterator[list[TeamT]]:
    """A team of variants for each task, with empty caches. The cores are shared among the `compiling` at once."""
    compile_threads = max((os.cpu_count() or 1) // max(compiling, 1), 1)
    with contextlib.ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        teams = [make(task, caches / str(index), compile_threads) for index, task in enumerate(tasks)]
        for team in teams:
            stack.callback(team.close)
        yield teams


# In the worker

_workloads: list[Workload] = []


def _build(workload: Callable[[Setup, str], Any], setup: Setup, variant: str) -> None:
    _workloads.append(workload(setup, variant))
    release_memory()


def _first_step(filled: int, caches: Path) -> dict[str, float]:
    from cutlass_ops.lowering.inspection.counts import compiler_counts

    def built() -> dict[str, set[Path]]:
        by_triton = set((caches / "triton").rglob("*.cubin"))
        portable = {path for path in by_triton if path.name.startswith("cutlass_ops")}
        return {
            "our_kernels_built": set((caches / "cutlass_ops").rglob("*.o")) | portable,
            "triton_kernels_built": by_triton - portable,
        }

    before = built()
    start = time.perf_counter()
    _workloads[0].outputs(filled)
    seconds = time.perf_counter() - start
    # A CUDA graph is recorded at the second step, so none holds the addresses that are given up here.
    _park()
    new_files = {name: len(paths - before[name]) for name, paths in built().items()}
    return {"seconds": seconds, **compiler_counts(), **new_files}


def _park() -> None:
    _workloads[0].park()
    release_memory()


def _wake() -> bool:
    _workloads[0].wake()
    release_memory()
    return True


def _ask(method: str, filled: int) -> Any:
    return getattr(_workloads[0], method)(filled)
