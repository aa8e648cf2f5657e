"""A report's records as tables, and a table as lines of text."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from cutlass_ops.report.records import Break, Checked, Left, Shapes
from cutlass_ops.report.words import abbreviated, percent, without_indices

WIDTH = 120
_GAP = "  "
# A model has hundreds, and stock is the right choice for most. In the short form they take one row for each reason.
PLAIN_MATMULS = ("aten.mm", "aten.addmm", "aten.sum.dim_IntList")


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def of_calls(title: str, columns: Sequence[str], calls: Iterable[Any]) -> Table:
    """Returns a table in which calls that differ only in their layer share a row."""
    groups = defaultdict(list)
    for call in calls:
        groups[call.op, *(_CELLS[column](call) for column in columns)].append(call)
    rows = []
    for (op, *cells), members in groups.items():
        if "modules" in columns:
            cells[columns.index("modules")] = abbreviated(call.module for call in members)
        rows.append((str(sum(getattr(call, "repeats", 1) for call in members)), op, *cells))
    return Table(("calls", title, *columns), rows)


def of_largest(largest: Iterable[Left]) -> Table:
    rows: list[tuple[str, ...]] = [
        (percent(x.bytes), x.op, percent(x.flops), str(x.calls), _file(x.source), x.modules, x.reason, x.advice)
        for x in largest
    ]
    return Table(("bytes", "largest left", "arithmetic", "calls", "source", "modules", "reason", "to do"), rows)


def of_breaks(breaks: Iterable[Break]) -> Table:
    rows: list[tuple[str, ...]] = [
        (_file(x.source), "the whole function" if x.skips_function else "this call", x.cause, x.advice or "-")
        for x in breaks
    ]
    return Table(("graph break", "runs uncompiled", "cause", "to do"), rows)


def lines_of(table: Table) -> Iterator[str]:
    """Yields the columns that fit the width side by side. A row's other cells follow it, each with its name."""
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    while len(widths) > 1 and sum(widths) + len(_GAP) * (len(widths) - 1) > WIDTH:
        widths.pop()
    indent = " " * min(widths[0] + len(_GAP), 7)

    def aligned(row: Iterable[str]) -> list[str]:
        return wrapped(_GAP.join(map(str.ljust, row, widths)).rstrip())

    yield from aligned(table.header)
    yield from aligned("-" * min(width, WIDTH) for width in widths)
    for row in table.rows:
        yield from aligned(row)
        below: list[str] = []
        for name, cell in list(zip(table.header, row, strict=True))[len(widths) :]:
            if cell == "-":
                continue
            if below and name not in _SENTENCES and len(joined := f"{below[-1]};{_GAP}{name}: {cell}") <= WIDTH:
                below[-1] = joined
            else:
                below += wrapped(f"{name}: {cell}", indent)
        yield from below


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=indent, subsequent_indent=indent + _GAP, break_on_hyphens=False)


def _outcome(check: Checked) -> str:
    if check.mismatch:
        return f"DISAGREES: {check.mismatch}"
    if check.why_unchecked:
        return f"not checked: {check.why_unchecked}"
    return "agrees" if check.runs else "did not run"


def _shapes(shapes: Shapes) -> str:
    """Formats the shapes of the two main operands. Beside a cache, the new key is not one."""
    shapes = {name: shapes[name] for name in ("q", "k_cache")} if {"q", "k_cache"} <= shapes.keys() else shapes
    return " ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in list(shapes.items())[:2]) or "-"


def _file(source: str) -> str:
    return PurePath(source).name or "-"


_SENTENCES = ("reason", "to do", "cause", "outcome")  # Each starts a line.
_CELLS: dict[str, Callable[[Any], str]] = {
    "source": lambda call: _file(call.source),
    "modules": lambda call: without_indices(call.module),
    "shapes": lambda call: _shapes(call.shapes),
    "folded in": lambda call: ", ".join(call.folded) or "-",
    "kernel": lambda call: call.kernel,
    "reason": lambda call: call.reason,
    "outcome": _outcome,
}
