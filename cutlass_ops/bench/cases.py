"""What a suite is made of: cases, their results, and the targets that sum them up."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cutlass_ops.bench.rivals.entry import MAX_AUTOTUNE

OURS = "ours"
FLOOR = "read"


@dataclass(frozen=True)
class Case:
    """A row of a suite's table. Subclasses add the parameters as fields."""

    label: ClassVar[str] = ""

    @property
    def name(self) -> str:
        """The label, and the parameters that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in dataclasses.fields(self))
        parameters = [f"{each.name}={value}" for each, value in values if value != each.default]
        return ",".join(filter(None, [self.label, *parameters]))


@dataclass
class Result:
    case: Case
    microseconds: dict[str, float] = field(default_factory=dict)  # by contender
    rivals: Sequence[str] = ()  # The other contenders are shown for comparison only.
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON alone
    failure: str | None = None
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # other costs: by name, then by contender
    optional_rivals: Sequence[str] = ()  # Those that were timed. They are among `rivals` only if the goal names them.

    def ratio(self, versus: str | None = None) -> float | None:
        """How many times faster ours is than one contender, or by default than the fastest rival."""
        times = [self.microseconds[name] for name in ([versus] if versus else self.rivals) if name in self.microseconds]
        return min(times) / self.microseconds[OURS] if times and not self.failure else None

    def figure_ratio(self, figure: str) -> float | None:
        """The best rival's figure over ours."""
        values = self.figures.get(figure, {})
        theirs = [values[name] for name in self.rivals if name in values]
        return min(theirs) / values[OURS] if theirs and values.get(OURS) else None


@dataclass(frozen=True)
class Target:
    """A geometric mean over the cases that `covers` accepts: of their ratios, or with `limit_ms` of our times.

    With `figure` it is the worst case of that figure: of its ratios, or with `at_most` of our own values.
    """

    label: str
    covers: Callable[[Any], bool]
    goal: float | None = None
    versus: str | None = None
    limit_ms: float | None = None
    figure: str | None = None
    at_most: float | None = None

    def value_of(self, result: Result) -> float | None:
        if self.figure is None:
            return result.ratio(self.versus) if self.limit_ms is None else result.microseconds[OURS] / 1000
        if self.at_most is None:
            return result.figure_ratio(self.figure)
        return result.figures.get(self.figure, {}).get(OURS)

    def summary(self, values: Sequence[float]) -> float | None:
        if self.figure is None:
            return _mean(values)
        return min(values, default=None) if self.at_most is None else max(values, default=None)


@dataclass(frozen=True)
class Score:
    target: Target
    value: float | None
    floor_share: float | None
    measured: int
    of: int

    @property
    def met(self) -> bool | None:
        """None without a goal, and unless every case that the target covers was measured."""
        if self.value is None or self.measured < self.of:
            return None
        for limit in (self.target.limit_ms, self.target.at_most):
            if limit is not None:
                return self.value <= limit
        return None if self.target.goal is None else self.value >= self.target.goal


@dataclass(frozen=True)
class Limits:
    jobs: int  # processes that compile at once
    compile_seconds: float = 900  # for a whole round of compiling
    unwanted: frozenset[str] = frozenset({MAX_AUTOTUNE})  # optional rivals


# Takes cases, its limits, and a way to say what it is doing. Yields a result a case, or newer ones.
Runner = Callable[[Sequence[Any], Limits, Callable[[str], None]], Iterator[Result]]


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    runner: Runner
    table: Sequence[Case]
    targets: Sequence[Target]
    pattern: re.Pattern[str] = field(default=re.compile(""))

    @property
    def cases(self) -> list[Case]:
        return [case for case in self.table if self.pattern.search(case.name)]

    def only(self, pattern: re.Pattern[str]) -> "Suite":
        return dataclasses.replace(self, pattern=pattern)

    def scores(self, results: Mapping[Case, Result]) -> Iterator[Score]:
        for target in self.targets:
            covered = [case for case in self.table if target.covers(case)]
            ran = [results[case] for case in covered if case in results]
            passed = [result for result in ran if not result.failure]
            values = [value for result in passed if (value := target.value_of(result)) is not None]
            shares = [share for result in passed if (share := result.ratio(FLOOR))]
            if ran:
                floor_share = _mean(shares) if len(shares) == len(passed) else None
                yield Score(target, target.summary(values), floor_share, len(values), len(covered))


def _mean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None
