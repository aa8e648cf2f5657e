"""Sums across the lanes of a warp. Every lane must call."""

import cutlass.cute as cute
from cutlass import Int32

from cutlass_ops.kernels.common import ptx


def total(value: Int32) -> Int32:
    return Int32(cute.arch.warp_redux_sync(value, "add"))


def running_total(value: Int32) -> Int32:
    """The sum over this lane and those below it."""
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        value += ptx.select(lane >= distance, Int32(cute.arch.shuffle_sync(value, lane - distance)), 0)
    return value


def count(condition: object) -> Int32:
    return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(condition)))
