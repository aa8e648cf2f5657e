"""Results as tables."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table

from cutlass_ops.bench.cases import FLOOR, OURS, Result, Results, Score, Suite
from cutlass_ops.bench.saved import Machine
from cutlass_ops.utils.errors import first_line


def show(machine: Machine, suites: Sequence[Suite], results: Results) -> None:
    """Prints a table for each suite, then the failures, then the targets."""
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    console.print(", ".join(f"{name} {value}" for name, value in machine.items() if value))
    summary = _table(["suite", "summary"], ["measured", "target", "", "of floor", "cases"])
    for suite in suites:
        if rows := suite.rows(results):
            console.print(f"\n{suite.name}: {suite.title} (µs)", style="bold", soft_wrap=True)
            console.print(_case_table(rows))
            for line in _lines_on_baselines(rows):
                console.print(line, soft_wrap=True)
            if any(row.figures for row in rows):
                console.print("", _figure_table(rows))
        for score in suite.scores(results):
            summary.add_row(suite.name, score.target.label, *_score_cells(score))

    failed = defaultdict(list)
    for result in results.values():
        if result.failure:
            failed[first_line(result.failure)].append((result.case.name, result.failure.strip().splitlines()))
    for (name, lines), *alike in failed.values():
        console.print(f"\nFailed: {name}" + (f" and {len(alike)} more" if alike else ""), style="bold red")
        shown = lines if len(lines) <= 24 else [*lines[:8], "... (the JSON has it all)", *lines[-15:]]
        console.print("\n".join(shown), soft_wrap=True)
    console.print("", summary)


def _table(left: Sequence[str], right: Sequence[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in left] + [Column(name, justify="right") for name in right]
    return Table(*columns, box=None, pad_edge=False)


def _case_table(rows: Sequence[Result]) -> Table:
    columns = sorted(dict.fromkeys(x for row in rows for x in row.microseconds), key=lambda x: (x != OURS, x == FLOOR))
    table = _table(["case"], [*columns, "ratio", "of floor", ""])
    for row in rows:
        times, ratio = [_format(row.microseconds.get(name), "{:.1f}") for name in columns], row.ratio()
        shares = _format(ratio, "{:.2f}×"), _format(row.ratio(FLOOR), "{:.0%}")
        style = "red" if row.failure else "yellow" if ratio and ratio < 1 else None
        table.add_row(row.case.name, *times, *shares, "FAILED" if row.failure else row.note, style=style)
    return table


def _lines_on_baselines(rows: Sequence[Result]) -> Iterator[str]:
    """Yields our mean ratio over each optional baseline, and the first reason for each column that is missing."""
    for name in dict.fromkeys(name for row in rows for name in row.optional_baselines):
        if ratios := [ratio for row in rows if (ratio := row.ratio(name))]:
            yield f"Over {name} in {len(ratios)} of {len(rows)} cases: {statistics.geometric_mean(ratios):.2f}×"
    for name in dict.fromkeys(name for row in rows for name in row.left_out):
        reasons = [row.left_out[name] for row in rows if name in row.left_out]
        yield f"Without {name} in {len(reasons)} of {len(rows)} cases: {first_line(reasons[0])[:200]}"


def _figure_table(rows: Sequence[Result]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row.figures))
    table = _table(["case", ""], [name.replace("_", " ") for name in names])
    for row in rows:
        for index, variant in enumerate(dict.fromkeys(each for values in row.figures.values() for each in values)):
            cells = [_format(row.figures.get(name, {}).get(variant), "{:.0f}") for name in names]
            table.add_row("" if index else row.case.name, variant, *cells, style="red" if row.failure else None)
    return table


def _score_cells(score: Score) -> list[str]:
    target = score.target
    if target.at_most is not None:
        figures = [_format(score.value, "{:g}"), f"≤ {target.at_most:g}"]
    elif target.limit_ms is not None:
        figures = [_format(score.value, "{:.1f} ms"), f"≤ {target.limit_ms:g} ms"]
    else:
        figures = [_format(score.value, "{:.2f}×"), _format(target.goal, "≥ {:.2f}×")]
    verdict = {True: "met", False: "MISSED", None: ""}[score.met]
    return [
        *figures,
        verdict,
        _format(score.share_of_floor, "{:.0%}"),
        f"{score.cases_measured} of {len(target.cases)}",
    ]


def _format(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)
