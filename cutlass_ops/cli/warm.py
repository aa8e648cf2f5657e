"""`cutlass-ops warm`: fills the cache of compiled kernels."""

import time
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.console import Console

from cutlass_ops import settings
from cutlass_ops.cli.doctor import report
from cutlass_ops.cli.shared import chosen_ops, new_console, stop
from cutlass_ops.kernels.runtime import compiler, machine, table
from cutlass_ops.utils import pool

_SECONDS_A_KERNEL = 300
_CUTE_ARCHS = [arch for kernels in table.TABLE if kernels.family == "cute" for arch in kernels.archs or ()]


def command(
    archs: Annotated[
        list[str] | None,
        typer.Option("--arch", help=f"Any of {', '.join(_CUTE_ARCHS)}. By default, the cards here, or else all."),
    ] = None,
    ops: Annotated[list[str] | None, typer.Option("--op", help="Only this op. May be repeated.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes that compile at once. By default, one a core, up to 16.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Print the kernels and stop.")] = False,
) -> None:
    """Compile the CuTe kernels for the common dtypes into the cache. Needs no GPU. Exits with 1 if one fails."""
    if unknown := [arch for arch in archs or () if arch not in _CUTE_ARCHS]:
        raise typer.BadParameter(f"{unknown[0]!r} has no CuTe kernels; choose from {', '.join(_CUTE_ARCHS)}")
    is_narrowed = bool(archs or ops)
    archs = archs or [card.arch for card in report.cards()] or _CUTE_ARCHS
    specs = specs_for(archs, chosen_ops(ops))
    if not specs:
        what = f"{', '.join(archs)} has no CuTe kernel{' for ' + ', '.join(ops) if ops else ''}"
        stop(f"Nothing to compile: {what}. Triton compiles its kernels at their first call.", 2 * is_narrowed)
    if list_only:
        typer.echo("\n".join(f"{spec.arch} {spec.name}" for spec in specs))
        return
    if reason := machine.why_no_dsl() or settings.why_cache_unwritable():
        stop(f"Cannot compile: {reason}.")
    raise typer.Exit(0 if warm(new_console(), specs, jobs) else 1)


def specs_for(archs: Sequence[str], ops: Sequence[str]) -> list[compiler.KernelSpec]:
    specs: list[compiler.KernelSpec] = []
    for arch in archs:
        if kernels := table.cute_kernels(arch):
            specs += [spec for op in ops if kernels.has(op) for spec in kernels.specs(op, arch)]
    return list(dict.fromkeys(specs))


def warm(console: Console, specs: Sequence[compiler.KernelSpec], processes: int | None) -> bool:
    """Compiles the kernels into the cache, and returns whether all succeeded."""
    start, failures = time.monotonic(), 0
    processes = processes or pool.default_processes()
    for spec, error in pool.run_all("compiling", compiler.build, specs, processes, _SECONDS_A_KERNEL, {}):
        if error:
            failures += 1
            console.print(f"{spec.name} for {spec.arch} FAILED: {error}")
    seconds = time.monotonic() - start
    console.print(f"{len(specs) - failures} of {len(specs)} kernels are in {settings.cache_dir()} ({seconds:.0f} s)")
    return not failures
