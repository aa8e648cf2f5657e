"""Reductions and shuffles across the lanes of a warp. Every lane must call."""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx

_DISTANCES = (1, 2, 4, 8, 16)


def reduce_sum(value: Int32) -> Int32:
    return Int32(cute.arch.warp_redux_sync(value, "add"))


def reduce_max(value: Int32) -> Int32:
    return Int32(cute.arch.warp_redux_sync(value, "max"))


def reduce_float_sum(value: Float32) -> Float32:
    for distance in _DISTANCES:
        value += from_partner(value, distance)
    return value


def running_total(value: Int32) -> Int32:
    """Returns the sum over this lane and those below it."""
    for distance in _DISTANCES:
        value += from_below(value, distance, Int32(0))
    return value


def running_max(value: Int32) -> Int32:
    for distance in _DISTANCES:
        value = cutlass.max(value, from_below(value, distance, value))
    return value


def from_lane(value: Int32, lane: Int32 | int) -> Int32:
    return Int32(cute.arch.shuffle_sync(value, lane))


def from_below(value: Int32, distance: int, otherwise: Int32) -> Int32:
    lane = cute.arch.lane_idx()
    return ptx.select(lane >= distance, from_lane(value, lane - distance), otherwise)


def from_partner(value: Float32, distance: Int32 | int) -> Float32:
    """Returns `value` of the lane whose index is this lane's XOR `distance` (a butterfly shuffle)."""
    return Float32(cute.arch.shuffle_sync_bfly(value, distance))


def quad_reduce(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
    """Reduces over the four lanes that share a row of an MMA's result."""
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def count(condition: object) -> Int32:
    return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(condition)))
