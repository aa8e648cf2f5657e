"""How a report writes its names and numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable

# A part of a module's path that is a number, or a set of them.
_INDEX = re.compile(r"(?<![^.])(?:\d+|\{\d+(?:[-,]\d+)*\})(?![^.])")
_MAX_PATHS = 3


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def amount(value: float, unit: str) -> str:
    """Returns three digits and a decimal prefix, as in "8.31 GB"."""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if value < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}"


def duration(microseconds: float) -> str:
    scale, unit = (1, "µs") if microseconds < 999.5 else (1e3, "ms") if microseconds < 999.5e3 else (1e6, "s")
    return f"{microseconds / scale:.3g} {unit}"


def layer_of(path: str) -> str:
    """Returns a module's path up to its first index, as in "model.layers.3", or nothing if it has none."""
    index = _INDEX.search(path)
    return path[: index.end()] if index else ""


def without_indices(path: str) -> str:
    return _INDEX.sub("#", path)


def abbreviated(paths: Iterable[str]) -> str:
    """Abbreviates module paths, as in "layers.{0-29}.mlp, head". They may be abbreviated already."""
    indices = defaultdict(list)
    for path in filter(None, paths):
        indices[tuple(_INDEX.split(path))].append(map(_numbers, _INDEX.findall(path)))
    names = []
    for parts, found in indices.items():
        ranges = [_ranges(set[int]().union(*numbers)) for numbers in zip(*found, strict=True)]
        names.append("".join(part + numbers for part, numbers in zip(parts, [*ranges, ""], strict=True)))
    more = f" and {len(names) - _MAX_PATHS} more" * (len(names) > _MAX_PATHS)
    return ", ".join(names[:_MAX_PATHS]) + more or "-"


def _numbers(index: str) -> set[int]:
    spans = (span.split("-") for span in index.strip("{}").split(","))
    return {number for ends in spans for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _ranges(numbers: set[int]) -> str:
    firsts, lasts = (sorted(number for number in numbers if number + step not in numbers) for step in (-1, 1))
    text = ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )
    return f"{{{text}}}" if len(numbers) > 1 else text
