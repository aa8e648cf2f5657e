"""Runs suites behind a progress bar, and keeps whatever was measured however the run ends."""

from collections.abc import Sequence
from pathlib import Path

import torch

from cutlass_ops.bench import report, saved
from cutlass_ops.bench.baselines import LIBRARIES
from cutlass_ops.bench.cases import Case, Result, Suite
from cutlass_ops.bench.harness import Harness, Options, forced_kernels
from cutlass_ops.kernels.runtime.machine import version_of
from cutlass_ops.utils import pool

_MAX_DEFAULT_JOBS = 12  # Each holds a CUDA context and a case's tensors, so the card's memory sets the limit.


def run(
    suites: Sequence[Suite],
    jobs: int | None,
    json_path: Path | None,
    compile_seconds: float = Options.compile_seconds,
    unwanted: frozenset[str] = Options.unwanted,
    ours_only: bool = False,
) -> dict[Case, Result]:
    """Measures the suites' cases and prints their tables. The JSON is written after each case."""
    options = Options(jobs or pool.default_processes(_MAX_DEFAULT_JOBS), compile_seconds, unwanted, ours_only)
    cases = [case for suite in suites for case in suite.cases]
    machine = this_machine()
    results: dict[Case, Result] = {}
    try:
        with pool.progress_bar(transient=True) as progress:
            task = progress.add_task("starting", total=len(cases))
            for kind in dict.fromkeys(case.kind for case in cases):
                with Harness(options) as harness:
                    alike = [case for case in cases if case.kind == kind]
                    for result in harness.run(alike, lambda status: progress.update(task, description=status)):
                        results[result.case] = result
                        if json_path:
                            saved.write(json_path, machine, suites, results)
                        progress.advance(task)
    finally:
        report.show(machine, suites, results)
    return results


def this_machine() -> dict[str, str | None]:
    return {
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "kernels": forced_kernels()["CUTLASS_OPS_KERNELS"],
        "CUDA": torch.version.cuda,
        **{name: version_of(name) for name in ("torch", "nvidia-cutlass-dsl", "triton", "transformers", "torchao")},
        **{name: version_of(distribution) for name, (_, distribution) in LIBRARIES.items()},
    }
