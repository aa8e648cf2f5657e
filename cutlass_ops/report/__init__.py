"""What `explain` and `record` give back: how much of the work runs on our ops, which calls do not, and why."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

from cutlass_ops.report import tables
from cutlass_ops.report.records import (
    Break,
    Checked,
    Cost,
    Coverage,
    Drawing,
    GraphNode,
    Left,
    MismatchError,
    Routed,
    Shapes,
    Skipped,
)
from cutlass_ops.report.tables import Table
from cutlass_ops.report.words import abbreviated, amount, counted, duration, percent

__all__ = [
    "Break", "Checked", "Coverage", "Drawing", "GraphNode", "Left", "MismatchError", "Report", "Routed", "Shapes",
    "Skipped",
]  # fmt: skip

_JSON_VERSION = 1
_MOST_LEFT = 5


@dataclass(repr=False)
class Report:
    """What the pass did. With several graphs, `before`, `after` and `code` hold one after the other."""

    rewrites: list[Routed] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unfused: list[Skipped] = field(default_factory=list)  # fusions whose pattern was found, but that were not made
    before: str = ""  # the graph as our pass found it
    after: str = ""  # and as it left it
    code: str = ""  # Inductor's wrapper
    graphs: int = 0
    checked: list[Checked] = field(default_factory=list)  # in the check mode
    drawings: list[Drawing] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    card: str | None = None  # the name of the GPU that the floor is for
    launches: int = 0
    layer_launches: list[int] = field(default_factory=list)  # those of each layer
    subject: str = ""  # for a transformers model, the pass that was compiled
    notes: list[str] = field(default_factory=list)  # and what `optimize` says of it

    @property
    def coverage(self) -> Coverage:
        """The routed share of the matmuls' and attention's work; 0 if there is none."""
        return self._share_of(self.rewrites)

    @property
    def floor_us(self) -> float | None:
        """The least time in which the card could run each graph's matmuls and attention once."""
        return _total(self._calls, "floor_us") if self.card else None

    @property
    def launches_per_layer(self) -> int | None:
        """The median over the layers, which are the members of a numbered list of modules."""
        return statistics.median_high(self.layer_launches) if self.layer_launches else None

    @property
    def largest_left(self) -> list[Left]:
        """The largest groups of skipped calls, each by the greater of its two shares."""
        groups = defaultdict(list)
        for call in self.skipped:
            groups[call.op, call.reason, call.advice].append(call)
        left = []
        for (op, reason, advice), calls in groups.items():
            calls.sort(key=lambda call: -call.bytes)
            origin = calls[0].source, abbreviated(call.module for call in calls)
            left.append(Left(op, _count(calls), *self._share_of(calls), *origin, reason, advice))
        return sorted(left, key=lambda each: -max(each.bytes, each.flops))[:_MOST_LEFT]

    def __repr__(self) -> str:
        return self._text(self._short_tables())

    def to_text(self) -> str:
        """Returns longer tables than `print(report)`: every row has its source line and its modules."""
        return self._text(self.tables())

    def to_json(self) -> str:
        data = {
            "version": _JSON_VERSION,
            "coverage": self.coverage._asdict(),
            "floor_us": self.floor_us,
            "launches_per_layer": self.launches_per_layer,
            "largest_left": list(map(asdict, self.largest_left)),
            **asdict(self),
        }
        for check in data["checked"]:  # JSON has no infinity.
            check["worst"] = check["worst"] if math.isfinite(check["worst"]) else None
        return json.dumps(data, allow_nan=False)

    def to_html(self, title: str = "cutlass_ops") -> str:
        """Returns one page that needs no other file and no network."""
        from cutlass_ops.report.page import render

        return render(self, title)

    def summary(self) -> str:
        """Returns the lines that the report opens with."""
        if not self.graphs and self.breaks:
            return f"cutlass_ops saw no graph, after {counted(len(self.breaks), 'graph break')}."
        if not self.graphs:
            return (
                "cutlass_ops saw no graph: nothing was compiled with "
                'backend="cutlass_ops" or after enable(), or it had been compiled before.'
            )
        moved, flops = (_total(self._calls, name) for name in ("bytes", "flops"))
        if moved:
            bytes_share, flops_share = map(percent, self.coverage)
            opening = f"cutlass_ops takes {bytes_share} of the bytes and {flops_share} of the arithmetic"
            floor = "unknown without a GPU or a target" if self.floor_us is None else duration(self.floor_us)
            lines = [
                f"{opening} of the matmuls and attention",
                f"floor: {floor}{f' on {self.card}' * bool(self.card)}, "
                f"for {amount(moved, 'B')} and {amount(flops, 'FLOP')}"
                + ", if each graph runs once"
                * (self.graphs > 1 and not self.subject),
            ]
        else:
            lines = ["cutlass_ops found no matmul and no attention"]
        if self.launches:
            per_layer = f"{self.launches_per_layer} a layer, " * bool(self.layer_launches)
            lines.append(f"launches: {per_layer}{self.launches} in all")
        breaks = f", with {counted(len(self.breaks), 'graph break')}; what runs uncompiled is not counted"
        lines.append(
            f"calls: {_count(self.rewrites)} routed, {_count(self.skipped)} left to stock, "
            f"in {counted(self.graphs, 'graph')}{breaks * bool(self.breaks)}"
        )
        return "\n".join(lines + [f"this is {self.subject}"] * bool(self.subject))

    def opening_tables(self) -> list[Table]:
        """Returns the tables of what the user could change, if they have rows."""
        return _with_rows(tables.of_largest(self.largest_left), tables.of_breaks(self.breaks))

    def tables(self) -> list[Table]:
        """Returns the tables of calls that have rows."""
        return _with_rows(
            tables.of_calls("routed to", ("source", "modules", "folded in", "shapes", "kernel"), self.rewrites),
            tables.of_calls("left to stock", ("source", "modules", "shapes", "reason"), self.skipped),
            tables.of_calls("not fused", ("source", "modules", "reason"), self.unfused),
            tables.of_calls("checked", ("source", "modules", "outcome"), self.checked),
        )

    def _short_tables(self) -> list[Table]:
        plain = [replace(call, op=call.reason) for call in self.skipped if call.op in tables.PLAIN_MATMULS]
        others = [call for call in self.skipped if call.op not in tables.PLAIN_MATMULS]
        return _with_rows(
            tables.of_calls("routed to", ("source", "folded in", "shapes", "kernel"), self.rewrites),
            tables.of_calls("left to stock", ("source", "shapes", "reason"), others),
            tables.of_calls("plain matmuls left to stock", (), plain),
            tables.of_calls("not fused", ("reason",), self.unfused),
            tables.of_calls("checked", ("source", "modules", "outcome"), self.checked),
        )

    def _text(self, calls: list[Table]) -> str:
        blocks = [
            [line for text in self.summary().splitlines() for line in tables.wrapped(text)],
            *map(tables.lines_of, self.opening_tables()),
            [line for note in self.notes for line in tables.wrapped(note)],
            *map(tables.lines_of, calls),
        ]
        return "\n\n".join(filter(None, map("\n".join, blocks)))

    @property
    def _calls(self) -> list[Cost]:
        return [*self.rewrites, *self.skipped]

    def _share_of(self, calls: Iterable[Cost]) -> Coverage:
        return Coverage(*(_total(calls, name) / (_total(self._calls, name) or 1) for name in Coverage._fields))


def _total(calls: Iterable[Cost], name: str) -> float:
    return sum(getattr(call, name) * call.repeats for call in calls)


def _count(calls: Iterable[Cost]) -> int:
    return sum(call.repeats for call in calls)


def _with_rows(*found: Table) -> list[Table]:
    return [table for table in found if table.rows]
