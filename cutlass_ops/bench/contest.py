"""Runs kernel cases: compiles them all in parallel, then checks and times each one alone on the GPU."""

import abc
import contextlib
import itertools
import os
import queue
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutlass_ops.bench.cases import FLOOR, OURS, Case, Limits, Result
from cutlass_ops.bench.forced import forced
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE, NOT_INSTALLED, Adapter, Calls, is_installed
from cutlass_ops.tuning.timing import copies_needed, time_interleaved
from cutlass_ops.utils.worker import Worker, WorkerError

# A rival is checked to show that it solves the same problem, not to grade its rounding.
_RIVALS_LEEWAY = 4
# A compiled rival is stock's own work, and the cores are shared out among the workers already.
_ENVIRONMENT = {"CUTLASS_OPS_ROUTE": "never", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_CASE_SECONDS = 90  # A case that compiles for longer has hung.
_MEASURE_SECONDS = 60
_OPTIONAL_SECONDS = 600  # for each optional rival, which may run nvcc or time dozens of templates
_WRONG = "its result is wrong"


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
    named_in_goal: ClassVar[Sequence[str]] = ()  # the optional rivals that count towards the ratio

    @property
    def optional_rivals(self) -> dict[str, Adapter]:
        return {}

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
                left_out[name] = _WRONG
    wrong = f"wrong result: the worst row is off by {worst:.3g}, and {contest.tolerance:.3g} is allowed"
    return Result(
        case,
        rivals=[name for name in contest.rivals if name not in left_out],
        note=_note(left_out),
        details={"worst_row_error": errors, "left_out": left_out},
        failure=wrong if worst > contest.tolerance else None,
    )


def admit(case: KernelCase, contest: Contest, result: Result, names: Sequence[str]) -> dict[str, Calls]:
    """The calls of those of these optional rivals that run and are right. `result` is told of them all."""
    admitted = {}
    for name in names:
        try:
            entry = case.optional_rivals[name](contest.ours)
            error = worst_row_error(entry.comparable(entry.calls[0]()), contest.expected())
        except Exception as raised:  # Another library may fail in any way, even as it is imported.
            _leave_out(result, {name: f"{type(raised).__name__}: {raised}"})
            continue
        result.details["worst_row_error"][name] = error
        if error > _RIVALS_LEEWAY * contest.tolerance:
            _leave_out(result, {name: _WRONG})
        else:
            admitted[name] = entry.calls
    result.optional_rivals = list(admitted)
    result.rivals = [*result.rivals, *(name for name in admitted if name in case.named_in_goal)]
    return admitted


def _leave_out(result: Result, reasons: Mapping[str, str]) -> None:
    left_out = result.details.setdefault("left_out", {})
    left_out.update(reasons)
    result.note = _note(left_out)


def _note(left_out: Mapping[str, str]) -> str:
    names = [name for name, reason in left_out.items() if reason != NOT_INSTALLED]
    return f"without {', '.join(names)}" if names else ""


def measure(case: KernelCase, optional: Sequence[str] = ()) -> Result:
    """Checks and times one case in this process, on whichever family of kernels the environment selects."""
    from cutlass_ops.bench.floor import read_calls  # Triton comes only with PyTorch's GPU builds.

    torch.cuda.empty_cache()
    torch.manual_seed(0)
    contest = case.contest("cuda", copies_needed)
    result = check(case, contest)
    if not result.failure:
        rivals = {name: contest.rivals[name] for name in result.rivals}
        rivals |= admit(case, contest, result, optional)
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


def _compile_optional(case: KernelCase, name: str) -> None:
    with contextlib.suppress(Exception):  # `admit` reports it.
        case.optional_rivals[name](case.contest("cuda", lambda nbytes: 1).ours).calls[0]()
    torch.cuda.empty_cache()


def run_contests(cases: Sequence[KernelCase], limits: Limits, say: Callable[[str], None]) -> Iterator[Result]:
    wanted = {case: [name for name in case.optional_rivals if name not in limits.unwanted] for case in cases}
    absent = {case: {name: NOT_INSTALLED for name in wanted[case] if not is_installed(name)} for case in cases}
    with contextlib.ExitStack() as stack:
        environment = helpers_environment = forced() | _ENVIRONMENT
        if any(MAX_AUTOTUNE in names for names in wanted.values()):
            # What Inductor chooses on a shared card is noise. The timer gets the helpers' kernels, and chooses anew.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            environment = environment | {"TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", f"{scratch}/triton")}
            helpers_environment = environment | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"}
        timer = stack.enter_context(Worker(environment))
        helpers = [stack.enter_context(Worker(helpers_environment)) for _ in range(min(limits.jobs, len(cases)) - 1)]
        failures = {}
        if helpers:
            failures = _compile_all(
                _compile, [(case,) for case in cases], [timer, *helpers], _CASE_SECONDS, limits, say
            )
            sound = (case for case in cases if (case,) not in failures)
            jobs = [(case, name) for case in sound for name in wanted[case] if name not in absent[case]]
            jobs.sort(key=lambda job: job[1] not in job[0].named_in_goal)  # Time may run out.
            lost = _compile_all(_compile_optional, jobs, helpers, _OPTIONAL_SECONDS, limits, say)
            for (case, name), reason in lost.items():
                absent[case][name] = f"in compiling, {reason}"
        for worker in helpers:
            worker.close()
        for case in cases:
            say(case.name)
            if (case,) in failures:
                yield Result(case, failure=failures[(case,)])
                continue
            result = _measure_with(timer, case, [name for name in wanted[case] if name not in absent[case]], limits)
            _leave_out(result, absent[case])
            yield result


def _measure_with(timer: Worker, case: KernelCase, optional: Sequence[str], limits: Limits) -> Result:
    """If the process is lost or a capture fails, tries with fewer optional rivals. The case fails only without any."""
    seconds_each = min(_OPTIONAL_SECONDS, limits.compile_seconds)
    errors: list[str] = []
    for count in range(len(optional), -1, -1):
        for chosen in itertools.combinations(optional, count):
            try:
                result = timer.call(measure, case, chosen, timeout=_MEASURE_SECONDS + count * seconds_each)
            except WorkerError as error:
                errors.append(str(error))
                if chosen:
                    timer.close()  # A failed capture leaves the allocator in a bad state.
            else:
                _leave_out(result, {name: f"in timing, {errors[0]}" for name in optional if name not in chosen})
                return result
    return Result(case, failure=errors[-1])


def _compile_all(
    function: Callable[..., None],
    jobs: Sequence[tuple[Any, ...]],
    workers: Sequence[Worker],
    seconds_each: float,
    limits: Limits,
    say: Callable[[str], None],
) -> dict[tuple[Any, ...], str]:
    """One round. A job is the function's arguments, of which the first is a case. Returns the failures."""
    deadline = time.monotonic() + limits.compile_seconds
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)
    failures: dict[tuple[Any, ...], str] = {}

    def compile_one(job: tuple[Any, ...]) -> None:
        worker = idle.get()
        say(" ".join(["compiling", job[0].name, *job[1:]]))
        try:
            worker.call(function, *job, timeout=min(deadline - time.monotonic(), seconds_each))
        except WorkerError as error:
            failures[job] = str(error)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(compile_one, jobs))
    return failures
