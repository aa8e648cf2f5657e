"""What a suite is made of: cases, their results, and the targets that sum them up."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, ClassVar, NamedTuple

from cutlass_ops.bench.harness import Harness

OURS, FLOOR = "ours", "read"


@dataclass(frozen=True)
class Case(abc.ABC):
    """A row of a suite's table. Subclasses add the parameters as fields."""

    kind: ClassVar[str]  # Cases of one kind compile in the same round.
    label: ClassVar[str] = ""

    @property
    def name(self) -> str:
        """The label, and the parameters that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in dataclasses.fields(self))
        parameters = [f"{each.name}={value}" for each, value in values if value != each.default]
        return ",".join(filter(None, [self.label, *parameters]))

    def compile_jobs(self, harness: Harness) -> Mapping[Hashable, Callable[[], object]]:
        """Returns the work that may share the GPU with other cases'. Jobs with the same key run once."""
        return {}

    @abc.abstractmethod
    def measure(self, harness: Harness) -> "Result":
        """Checks and times the case, with the GPU to itself."""


@dataclass
class Result:
    case: Case
    microseconds: dict[str, float] = field(default_factory=dict)  # by column
    baselines: Sequence[str] = ()  # the columns that count towards the ratio
    optional_baselines: Sequence[str] = ()
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # other costs: by name, then by column
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each missing column
    note: str = ""
    failure: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON alone

    def ratio(self, versus: str | None = None, figure: str | None = None) -> float | None:
        """Returns one column's time or `figure` over ours: by default, the best baseline's."""
        values = self.figures.get(figure, {}) if figure else self.microseconds
        theirs = [values[name] for name in ([versus] if versus else self.baselines) if name in values]
        return min(theirs) / values[OURS] if theirs and values.get(OURS) and not self.failure else None


Results = Mapping[Case, Result]


@dataclass(frozen=True)
class Target:
    """A summary of some cases: the geometric mean of their ratios, or with `limit_ms` of our times.

    With `is_worst` it is the least of their ratios. With `figure` it is the worst case of that figure: of its ratios,
    or with `at_most` of our own values.
    """

    label: str
    cases: Sequence[Case]
    goal: float | None = None
    versus: str | None = None
    limit_ms: float | None = None
    figure: str | None = None
    at_most: float | None = None
    is_worst: bool = False

    def score(self, results: Results) -> "Score":
        passed = [results[case] for case in self.cases if case in results and not results[case].failure]
        values = [value for result in passed if (value := self._value(result)) is not None]
        shares = [share for result in passed if (share := result.ratio(FLOOR))]
        value = met = None
        if values:
            worst = min if self.at_most is None else max
            value = worst(values) if self.figure or self.is_worst else geometric_mean(values)
        if value is not None and len(values) == len(self.cases):
            limit = self.limit_ms or self.at_most
            met = value <= limit if limit is not None else value >= self.goal if self.goal else None
        return Score(self, value, met, geometric_mean(shares) if 0 < len(shares) == len(passed) else None, len(values))

    def _value(self, result: Result) -> float | None:
        if self.figure and self.at_most is not None:
            return result.figures.get(self.figure, {}).get(OURS)
        return result.microseconds[OURS] / 1000 if self.limit_ms else result.ratio(self.versus, self.figure)


class Score(NamedTuple):
    target: Target
    value: float | None
    met: bool | None  # None without a goal, and unless all of the target's cases were measured
    share_of_floor: float | None
    cases_measured: int


@dataclass
class Suite:
    name: str
    title: str
    targets: Sequence[Target]
    cases: Sequence[Case] = ()  # in the order in which they run; by default, those of the targets

    def __post_init__(self) -> None:
        self.cases = self.cases or list(dict.fromkeys(case for target in self.targets for case in target.cases))

    def rows(self, results: Results) -> list[Result]:
        return [results[case] for case in self.cases if case in results]

    def scores(self, results: Results) -> Iterator[Score]:
        """Yields the score of each target that has a result."""
        return (target.score(results) for target in self.targets if any(case in results for case in target.cases))
