"""Results as tables and as JSON."""

import dataclasses
import math
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from cutlass_ops.bench.cases import FLOOR, OURS, Case, Result, Score, Suite
from cutlass_ops.utils.errors import first_line

Results = Mapping[Case, Result]

_REASON_LENGTH = 200


def new_console(machine: Mapping[str, str | None]) -> Console:
    """It has said what the results are of."""
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    console.print(", ".join(f"{name} {value}" for name, value in machine.items() if value))
    return console


def show(console: Console, suites: Sequence[Suite], results: Results) -> None:
    """A table a suite, then the failures, then the targets."""
    for suite in suites:
        if rows := [results[case] for case in suite.cases if case in results]:
            console.print(f"\n{suite.name}: {suite.title} (µs)", style="bold", soft_wrap=True)
            console.print(_case_table(rows))
            for line in _lines_on_rivals(rows):
                console.print(line, soft_wrap=True)
            if any(row.figures for row in rows):
                console.print()
                console.print(_figure_table(rows))

    failed: dict[str, list[Result]] = {}
    for result in results.values():
        if result.failure:
            failed.setdefault(first_line(result.failure), []).append(result)
    for first, *alike in failed.values():
        others = f" and {len(alike)} more" if alike else ""
        console.print(f"\nFailed: {first.case.name}{others}", style="bold red")
        console.print(_shortened(first.failure or ""), soft_wrap=True)

    table = _table(["suite", "summary"], ["measured", "target", "", "of floor", "cases"])
    for suite in suites:
        for score in suite.scores(results):
            table.add_row(suite.name, score.target.label, *_score_cells(score))
    console.print()
    console.print(table)


def as_json(suites: Sequence[Suite], results: Results) -> dict[str, Any]:
    return {
        suite.name: {
            "targets": [_score_json(score) for score in suite.scores(results)],
            "cases": [_result_json(results[case]) for case in suite.cases if case in results],
        }
        for suite in suites
    }


def _table(left: Sequence[str], right: Sequence[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in left] + [Column(name, justify="right") for name in right]
    return Table(*columns, box=None, pad_edge=False)


def _case_table(rows: Sequence[Result]) -> Table:
    contenders = sorted(
        dict.fromkeys(name for row in rows for name in row.microseconds), key=lambda name: (name != OURS, name == FLOOR)
    )
    table = _table(["case"], [*contenders, "ratio", "of floor", ""])
    for row in rows:
        times = [_format(row.microseconds.get(name), "{:.1f}") for name in contenders]
        ratio = row.ratio()
        figures = _format(ratio, "{:.2f}×"), _format(row.ratio(FLOOR), "{:.0%}")
        style = "red" if row.failure else "yellow" if ratio and ratio < 1 else None
        table.add_row(row.case.name, *times, *figures, "FAILED" if row.failure else row.note, style=style)
    return table


def _lines_on_rivals(rows: Sequence[Result]) -> Iterator[str]:
    """How we compare with each optional rival, and why any rival was left out."""
    for name in dict.fromkeys(name for row in rows for name in row.optional_rivals):
        if ratios := [ratio for row in rows if (ratio := row.ratio(name))]:
            yield f"Over {name}: {statistics.geometric_mean(ratios):.2f}× in {_cases(len(ratios))}"
    reasons: dict[str, list[str]] = {}
    for row in rows:
        for name, reason in row.details.get("left_out", {}).items():
            # A model's variant has its reasons by what it was doing.
            reasons.setdefault(name, []).append(next(iter(reason.values())) if isinstance(reason, dict) else reason)
    for name, texts in reasons.items():
        firsts = list(dict.fromkeys(first_line(text)[:_REASON_LENGTH] for text in texts))
        more = f" (the JSON has {len(firsts) - 1} more)" if firsts[1:] else ""
        yield f"Without {name} in {_cases(len(texts))}: {firsts[0]}{more}"


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"


def _figure_table(rows: Sequence[Result]) -> Table:
    """A line for each contender of each case."""
    names = list(dict.fromkeys(name for row in rows for name in row.figures))
    table = _table(["case", ""], [name.replace("_", " ") for name in names])
    for row in rows:
        for index, contender in enumerate(dict.fromkeys(who for values in row.figures.values() for who in values)):
            cells = [_format(row.figures.get(name, {}).get(contender), "{:.0f}") for name in names]
            table.add_row("" if index else row.case.name, contender, *cells, style="red" if row.failure else None)
    return table


def _score_cells(score: Score) -> list[str]:
    target = score.target
    if target.at_most is not None:
        figures = [_format(score.value, "{:g}"), f"≤ {target.at_most:g}"]
    elif target.limit_ms is None:
        figures = [_format(score.value, "{:.2f}×"), _format(target.goal, "≥ {:.2f}×")]
    else:
        figures = [_format(score.value, "{:.1f} ms"), f"≤ {target.limit_ms:g} ms"]
    verdict = {True: "met", False: "MISSED", None: ""}[score.met]
    return [*figures, verdict, _format(score.floor_share, "{:.0%}"), f"{score.measured} of {score.of}"]


def _format(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)


def _shortened(failure: str) -> str:
    lines = failure.strip().splitlines()
    return "\n".join(lines if len(lines) <= 24 else [*lines[:8], "... (the JSON has it all)", *lines[-15:]])


def _score_json(score: Score) -> dict[str, Any]:
    target = score.target
    return {
        "label": target.label,
        "value": score.value,
        "goal": target.goal,
        "limit_ms": target.limit_ms,
        "at_most": target.at_most,
        "met": score.met,
        "share_of_floor": score.floor_share,
        "cases_measured": score.measured,
        "cases": score.of,
    }


def _result_json(result: Result) -> dict[str, Any]:
    return {
        "name": result.case.name,
        "parameters": dataclasses.asdict(result.case),
        "microseconds": result.microseconds,
        "rivals": list(result.rivals),
        "optional_rivals": list(result.optional_rivals),
        "note": result.note,
        "ratio": result.ratio(),
        "share_of_floor": result.ratio(FLOOR),
        "failure": result.failure,
        "figures": result.figures,
        **_finite(result.details),
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
