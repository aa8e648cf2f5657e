"""Runs kernel cases: compiles them all in parallel, then checks and times each one alone on the GPU."""

import abc
import contextlib
import functools
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.bench.cases import FLOOR, OURS, Case, Limits, Result
from cutlass_ops.bench.timing import copies_needed, time_interleaved
from cutlass_ops.bench.worker import Worker, WorkerError, forced

Calls = Sequence[functools.partial[Any]]

# A rival is checked to show that it solves the same problem, not to grade its rounding.
_RIVALS_LEEWAY = 4
# A compiled rival is stock's own work, and the cores are shared out among the workers already.
_ENVIRONMENT = {"CUTLASS_OPS_ROUTE": "never", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_CASE_SECONDS = 90  # A case that compiles for longer has hung.


@dataclass
class Contest:
    """Ways to compute one result. Each is a list of calls, one for each rotated copy of the large operand."""

    ours: Calls
    rivals: dict[str, Calls]
    expected: Callable[[], Tensor]
    tolerance: float  # for the worst row's relative error
    floor_bytes: int | None
    baselines: dict[str, Calls] = field(default_factory=dict)  # ours on an easier form of the problem
    comparable: Callable[[Any], Tensor] = lambda result: result  # gives any result the expected form, untimed
    # Where the rivals' results are random, makes the same contest without that, on which they are checked.
    judge_of_rivals: Callable[[], "Contest"] | None = None


@dataclass(frozen=True)
class KernelCase(Case, abc.ABC):
    @abc.abstractmethod
    def contest(self, device: str, copies: Callable[[int], int]) -> Contest:
        """Makes random inputs. `copies` tells how many to rotate of an operand of which so many bytes are read."""


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row. NaN counts as infinite."""
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {list(actual.shape)}, not {list(expected.shape)}")
    distances = (actual.float() - expected).norm(dim=-1)
    errors = (distances / expected.norm(dim=-1)).where(distances != 0, 0)  # Dropout may leave a row of zeros.
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def check(case: Case, contest: Contest) -> Result:
    """A result without times. It fails if ours is wrong; a rival that refuses or is wrong is left out, with a note."""
    expected = contest.expected()
    ours = {OURS: contest.ours, **contest.baselines}
    errors = {name: worst_row_error(contest.comparable(calls[0]()), expected) for name, calls in ours.items()}
    worst = max(errors.values())
    left_out = {}
    judge = None if contest.judge_of_rivals is None else contest.judge_of_rivals()
    rivals_expected = expected if judge is None else judge.expected()
    for name, calls in contest.rivals.items():
        try:
            result = calls[0]()
            if judge is not None:
                result = judge.rivals[name][0]()
            errors[name] = worst_row_error(contest.comparable(result), rivals_expected)
        except (RuntimeError, ValueError) as error:
            left_out[name] = str(error)
        else:
            if errors[name] > _RIVALS_LEEWAY * contest.tolerance:
                left_out[name] = "its result is wrong"
    wrong = f"wrong result: the worst row is off by {worst:.3g}, and {contest.tolerance:.3g} is allowed"
    return Result(
        case,
        rivals=[name for name in contest.rivals if name not in left_out],
        note=f"without {', '.join(left_out)}" if left_out else "",
        details={"worst_row_error": errors, "left_out": left_out},
        failure=wrong if worst > contest.tolerance else None,
    )


def measure(case: KernelCase) -> Result:
    """Checks and times one case in this process, on whichever family of kernels the environment selects."""
    from cutlass_ops.bench.floor import read_calls  # Triton comes only with PyTorch's GPU builds.

    torch.cuda.empty_cache()
    torch.manual_seed(0)
    contest = case.contest("cuda", copies_needed)
    result = check(case, contest)
    if not result.failure:
        rivals = {name: contest.rivals[name] for name in result.rivals}
        floor = {FLOOR: read_calls(contest.floor_bytes)} if contest.floor_bytes else {}
        result.microseconds = time_interleaved({OURS: contest.ours, **rivals, **contest.baselines, **floor})
    return result


def _compile(case: KernelCase) -> None:
    """Leaves the case's kernels in the caches on disk."""
    with contextlib.suppress(torch.OutOfMemoryError):  # The card is shared now, and will not be when it counts.
        contest = case.contest("cuda", lambda nbytes: 1)
        for calls in (contest.ours, *contest.baselines.values()):
            calls[0]()
        torch.cuda.synchronize()
        for calls in contest.rivals.values():
            with contextlib.suppress(RuntimeError, ValueError):  # `check` reports it.
                calls[0]()
        del contest, calls
    torch.cuda.empty_cache()


def run_contests(cases: Sequence[KernelCase], limits: Limits, say: Callable[[str], None]) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        environment = forced() | _ENVIRONMENT
        timer, *others = [stack.enter_context(Worker(environment)) for _ in range(min(limits.jobs, len(cases)))]
        failures = _compile_all(cases, [timer, *others], limits, say) if others else {}
        for worker in others:
            worker.close()
        for case in cases:
            say(case.name)
            try:
                yield Result(case, failure=failures[case]) if case in failures else timer.call(measure, case)
            except WorkerError as error:
                yield Result(case, failure=str(error))


def _compile_all(
    cases: Sequence[KernelCase], workers: Sequence[Worker], limits: Limits, say: Callable[[str], None]
) -> dict[Case, str]:
    deadline = time.monotonic() + limits.compile_seconds
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)
    failures: dict[Case, str] = {}

    def compile_one(case: KernelCase) -> None:
        worker = idle.get()
        say(f"compiling {case.name}")
        try:
            worker.call(_compile, case, timeout=min(deadline - time.monotonic(), _CASE_SECONDS))
        except WorkerError as error:
            failures[case] = str(error)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(compile_one, cases))
    return failures
