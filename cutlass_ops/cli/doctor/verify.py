"""Runs a card's CuTe kernels against their references, in other processes, and records which ops pass."""

import functools
import random
from collections import Counter
from collections.abc import Sequence

import torch
from rich.console import Console

from cutlass_ops.cli.doctor import attention_checks, matmul_checks, row_checks
from cutlass_ops.cli.doctor.check import Check
from cutlass_ops.kernels.runtime import dispatch, table, verified
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.runtime.unsupported import UnsupportedError
from cutlass_ops.utils import pool
from cutlass_ops.utils.errors import first_line

SECONDS_A_CHECK = 120
MAX_DEFAULT_PROCESSES = 12
_BYTES_A_PROCESS = 4 * 2**30  # of the card's memory
_MAKERS = {
    "decode_attention": attention_checks.decode_checks,
    "attention": attention_checks.prefill_checks,
    "quantize": row_checks.checks,
    "rms_norm": row_checks.checks,
}


def checks_for(op: str, target: Target) -> list[Check]:
    kernels = table.cute_kernels(target.arch)
    if kernels is None or not kernels.has(op):
        return []
    specs = kernels.specs(op, target.arch)
    if not kernels.needs_verifying:  # The test suite has run these, so each config takes just one of its variants.
        random.Random(0).shuffle(specs)
        specs = list({getattr(spec, "config", spec.name): spec for spec in specs}.values())
    return list(_MAKERS.get(op, matmul_checks.checks)(op, specs, target.sm_count))


def verify(
    console: Console, device: int, target: Target, ops: Sequence[str], processes: int | None, seconds_each: float
) -> bool:
    """Returns whether all checks passed. An op is recorded at its first failure, or at its last check."""
    checks = [check for op in ops for check in checks_for(op, target)]
    totals = Counter(check.op for check in checks)
    left, failed = totals.copy(), set()
    outcomes = pool.run_all(
        f"verifying on {target.name}",
        functools.partial(run_check, device),
        checks,
        processes or _default_processes(device),
        seconds_each,
        {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"},  # The references multiply in fp32.
        lambda check: check.op not in failed,
    )
    for check, error in outcomes:
        if error:
            failed.add(check.op)
            verified.record(target, {check.op: False})
            console.print(f"{check.op} FAILED on {check.name}: {first_line(error)}")
            continue
        left[check.op] -= 1
        if not left[check.op]:
            verified.record(target, {check.op: True})
            console.print(f"{check.op} passed {totals[check.op]} checks")
    dispatch.forget()
    return not failed


def run_check(device: int, check: Check) -> None:
    torch.cuda.set_device(device)
    try:
        check.run(torch.device("cuda", device), "cute")
    except UnsupportedError:
        if not check.is_optional:
            raise
    finally:
        torch.cuda.empty_cache()  # The other processes need the memory.


def _default_processes(device: int) -> int:
    memory = torch.cuda.get_device_properties(device).total_memory
    return pool.default_processes(max(1, min(MAX_DEFAULT_PROCESSES, memory // _BYTES_A_PROCESS)))
