"""Puts a graph's nodes in rows, each below all that it reads. The time grows about as the number of nodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from cutlass_ops.report import GraphNode

COLUMNS = 5  # at most, so that two graphs fit side by side
_NEAR = 3  # rows. An input from farther up does not pull a node sideways.


class Place(NamedTuple):
    row: int
    column: float  # from 0 to COLUMNS - 1; nodes in a row are at least 1 apart


def lay_out(nodes: Sequence[GraphNode]) -> dict[str, Place]:
    """Returns each node's place. `nodes` are in the order in which they run."""
    readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    levels = defaultdict(list)
    for node, level in zip(nodes, _levels(nodes, readers).values(), strict=True):
        levels[level].append(node)
    rows = [
        members[start : start + COLUMNS]
        for _, members in sorted(levels.items())
        for start in range(0, len(members), COLUMNS)
    ]

    # Down the rows, each node goes below its inputs; up, above its readers; and down again to settle.
    middle = (COLUMNS - 1) / 2
    places = {node.name: Place(row, middle) for row, members in enumerate(rows) for node in members}
    for is_downwards in (True, False, True):
        for members in rows if is_downwards else reversed(rows):
            row, wishes = places[members[0].name].row, {}
            for node in members:
                names = node.inputs if is_downwards else [reader.name for reader in readers[node.name]]
                near = [places[name].column for name in names if abs(places[name].row - row) <= _NEAR]
                wishes[node.name] = 0.9 * fmean(near or [places[node.name].column]) + 0.1 * middle
            places |= {name: Place(row, column) for name, column in _spread(wishes).items()}
    return places


def _levels(nodes: Sequence[GraphNode], readers: dict[str, list[GraphNode]]) -> dict[str, int]:
    """Returns each node's level: just above its first reader, or every weight would sit in the top row."""
    levels = dict.fromkeys((node.name for node in nodes), 0)

    def push_below_inputs() -> None:
        for node in nodes:
            levels[node.name] = max([levels[node.name], *(levels[name] + 1 for name in node.inputs)])

    push_below_inputs()
    # What leads to no output, such as the update of a layer's counter, holds nothing up: it follows its inputs down.
    leads_out = {nodes[-1].name}
    for node in reversed(nodes):
        onward = [reader for reader in readers[node.name] if reader.name in leads_out]
        if onward:
            leads_out.add(node.name)
        # What only leaves the graph stays with what made it.
        if below := [levels[each.name] for each in onward or readers[node.name] if each.op != "output"]:
            levels[node.name] = min(below) - 1
    push_below_inputs()
    return levels


def _spread(wishes: dict[str, float]) -> dict[str, float]:
    """Returns the columns nearest to the wished ones: nodes that would overlap form a block around their mean."""
    names = sorted(wishes, key=wishes.__getitem__)
    blocks: list[list[float]] = []  # for each member, where it would have the row start
    for index, name in enumerate(names):
        blocks.append([wishes[name] - index])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = [min(max(fmean(block), 0), COLUMNS - len(names)) for block in blocks for _ in block]
    return {name: round(start, 2) + index for index, (name, start) in enumerate(zip(names, starts, strict=True))}
