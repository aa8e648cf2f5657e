"""A case that is one call of an op: it is checked against fp32, then timed beside its baselines in CUDA graphs."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from cutlass_ops.bench.baselines import Adapter, Calls, is_installed
from cutlass_ops.bench.cases import FLOOR, OURS, Case, Result
from cutlass_ops.bench.harness import Harness
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.reference import worst_row_error
from cutlass_ops.tuning.timing import copies_needed, time_interleaved
from cutlass_ops.utils.worker import WorkerError

_BASELINES_LEEWAY = 4  # A baseline is checked to show that it solves the same problem, not to grade its rounding.
_COMPILE_SECONDS, _MEASURE_SECONDS = 90, 60  # A case that takes longer has hung.
_OPTIONAL_SECONDS = 600  # for each optional baseline, which may run nvcc or time dozens of templates


@dataclass
class Problem:
    """Several ways to compute one result."""

    ours: Calls
    baselines: dict[str, Calls]
    expected: Callable[[], Tensor]
    tolerance: float  # for the worst row's relative error
    floor_bytes: int | None
    easier: dict[str, Calls] = field(default_factory=dict)  # ours, on easier forms of the problem
    comparable: Callable[[Any], Tensor] = lambda result: result  # gives a result the expected form, untimed
    deterministic: Callable[[], "Problem"] | None = None  # stands in for the check of baselines that are random


@dataclass(frozen=True)
class KernelCase(Case):
    kind = "kernel"
    counted: ClassVar[Sequence[str]] = ()  # the optional baselines that count towards the ratio

    @abc.abstractmethod
    def problem(self, make: Inputs) -> Problem: ...

    def optional_baselines(self) -> dict[str, Adapter]:
        return {}

    def compile_jobs(self, harness: Harness) -> dict[Hashable, Callable[[], object]]:
        jobs: dict[Hashable, Callable[[], object]] = {}
        jobs[self] = partial(harness.compile, _COMPILE_SECONDS, _compile, self, harness.options.ours_only)
        for name in filter(is_installed, self._wanted(harness)):
            jobs[self, name] = partial(harness.compile, _OPTIONAL_SECONDS, _compile_optional, self, name)
        return jobs

    def measure(self, harness: Harness) -> Result:
        """If the process is lost or a capture fails, tries again with fewer optional baselines."""
        if self in harness.errors:
            return Result(self, failure=harness.errors[self])
        wanted, errors = self._wanted(harness), list[str]()
        absent = {name: "it is not installed" for name in wanted if not is_installed(name)}
        absent |= {name: f"in compiling, {error}" for name in wanted if (error := harness.errors.get((self, name)))}
        present = [name for name in wanted if name not in absent]
        for count in range(len(present), -1, -1):
            seconds = _MEASURE_SECONDS + count * min(_OPTIONAL_SECONDS, harness.options.compile_seconds)
            for chosen in itertools.combinations(present, count):
                try:
                    result = harness.timer.call(_measure, self, chosen, harness.options.ours_only, timeout=seconds)
                except WorkerError as error:
                    errors.append(str(error))
                    harness.timer.close()  # A failed capture leaves the allocator in a bad state.
                else:
                    result.left_out |= absent | {x: f"in timing, {errors[0]}" for x in present if x not in chosen}
                    return result
        return Result(self, failure=errors[-1])

    def _wanted(self, harness: Harness) -> list[str]:
        options = harness.options
        return [name for name in self.optional_baselines() if not (options.ours_only or name in options.unwanted)]


def check(case: Case, problem: Problem, optional: Mapping[str, Adapter] = {}) -> tuple[Result, dict[str, Calls]]:
    """Returns a result without times, and the calls to time. A baseline that raises or is wrong is left out."""
    result, expected = Result(case), problem.expected()
    timed = {OURS: problem.ours, **problem.easier}
    errors = {name: worst_row_error(problem.comparable(calls[0]()), expected) for name, calls in timed.items()}
    result.details["worst_row_error"] = errors
    if (worst := max(errors.values())) > problem.tolerance:
        result.failure = f"wrong result: the worst row is off by {worst:.3g}, and {problem.tolerance:.3g} is allowed"
        return result, {}
    for name in (*problem.baselines, *optional):
        try:
            adapter = optional.get(name)
            calls, comparable = adapter(problem.ours) if adapter else (problem.baselines[name], problem.comparable)
            errors[name] = worst_row_error(comparable(calls[0]()), expected)
            if problem.deterministic:
                other = problem.deterministic()
                errors[name] = worst_row_error(other.baselines[name][0](), other.expected())
        except Exception as error:  # Another library may fail in any way, even as it is imported.
            result.left_out[name] = f"{type(error).__name__}: {error}"
        else:
            if errors[name] > _BASELINES_LEEWAY * problem.tolerance:
                result.left_out[name] = "its result is wrong"
            else:
                timed[name] = calls
    result.baselines = [name for name in timed if name in problem.baselines]
    result.optional_baselines = [name for name in timed if name in optional]
    return result, timed


def _pose(case: KernelCase, make: Inputs, ours_only: bool) -> Problem:
    torch.manual_seed(0)
    problem = case.problem(make)
    if ours_only:
        problem.baselines, problem.easier, problem.floor_bytes = {}, {}, None
    return problem


def _measure(case: KernelCase, optional: Sequence[str], ours_only: bool) -> Result:
    from cutlass_ops.bench.floor import read_calls  # Triton comes only with PyTorch's GPU builds.

    torch.cuda.empty_cache()
    problem = _pose(case, Inputs("cuda", copies_needed), ours_only)
    result, timed = check(case, problem, {name: case.optional_baselines()[name] for name in optional})
    result.baselines = [*result.baselines, *(name for name in case.counted if name in timed)]
    if not result.failure:
        floor = {FLOOR: read_calls(problem.floor_bytes)} if problem.floor_bytes else {}
        result.microseconds = time_interleaved(timed | floor)
    return result


def _compile(case: KernelCase, ours_only: bool) -> None:
    with contextlib.suppress(torch.OutOfMemoryError):  # The card is shared now, and will not be when it counts.
        problem = _pose(case, Inputs("cuda"), ours_only)
        for calls in (problem.ours, *problem.easier.values()):
            calls[0]()
        torch.cuda.synchronize()
        for calls in problem.baselines.values():
            with contextlib.suppress(Exception):  # `check` reports it.
                calls[0]()
        del problem, calls
    torch.cuda.empty_cache()


def _compile_optional(case: KernelCase, name: str) -> None:
    with contextlib.suppress(Exception):  # `check` reports it.
        case.optional_baselines()[name](case.problem(Inputs("cuda")).ours).calls[0]()
    torch.cuda.empty_cache()
