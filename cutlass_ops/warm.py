"""Fills the cache of compiled kernels. It needs no GPU."""

import tempfile
import time
from collections.abc import Sequence

from rich.console import Console

from cutlass_ops import pool, settings
from cutlass_ops.kernels.runtime import compiler, table

MAX_DEFAULT_PROCESSES = 16
_SECONDS_A_KERNEL = 300


def specs_for(archs: Sequence[str], ops: Sequence[str]) -> list[compiler.KernelSpec]:
    specs: list[compiler.KernelSpec] = []
    for arch in archs:
        if kernels := table.cute_kernels(arch):
            specs += [spec for op in ops if kernels.has(op) for spec in kernels.specs(op, arch)]
    return list(dict.fromkeys(specs))


def why_unwritable() -> str | None:
    folder = settings.cache_dir()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder} ({error.strerror}); set CUTLASS_OPS_CACHE_DIR"
    return None


def warm(console: Console, specs: Sequence[compiler.KernelSpec], processes: int | None) -> bool:
    """Whether all of them are in the cache now."""
    start, failures = time.monotonic(), 0
    processes = processes or pool.default_processes(MAX_DEFAULT_PROCESSES)
    for spec, error in pool.run_all("compiling", compiler.build, specs, processes, _SECONDS_A_KERNEL, {}):
        if error:
            failures += 1
            console.print(f"{spec.name} for {spec.arch} FAILED: {error}")
    seconds = time.monotonic() - start
    console.print(f"{len(specs) - failures} of {len(specs)} kernels are in {settings.cache_dir()} ({seconds:.0f} s)")
    return not failures
