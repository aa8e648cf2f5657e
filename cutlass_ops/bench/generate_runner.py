"""Runs `generate()` cases: every variant warms up at once, and then each in turn has the GPU to itself."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cutlass_ops.bench.cases import Limits, Result
from cutlass_ops.bench.generate_team import GenerationCase, GenerationTeam
from cutlass_ops.bench.generator import CHECKED_TOKENS, Float32, Generator
from cutlass_ops.bench.variant import open_teams
from cutlass_ops.bench.workload import FLOAT32

_MAX_CALLS = 3
_ENOUGH_SECONDS = 5  # of timed calls, after which a variant starts no other
_STEPS_BEFORE_PROFILE = 3


def run_generations(cases: Sequence[GenerationCase], limits: Limits, say: Callable[[str], None]) -> Iterator[Result]:
    """Yields a case again whenever more is known of it."""
    compiling = sum(recipe.static_cache for case in cases for recipe in case.recipes.values())
    with open_teams(GenerationTeam, cases, min(compiling, limits.jobs)) as teams:
        say(f"compiling {compiling} models, which takes minutes")
        _warm_up_all(teams, limits)
        yield from (team.result() for team in teams)
        for team, name in _by_rank(teams):
            say(f"measuring {name} on {team.case.name}")
            _measure(team, name)
            yield team.result()
            recipe, variant = team.case.recipes[name], team.variants[name]
            if recipe.is_ours and recipe.static_cache and name in team.calls:
                if profile := variant.ask("profile", _STEPS_BEFORE_PROFILE):
                    team.profiles[name] = profile
                yield team.result()
            variant.close()


def _by_rank(teams: Sequence[GenerationTeam]) -> list[tuple[GenerationTeam, str]]:
    """The first recipe of every case, then the second: a run that is cut short loses what matters least."""
    ranked = [(rank, team, name) for team in teams for rank, name in enumerate(team.case.recipes)]
    return [(team, name) for _, team, name in sorted(ranked, key=lambda entry: entry[0])]


def _warm_up_all(teams: Sequence[GenerationTeam], limits: Limits) -> None:
    deadline = time.monotonic() + limits.compile_seconds
    turns = {team: threading.Lock() for team in teams}  # among those that compile no model, to spare memory

    def warm_up(team: GenerationTeam, name: str) -> None:
        case, variant, recipe = team.case, team.variants[name], team.case.recipes[name]
        variant.build(partial(Generator, new_tokens=case.new_tokens, recipe=recipe), case.setup, deadline)
        if recipe.static_cache:
            variant.compile(CHECKED_TOKENS, deadline)
            return
        with turns[team]:  # A growing cache has a new shape at each step, and cuDNN makes a plan for each shape.
            variant.compile(case.new_tokens, deadline)

    def judge(team: GenerationTeam) -> None:
        variant = team.variants[FLOAT32]
        variant.build(partial(Float32, new_tokens=team.case.new_tokens), team.case.setup, deadline)
        with turns[team]:
            if not variant.failures and (logits := variant.ask("outputs", CHECKED_TOKENS)) is not None:
                team.logits[FLOAT32] = logits
            variant.close()

    threads = ThreadPoolExecutor(limits.jobs)
    try:
        tasks = [threads.submit(judge, team) for team in teams]
        tasks += [threads.submit(warm_up, team, name) for team, name in _by_rank(teams)]
        for task in tasks:
            task.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _measure(team: GenerationTeam, name: str) -> None:
    variant = team.variants[name]
    variant.wake()
    if (logits := variant.ask("outputs", CHECKED_TOKENS)) is None:
        return
    team.logits[name] = logits
    calls: list[dict[str, float]] = []
    while len(calls) < _MAX_CALLS and sum(call["whole"] for call in calls) < _ENOUGH_SECONDS:
        if (call := variant.ask("time_call", team.case.new_tokens)) is None:
            return
        calls.append(call)
    team.calls[name] = calls
