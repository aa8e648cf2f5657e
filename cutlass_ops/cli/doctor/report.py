"""What `cutlass-ops doctor` prints: the versions, each card, what its ops will use, and what to mend."""

import os
import platform
from collections.abc import Iterator

import torch
from rich.console import Console
from rich.table import Table

from cutlass_ops import settings
from cutlass_ops.kernels.runtime import dispatch, machine, table, verified
from cutlass_ops.kernels.runtime.target import Target, gpu_target

_PACKAGES = ("cutlass-ops", "triton", "nvidia-cutlass-dsl", "apache-tvm-ffi")


def cards() -> dict[Target, int]:
    """Returns each model of card, with the index of the first of them."""
    count = torch.cuda.device_count() if torch.cuda.is_available() and torch.version.cuda else 0
    found: dict[Target, int] = {}
    for index in range(count):
        found.setdefault(gpu_target(index), index)
    return found


def show(console: Console) -> None:
    console.print(_table(_facts()))
    targets = cards()
    for target, index in targets.items():
        console.print(f"\ncuda:{index}: {target.name} ({target.arch}, {target.sm_count} SMs)")
        console.print(_table(_ops(target)))
    if not targets:
        console.print("\nNo NVIDIA GPU: every op runs its PyTorch reference, and compiled graphs stay stock.")
    advice = list(dict.fromkeys(_advice(list(targets))))
    console.print("\nTo mend:" if advice else "\nNothing to mend.")
    for line in advice:
        console.print(f"- {line}")


def _facts() -> Iterator[tuple[str, ...]]:
    yield "Python", platform.python_version()
    yield "torch", f"{torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'})"
    for name in _PACKAGES:
        yield name, machine.version_of(name) or "not installed"
    yield "driver", machine.driver() or "not found"
    yield "cache", str(settings.cache_dir())
    for name, value in sorted(os.environ.items()):
        if name.startswith("CUTLASS_OPS") and name != "CUTLASS_OPS_CACHE_DIR":
            yield name, value


def _ops(target: Target) -> Iterator[tuple[str, ...]]:
    outcomes = verified.outcomes(target)
    for op in table.OPS:
        kernels, reason, is_unverified = dispatch.choose(op, target)
        if kernels is None:
            uses = "raises" if settings.kernels() in ("cute", "triton") else "reference"
        else:
            uses = f"CuTe ({kernels.folder})" if kernels.family == "cute" else "Triton"
        notes = [] if reason is None or is_unverified else [reason]
        if op in outcomes:
            notes.append("the CuTe kernel is verified" if outcomes[op] else "the CuTe kernel FAILED verification")
        elif is_unverified:
            notes.append("the CuTe kernel is not verified")
        if kernels and dispatch.why_unverified(op, target):
            notes.append("compiled graphs stay stock")
        yield op, uses, "; ".join(notes)


def _advice(targets: list[Target]) -> Iterator[str]:
    if torch.version.cuda is None:
        yield "Install a build of PyTorch for CUDA."
    elif not targets and machine.driver() is None:
        yield "If this machine has an NVIDIA GPU, install its driver, or pass the GPU into the container."
    elif not targets:
        yield f"Check CUDA_VISIBLE_DEVICES, and that the driver supports PyTorch's CUDA {torch.version.cuda}."
    if machine.why_no_triton():
        yield "Install the Triton that your PyTorch requires: it comes with PyTorch's builds for CUDA."
    if not targets or any(table.cute_kernels(target.arch) for target in targets):
        if not machine.has_dsl():
            extra = "[cu13]" if (torch.version.cuda or "").startswith("13") else ""
            yield f"For the CuTe kernels: pip install 'nvidia-cutlass-dsl{extra}' apache-tvm-ffi"
        if reason := machine.why_driver_is_too_old():
            yield f"For the CuTe kernels, update the driver: {reason}."
    for target in targets:
        if not table.PORTABLE.serves(target.arch):
            yield f"{target.name} is {target.arch}; the kernels need a card of {table.OLDEST_ARCH} or newer."
        outcomes = verified.outcomes(target)
        if any(dispatch.choose(op, target).is_unverified and op not in outcomes for op in table.OPS):
            yield f"Run `cutlass-ops doctor --verify` to turn on the CuTe kernels for {target.name}."
        if failed := [op for op, has_passed in outcomes.items() if not has_passed]:
            yield (
                f"Verification of {', '.join(failed)} failed on {target.name}. If it fails again on an idle card, "
                "please report it with this output; CUTLASS_OPS_KERNELS=triton avoids all CuTe kernels."
            )
    if reason := settings.why_cache_unwritable():
        yield f"Compiled kernels are not kept: {reason}."


def _table(rows: Iterator[tuple[str, ...]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    return grid
