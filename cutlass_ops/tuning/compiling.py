"""Compiles CuTe kernels side by side, into the disk cache.

Not on `pool`: this runs inside the user's program, whose main script multiprocessing would run again in each worker.
One new process imports the compiler instead, and the workers are its forks.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.utils import pool

_FEWEST = 3  # Fewer are compiled sooner than a process starts.
_SECONDS_A_KERNEL = 120
_PROGRAM = "from cutlass_ops.tuning import compiling; compiling.serve({})"


class Builder:
    """Starts at once, so that it is ready when the first kernels come. One that fails here raises at its launch."""

    def __init__(self, most_kernels: int | None = None) -> None:
        self.added: set[Any] = set()
        self._server: Any = None
        if (processes := pool.default_processes(min(most_kernels or 16, 16))) > 1:
            with contextlib.suppress(OSError):
                self._server = None if settings.why_cache_unwritable() else _start_server(processes)

    def add(self, specs: Iterable[Any]) -> None:
        """Starts on the CuTe kernels among `specs` that the cache lacks."""
        if self._server and (missing := _missing(spec for spec in specs if spec not in self.added)):
            with contextlib.suppress(BrokenPipeError):
                pickle.dump(missing, self._server.stdin)
                self._server.stdin.flush()
                self.added.update(missing)

    def finish(self) -> Iterator[object]:
        """Yields as each kernel ends, and then lets the processes go."""
        if self._server:
            with contextlib.suppress(BrokenPipeError, ProcessLookupError), self._server as server:
                try:
                    # Closing stdin would not do: a process that the caller has forked may hold it open.
                    pickle.dump([], server.stdin)
                    server.stdin.flush()
                    yield from iter(lambda: server.stdout.read(1), b"") if self.added else ()
                finally:
                    os.killpg(server.pid, signal.SIGKILL)


def in_parallel(specs: Iterable[Any]) -> None:
    """Compiles the CuTe kernels among `specs`."""
    if len(missing := _missing(specs)) >= _FEWEST:
        builder = Builder(len(missing))
        builder.add(missing)
        list(builder.finish())


def serve(processes: int) -> None:
    """Reads lists of kernels up to an empty one, and writes a byte for each kernel that is done."""
    import cutlass.cute  # noqa: F401

    report = os.dup(1)
    os.dup2(2, 1)
    os.nice(5)  # The caller has other work meanwhile.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as workers:
        while specs := pickle.load(sys.stdin.buffer):
            for spec in specs:
                workers.submit(_build, spec, report)


def _build(spec: compiler.KernelSpec, report: int) -> None:
    signal.alarm(_SECONDS_A_KERNEL)
    try:
        compiler.build(spec)
    finally:
        signal.alarm(0)
        os.write(report, b".")


def _missing(specs: Iterable[Any]) -> list[Any]:
    return [spec for spec in specs if hasattr(spec, "program") and not compiler.is_built(spec)]


def _start_server(processes: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM.format(processes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUTLASS_OPS": "0"},
        process_group=0,
    )
