"""Compiles a call's candidates side by side, into the disk cache.

Not on `pool`: this runs inside the user's program, whose main script multiprocessing would run again in each worker.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import compiler
from cutlass_ops.utils import pool

_FEWEST = 3  # Fewer are compiled sooner than a process starts.
_SECONDS_A_KERNEL = 120
_PROGRAM = "from cutlass_ops.tuning import compiling; compiling.serve()"


def in_parallel(specs: Iterable[Any]) -> None:
    """Compiles the CuTe kernels among `specs`. One that fails here raises at its first launch."""
    missing = [spec for spec in specs if hasattr(spec, "program") and not compiler.is_built(spec)]
    processes = min(pool.default_processes(), len(missing))
    if len(missing) >= _FEWEST and processes > 1 and not settings.why_cache_unwritable():
        with ThreadPoolExecutor(processes) as threads:
            list(threads.map(_in_a_process, [missing[start::processes] for start in range(processes)]))


def serve() -> None:
    for spec in pickle.load(sys.stdin.buffer):
        with contextlib.suppress(Exception):
            compiler.build(spec)


def _in_a_process(specs: Sequence[compiler.KernelSpec]) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUTLASS_OPS": "0"}
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM],
            input=pickle.dumps(specs),
            env=environment,
            capture_output=True,
            timeout=_SECONDS_A_KERNEL * len(specs),
        )
