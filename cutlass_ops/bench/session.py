"""Runs suites behind a progress bar, and keeps whatever was measured however the run ends."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cutlass_ops.bench import report, saved
from cutlass_ops.bench.cases import Case, Limits, Result, Runner, Suite
from cutlass_ops.bench.forced import forced
from cutlass_ops.bench.rivals.entry import LIBRARIES
from cutlass_ops.kernels.runtime.machine import version_of

# Each holds a CUDA context and a case's tensors, so the card's memory sets the limit.
_MAX_DEFAULT_JOBS = 12


def run(
    suites: Sequence[Suite],
    jobs: int | None,
    json_path: Path | None,
    compile_seconds: float = Limits.compile_seconds,
    unwanted: frozenset[str] = Limits.unwanted,
) -> dict[Case, Result]:
    limits = Limits(jobs or min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS), compile_seconds, unwanted)
    # Suites with the same runner go to it together, and so share one round of compiling.
    work: dict[Runner, list[Case]] = {}
    for suite in suites:
        work.setdefault(suite.runner, []).extend(suite.cases)
    machine = this_machine()
    results: dict[Case, Result] = {}

    def save() -> None:
        if json_path:
            saved.write(json_path, machine, suites, results)

    save()
    console = report.new_console(machine)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("starting", total=sum(map(len, work.values())))
            for runner, cases in work.items():
                for result in runner(cases, limits, lambda status: progress.update(task, description=status)):
                    results[result.case] = result
                    save()
                    progress.update(task, completed=len(results))
    finally:
        report.show(console, suites, results)
    return results


def this_machine() -> dict[str, str | None]:
    return {
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "kernels": forced()["CUTLASS_OPS_KERNELS"],
        "CUDA": torch.version.cuda,
        **{name: version_of(name) for name in ("torch", "nvidia-cutlass-dsl", "triton", "transformers", "torchao")},
        **{name: version_of(library.distribution) for name, library in LIBRARIES.items()},
    }
