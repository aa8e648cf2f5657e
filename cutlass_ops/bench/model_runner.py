"""Runs whole-model cases: one round of compiling, then measurements with the GPU left to one process at a time.

The card cannot hold all the models, so a process gives up its weights once it has compiled, and makes them again
when its turn comes.
"""

import contextlib
import importlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from torch import Tensor

from cutlass_ops.bench.cases import OURS, Limits, Result
from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE
from cutlass_ops.bench.team import ModelCase, Team
from cutlass_ops.bench.variant import Variant, open_teams
from cutlass_ops.bench.workload import FLOAT32, Setup, Workload, release_memory
from cutlass_ops.utils.worker import Worker, WorkerError

_ROUNDS = 5
_MAX_AWAKE = 12  # processes that hold a model while some are measured


def run_models(cases: Sequence[ModelCase], limits: Limits, say: Callable[[str], None]) -> Iterator[Result]:
    groups = [list(group) for _, group in itertools.groupby(cases, lambda case: (case.workload, case.setup))]
    processes = sum(len(group[0].variants) for group in groups)
    with open_teams(Team, groups, min(processes, limits.jobs)) as teams:
        say(f"compiling {processes} models, which takes minutes")
        _compile_all(teams, limits)
        if MAX_AUTOTUNE not in limits.unwanted:
            for team in teams:  # One at a time, since it chooses its kernels by timing them.
                say(f"compiling {team.first.name} with max-autotune")
                variant = team.add(MAX_AUTOTUNE, os.cpu_count() or 1)
                deadline = time.monotonic() + limits.compile_seconds
                variant.build(team.first.workload, team.first.setup, deadline)
                variant.compile(team.first.length, deadline)
        for wave in _waves(teams, min(limits.jobs, _MAX_AWAKE)):
            say(f"measuring {wave[0].first.name} and those after it")
            _measure(wave)
            for team in wave:
                yield from map(team.result, team.cases)
            _side_by_side(wave, lambda team, variant: variant.close())


def _compile_all(teams: Sequence[Team], limits: Limits) -> None:
    deadline = time.monotonic() + limits.compile_seconds

    def cold_start(team: Team, variant: Variant) -> None:
        variant.build(team.first.workload, team.first.setup, deadline)
        variant.compile(team.first.length, deadline)

    def warm_start(team: Team, variant: Variant, cold: Future[None]) -> None:
        variant.build(team.first.workload, team.first.setup, deadline)  # The imports need not wait for the caches.
        variant.park()
        cold.result()
        if team.variants[OURS].first_step:
            variant.wake()
            variant.compile(team.first.length, deadline)
        variant.close()

    def once_parked(cold: dict[tuple[Team, str], Future[None]]) -> Iterator[Team]:
        """A team's float32 model takes the memory that its variants gave up."""
        for team in finishing:
            wait([cold[team, name] for name in team.variants])
            yield team

    # FP8 goes first, as it takes longest: torchao has Inductor tune every small kernel.
    starting = sorted(teams, key=lambda team: team.first.setup.weights != "fp8")
    finishing = sorted(teams, key=lambda team: team.first.setup.weights == "fp8")
    threads = ThreadPoolExecutor(limits.jobs)
    try:
        cold = {
            (team, name): threads.submit(cold_start, team, variant)
            for team in starting
            for name, variant in team.variants.items()
        }
        float32 = threads.submit(_run_in_float32, once_parked(cold))
        warm = [threads.submit(warm_start, team, team.warm, cold[team, OURS]) for team in finishing if team.warm]
        for task in (*cold.values(), float32, *warm):
            task.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _run_in_float32(teams: Iterable[Team]) -> None:
    with Worker({}) as worker:
        with contextlib.suppress(WorkerError):  # If it matters, the calls below say so.
            worker.call(_import_transformers, timeout=120)
        for team in teams:
            lengths = [case.length for case in team.cases]
            try:
                outputs = worker.call(_float32_outputs, team.first.workload, team.first.setup, lengths, timeout=120)
            except WorkerError as error:
                team.float32_failure = str(error)
                worker.close()  # It may hold a model.
            else:
                for length, each in zip(lengths, outputs, strict=True):
                    team.keep(FLOAT32, "outputs", length, each)


def _import_transformers() -> None:
    importlib.import_module("transformers.modeling_utils")


def _float32_outputs(workload: type[Workload], setup: Setup, lengths: Sequence[int]) -> list[Tensor]:
    outputs = list(map(workload(setup, FLOAT32).outputs, lengths))
    release_memory()
    return outputs


def _waves(teams: Sequence[Team], processes: int) -> list[list[Team]]:
    waves: list[list[Team]] = []
    for team in teams:
        if not waves or sum(len(each.variants) for each in (*waves[-1], team)) > processes:
            waves.append([])
        waves[-1].append(team)
    return waves


def _measure(wave: Sequence[Team]) -> None:
    def wake_and_check(team: Team, variant: Variant) -> None:
        variant.wake()
        team.ask(variant, "peak_bytes", team.first.length)
        for case in team.cases:
            team.ask(variant, "outputs", case.length)

    def in_turn(method: str, rounds: int) -> None:
        for team in wave:
            for case, _, variant in itertools.product(team.cases, range(rounds), team.variants.values()):
                team.ask(variant, method, case.length)

    _side_by_side(wave, wake_and_check)
    in_turn("time_steps", _ROUNDS)
    # The profiler slows what follows it, so it comes last. It takes seconds to start, which all spend together.
    _side_by_side(wave, lambda team, variant: variant.ask("profile", team.first.length))
    in_turn("profile", 1)


def _side_by_side(teams: Sequence[Team], work: Callable[[Team, Variant], object]) -> None:
    members = [(team, variant) for team in teams for variant in team.variants.values()]
    with ThreadPoolExecutor(len(members)) as threads:
        list(threads.map(lambda member: work(*member), members))
