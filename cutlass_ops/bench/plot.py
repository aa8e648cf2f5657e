"""Our speed-ups as one bar chart. matplotlib is optional, and imported only to draw."""

import io
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cutlass_ops.bench.cases import Results, Suite, Target
from cutlass_ops.bench.saved import Machine
from cutlass_ops.utils.files import write_atomically

# By suffix. Without these entries, the same results give the same bytes.
FORMATS: dict[str, dict[str, None]] = {".svg": {"Date": None, "Creator": None}, ".png": {"Software": None}}

_FIRST = ("chat", "generate", "model", "prefill")
_FASTER, _SLOWER, _INK, _FAINT = "#2f7fd8", "#d1600f", "#1f2328", "#59636e"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cutlass-ops",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": _INK,
    "text.parse_math": False,
}
_WIDTH, _LABELS, _MARGIN, _ROW, _TOP, _BOTTOM = 9.0, 3.6, 0.15, 0.19, 0.7, 0.4  # inches
_OVER_LINES = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
_TICKS = (0.125, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64)


class Bar(NamedTuple):
    label: str
    ratio: float
    measured: int
    of: int

    @property
    def text(self) -> str:
        return f"{self.ratio:.2f}×" + (f" ({self.measured} of {self.of} cases)" if self.measured < self.of else "")


def bars(suite: Suite, results: Results) -> list[Bar]:
    """Returns a bar for each goal that is a speed-up over a baseline. A suite without goals gets one in all."""
    rows = suite.rows(results)
    baselines = {name for row in rows for name in (*row.baselines, *row.optional_baselines)}

    def is_speed_up(target: Target) -> bool:
        return (
            target.goal is not None and not (target.figure or target.is_worst) and target.versus in (None, *baselines)
        )

    if any(target.goal for target in suite.targets):
        scores = (score for score in suite.scores(results) if is_speed_up(score.target))
        return [Bar(x.target.label, x.value, x.cases_measured, len(x.target.cases)) for x in scores if x.value]
    ratios = [ratio for row in rows if (ratio := row.ratio())]
    cases = {case for target in suite.targets for case in target.cases}
    return [Bar("all cases", statistics.geometric_mean(ratios), len(ratios), len(cases))] if ratios else []


def draw(path: Path, machine: Machine, suites: Sequence[Suite], results: Results) -> None:
    import matplotlib.style

    order = sorted(suites, key=lambda suite: _FIRST.index(suite.name) if suite.name in _FIRST else len(_FIRST))
    groups = [(suite, found) for suite in order if (found := bars(suite, results))]
    if not groups:
        raise ValueError("no case of a goal has both our time and a baseline's")
    picture, suffix = io.BytesIO(), path.suffix.lower()
    with matplotlib.style.context(["default", _STYLE]):
        _figure(machine, groups).savefig(picture, format=suffix[1:], dpi=150, metadata=FORMATS[suffix])
    write_atomically(path, picture.getvalue())


def _figure(machine: Machine, groups: Sequence[tuple[Suite, Sequence[Bar]]]) -> Any:
    """Draws the bars on a white ground, so that a page's theme does not matter."""
    from matplotlib.figure import Figure
    from matplotlib.transforms import blended_transform_factory

    rows = sum(1.4 + len(found) for _, found in groups)
    height = _TOP + rows * _ROW + _BOTTOM
    figure = Figure((_WIDTH, height), facecolor="white")
    axes = figure.add_axes((_LABELS / _WIDTH, _BOTTOM / height, 1 - (_LABELS + _MARGIN) / _WIDTH, rows * _ROW / height))
    inches = figure.dpi_scale_trans
    at_row = blended_transform_factory(inches, axes.transData)

    title = f"Speed-up of cutlass-ops on {machine.get('GPU') or 'an unknown card'}"
    setting = "".join(f"; {name} {machine[name]}" for name in ("torch", "kernels") if machine.get(name))
    subtitle = f"The baseline's time over ours, on a log scale{setting}"
    figure.text(_MARGIN, height - 0.32, title, transform=inches, size=13, weight="bold")
    figure.text(_MARGIN, height - 0.54, subtitle, transform=inches, color=_FAINT)

    ratios = [bar.ratio for _, found in groups for bar in found]
    left, most = min(1, *ratios) / 1.05, max(1.5, *ratios)
    right = most * (most / left) ** 0.15
    y = 0.0
    for suite, found in groups:
        y += 1.4
        about = suite.title.partition(";")[0]
        axes.text(_MARGIN, y - 0.5, suite.name, transform=at_row, va="center", weight="bold")
        axes.text(_MARGIN + 0.8, y - 0.5, about, transform=at_row, va="center", color=_FAINT, bbox=_OVER_LINES)
        for bar in found:
            y += 1
            axes.barh(y - 0.5, bar.ratio - 1, 0.72, left=1, color=_FASTER if bar.ratio >= 1 else _SLOWER)
            axes.text(_LABELS - 0.05, y - 0.5, bar.label, transform=at_row, ha="right", va="center")
            is_inside = bar.measured < bar.of and bar.ratio > (left * right**2) ** (1 / 3)  # It would pass the edge.
            side: dict[str, Any] = dict(xytext=(-3, 0), ha="right", color="white") if is_inside else dict(xytext=(3, 0))
            axes.annotate(bar.text, (max(bar.ratio, 1), y - 0.5), textcoords="offset points", va="center", **side)

    axes.set(xscale="log", xlim=(left, right), ylim=(rows + 0.2, 0), yticks=[])
    ticks = [tick for tick in _TICKS if left <= tick <= right]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(length=0, labelcolor=_FAINT)
    axes.grid(axis="x", color="#e4e8ec")
    axes.set_axisbelow(True)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.spines[:].set_visible(False)
    return figure
