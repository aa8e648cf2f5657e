"""Shares the tiles of a last, partial wave with the clusters that it would leave idle.

A tile's *owner* multiplies the start of its K, and *helpers* multiply *pieces* of the rest. Unlike in plain Stream-K,
all owners are at one place in K, and so are the helpers, so they go on finding each other's operands in the L2.
"""

from typing import Any, NamedTuple

from cutlass_ops.kernels.runtime.layout import ceil_div

FLAG_BYTES = 128  # after a warp's partial sums
_MOST_PIECES = 3  # of one tile; its owner adds them one after another
_MOST_TURNS = 4  # With more, little is saved, and helpers that are a little late hold up every owner.


class Tail(NamedTuple):
    """Run-time arguments of a kernel."""

    first: Any = 0  # tile that is shared; if none is, the number of tiles
    tiles: Any = 0
    pieces: Any = 0  # of each tile
    steps: Any = 0  # of each piece
    workspace: Any = 0


class Schedule(NamedTuple):
    clusters: int
    tail: Tail
    steps: float  # that the busiest cluster takes, with those that it spends on partial sums


def schedule(tiles: int, steps: int, resident: int, handover: float | None) -> Schedule:
    """`handover` is the time, in steps, to write or to read a tile's partial sums; None if the kernel cannot."""
    waves = ceil_div(tiles, resident)
    whole = Schedule(ceil_div(tiles, waves), Tail(tiles), waves * steps)
    shared = tiles % resident
    if handover is None or not shared:
        return whole
    options = [whole]
    for pieces in range(1, _MOST_PIECES + 1):
        turns = ceil_div(shared * pieces, resident - shared)  # of a helper
        length = int((steps - turns * handover) / (turns + pieces))
        if length > 0 and turns <= _MOST_TURNS:
            clusters = resident if waves > 1 else shared + ceil_div(shared * pieces, turns)
            taken = waves * steps - pieces * (length - handover) + handover
            options.append(Schedule(clusters, Tail(tiles - shared, shared, pieces, length), taken))
    return min(options, key=lambda option: option.steps)
