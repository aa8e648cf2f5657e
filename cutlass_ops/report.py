"""What `explain` and `record` give back: which calls run on our ops, which do not, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

# By argument name. A dynamic size is given as its symbol, such as "s0".
Shapes = dict[str, tuple[int | str, ...]]

# A model has hundreds, and stock is the right choice for most. They print as one row for each reason.
_PLAIN_MATMULS = ("aten.mm", "aten.addmm", "aten.sum.dim_IntList")


@dataclass(frozen=True)
class Routed:
    """One call of an op of ours in a compiled graph."""

    op: str  # such as "scaled_mm"
    replaces: str | None  # the aten op, or None where the user called ours by hand
    shapes: Shapes
    folded: tuple[str, ...]  # the neighbouring work that the call took over
    kernel: str
    source: str  # "path:line", or empty if the graph does not say


@dataclass(frozen=True)
class Skipped:
    """One call that was looked at and left to stock PyTorch."""

    op: str  # such as "aten._scaled_mm"; for a fusion that was not made, its name
    shapes: Shapes
    reason: str
    source: str


@dataclass(repr=False)
class Report:
    """Prints as a table. With several graphs, `before`, `after` and `code` hold one after the other."""

    rewrites: list[Routed] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unfused: list[Skipped] = field(default_factory=list)  # fusions whose pattern was found, but that were not made
    before: str = ""  # the graph as our pass found it
    after: str = ""  # and as it left it
    code: str = ""  # Inductor's wrapper
    graphs: int = 0

    def __repr__(self) -> str:
        if not self.graphs:
            return (
                "cutlass_ops saw no graph: nothing was compiled with "
                'backend="cutlass_ops" or after enable(), or it had been compiled before.'
            )
        lines = [
            f"cutlass_ops: {len(self.rewrites)} routed, {len(self.skipped)} left to stock, "
            f"in {self.graphs} graph{'s' * (self.graphs != 1)}"
        ]
        lines += _table(
            ("routed to", "shapes", "folded in", "kernel", "source"),
            (
                (call.op, _shapes(call.shapes), ", ".join(call.folded) or "-", call.kernel, _file(call.source))
                for call in self.rewrites
            ),
        )
        lines += _table(
            ("left to stock", "shapes", "source", "reason"),
            (
                (call.op, _shapes(call.shapes), _file(call.source), call.reason)
                for call in self.skipped
                if call.op not in _PLAIN_MATMULS
            ),
        )
        lines += _table(
            ("plain matmuls left to stock",), ((call.reason,) for call in self.skipped if call.op in _PLAIN_MATMULS)
        )
        lines += _table(("not fused", "reason"), ((call.op, call.reason) for call in self.unfused))
        return "\n".join(lines)


def _table(header: tuple[str, ...], calls: Iterable[tuple[str, ...]]) -> list[str]:
    """Aligned columns. Equal rows, such as those of a model's layers, are shown once with their count."""
    rows = [(str(count), *call) for call, count in Counter(calls).items()]
    if not rows:
        return []
    header = ("calls", *header)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = tuple("-" * width for width in widths)
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, rule, *rows))]


def _shapes(shapes: Shapes) -> str:
    """The two main operands; the record has the rest."""
    return " ".join(f"{name}[{', '.join(map(str, shape))}]" for name, shape in list(shapes.items())[:2]) or "-"


def _file(source: str) -> str:
    return PurePath(source).name or "-"
