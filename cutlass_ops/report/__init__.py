"""What `explain` and `record` give back: which calls run on our ops, which do not, and why."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import NamedTuple

# By argument name. A dynamic size is given as its symbol, such as "s0".
Shapes = dict[str, tuple[int | str, ...]]

# A model has hundreds, and stock is the right choice for most. They print as one row for each reason.
_PLAIN_MATMULS = ("aten.mm", "aten.addmm", "aten.sum.dim_IntList")
_JSON_VERSION = 1
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a module's path that is a number
_MAX_PATHS = 3


@dataclass(frozen=True)
class Routed:
    """One call of an op of ours in a compiled graph."""

    op: str  # such as "scaled_mm"
    replaces: str | None  # the aten op, or None where the user called ours by hand
    shapes: Shapes
    folded: tuple[str, ...]  # the neighbouring work that the call took over
    kernel: str
    source: str  # "path:line", or empty if the graph does not say
    module: str = field(default="", compare=False)  # such as "layers.0.mlp", or empty outside any module


@dataclass(frozen=True)
class Skipped:
    """One call that was looked at and left to stock PyTorch."""

    op: str  # such as "aten._scaled_mm"; for a fusion that was not made, its name
    shapes: Shapes
    reason: str
    source: str
    module: str = field(default="", compare=False)


@dataclass
class Checked:
    """One rewrite or fusion that runs beside the stock ops that it replaced."""

    op: str  # ours; for a rewrite with no kernel of ours, the aten op
    folded: tuple[str, ...]
    source: str
    module: str
    runs: int = 0
    worst: float = 0.0  # the largest error so far, as a share of its tolerance
    mismatch: str | None = None  # where and by how much it disagreed
    why_unchecked: str | None = None

    @property
    def name(self) -> str:
        folded = f" ({', '.join(self.folded)})" if self.folded else ""
        return f"{self.op}{folded} at {self.source or 'an unknown line'}{f' in {self.module}' * bool(self.module)}"


class MismatchError(RuntimeError):
    """In the check mode, a rewrite's result differs from stock's by more than rounding explains."""

    def __init__(self, checked: Checked) -> None:
        super().__init__(checked)
        self.checked = checked

    def __str__(self) -> str:
        return f"{self.checked.name} disagrees with stock: {self.checked.mismatch}"


@dataclass(frozen=True)
class GraphNode:
    name: str
    op: str
    inputs: tuple[str, ...]  # names of earlier nodes
    result: str  # such as "bf16[16, 4096]"
    source: str
    module: str
    mark: str  # "replaced", "ours", "added", "skipped" or ""
    note: str  # the kernel of one of ours, or the reason for a skip
    change: int | None  # shared by the nodes that one rewrite or fusion removed and added


@dataclass(frozen=True)
class Drawing:
    """One graph, node by node."""

    before: list[GraphNode]
    after: list[GraphNode]


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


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

    def __repr__(self) -> str:
        return self._text(self._short_tables())

    def to_text(self) -> str:
        """Returns longer tables than `print(report)`: every row has its source line and its modules."""
        return self._text(self.tables())

    def to_json(self) -> str:
        data = {"version": _JSON_VERSION, **asdict(self)}
        for check in data["checked"]:  # JSON has no infinity.
            check["worst"] = check["worst"] if math.isfinite(check["worst"]) else None
        return json.dumps(data, allow_nan=False)

    def to_html(self, title: str = "cutlass_ops") -> str:
        """Returns one page that needs no other file and no network."""
        from cutlass_ops.report.page import render

        return render(self, title)

    def summary(self) -> str:
        if not self.graphs:
            return (
                "cutlass_ops saw no graph: nothing was compiled with "
                'backend="cutlass_ops" or after enable(), or it had been compiled before.'
            )
        return (
            f"cutlass_ops: {len(self.rewrites)} routed, {len(self.skipped)} left to stock, "
            f"in {self.graphs} graph{'s' * (self.graphs != 1)}"
        )

    def tables(self) -> list[Table]:
        """Returns the tables that have rows. Calls that differ only in their module share a row."""
        tables = [
            _by_module(("routed to", "shapes", "folded in", "kernel"), [(_routed(x), x) for x in self.rewrites]),
            _by_module(
                ("left to stock", "shapes", "reason"), [((x.op, _shapes(x.shapes), x.reason), x) for x in self.skipped]
            ),
            _by_module(("not fused", "reason"), [((x.op, x.reason), x) for x in self.unfused]),
            self._check_table(),
        ]
        return [table for table in tables if table.rows]

    def _short_tables(self) -> list[Table]:
        return [
            _counted(
                ("routed to", "shapes", "folded in", "kernel", "source"),
                ((*_routed(call), _file(call.source)) for call in self.rewrites),
            ),
            _counted(
                ("left to stock", "shapes", "source", "reason"),
                (
                    (call.op, _shapes(call.shapes), _file(call.source), call.reason)
                    for call in self.skipped
                    if call.op not in _PLAIN_MATMULS
                ),
            ),
            _counted(
                ("plain matmuls left to stock",),
                ((call.reason,) for call in self.skipped if call.op in _PLAIN_MATMULS),
            ),
            _counted(("not fused", "reason"), ((call.op, call.reason) for call in self.unfused)),
            self._check_table(),
        ]

    def _check_table(self) -> Table:
        return _by_module(("checked", "outcome"), [((check.op, _outcome(check)), check) for check in self.checked])

    def _text(self, tables: list[Table]) -> str:
        return "\n".join([self.summary(), *(line for table in tables if table.rows for line in _aligned(table))])


def _counted(header: tuple[str, ...], calls: Iterable[tuple[str, ...]]) -> Table:
    """Returns a table in which equal rows are shown once, with their count."""
    return Table(("calls", *header), [(str(count), *call) for call, count in Counter(calls).items()])


def _by_module(header: tuple[str, ...], calls: Sequence[tuple[tuple[str, ...], Routed | Skipped | Checked]]) -> Table:
    groups = defaultdict(list)
    for cells, call in calls:
        groups[cells, call.source].append(call.module)
    rows = [
        (str(len(modules)), cells[0], _file(source), _modules(modules), *cells[1:])
        for (cells, source), modules in groups.items()
    ]
    return Table(("calls", header[0], "source", "modules", *header[1:]), rows)


def _modules(paths: list[str]) -> str:
    """Abbreviates module paths, as in "layers.{0-29}.mlp, head"."""
    indices = defaultdict(list)
    for path in filter(None, paths):
        indices[tuple(_INDEX.split(path))].append(map(int, _INDEX.findall(path)))
    names = []
    for parts, found in indices.items():
        ranges = [_ranges(set(numbers)) for numbers in zip(*found, strict=True)]
        names.append("".join(part + numbers for part, numbers in zip(parts, [*ranges, ""], strict=True)))
    more = f" and {len(names) - _MAX_PATHS} more" * (len(names) > _MAX_PATHS)
    return ", ".join(names[:_MAX_PATHS]) + more or "-"


def _ranges(numbers: set[int]) -> str:
    firsts, lasts = (sorted(number for number in numbers if number + step not in numbers) for step in (-1, 1))
    text = ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )
    return f"{{{text}}}" if len(numbers) > 1 else text


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    rule = tuple("-" * width for width in widths)
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in (table.header, rule, *table.rows))]


def _routed(call: Routed) -> tuple[str, ...]:
    return call.op, _shapes(call.shapes), ", ".join(call.folded) or "-", call.kernel


def _outcome(check: Checked) -> str:
    if check.mismatch:
        return f"DISAGREES: {check.mismatch}"
    if check.why_unchecked:
        return f"not checked: {check.why_unchecked}"
    return "agrees" if check.runs else "did not run"


def _shapes(shapes: Shapes) -> str:
    """Formats the shapes of the two main operands."""
    return " ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in list(shapes.items())[:2]) or "-"


def _file(source: str) -> str:
    return PurePath(source).name or "-"
