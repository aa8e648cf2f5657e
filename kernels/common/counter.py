"""Counts the CTAs that have finished their part of a result, so that the last one can add the parts up.

A counter is 64 bits of scratch memory that nobody has cleared, since that would take a launch. It counts only while its
top 48 bits hold a tag. Each CTA sets the tag if it is missing, and the last one erases it. The tag is three NaNs of
bf16 and fp16, with payloads that no arithmetic gives. A flag is such a word too, and is raised while it is the tag.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import ptx

_TAG = 0x7FF9_FFB5_7FA3_0000
_COUNT_MASK = 0xFFFF


@dataclass(frozen=True)
class Counter:
    """The `threads` that meet at `barrier` call each method together, and the leader acts for them."""

    address: Int64
    flag: Int32  # a word of shared memory
    is_leader: Boolean
    barrier: int
    threads: int

    def peek(self) -> Int64:
        """Starts the load that `open` needs."""
        return ptx.load_relaxed(Int64, self.address, when=self.is_leader)

    def open(self, seen: Int64) -> None:
        ptx.compare_and_swap(self.address, seen, Int64(_TAG), when=self.is_leader & (seen & ~_COUNT_MASK != _TAG))

    def arrive(self, share: Int32, total: Int32) -> Boolean:
        """Releases the threads' writes. Returns whether the count is now `total`, and then has acquired everyone's."""
        self._sync()
        before = ptx.add_and_order(self.address, Int64(share), when=self.is_leader)
        is_last = self.is_leader & (Int32(before & _COUNT_MASK) + share == total)
        ptx.store_global(self.address, [Int32(0), Int32(0)], when=is_last)
        ptx.store_shared(self.flag, [Int32(is_last)], when=self.is_leader)
        self._sync()
        return ptx.load_shared(Int32, 1, self.flag)[0] != 0

    def _sync(self) -> None:
        cute.arch.barrier(barrier_id=self.barrier, number_of_threads=self.threads)


def raise_flag(address: Int64) -> None:
    """Releases a warp's writes."""
    cute.arch.sync_warp()
    ptx.store_release(address, Int64(_TAG), when=cute.arch.lane_idx() == 0)


def take_flag(address: Int64) -> None:
    """Has a warp wait for a flag, acquire what was written before it, and lower it."""
    ptx.wait_for_value(address, Int64(_TAG))
    cute.arch.sync_warp()
    ptx.store_global(address, [Int32(0), Int32(0)], when=cute.arch.lane_idx() == 0)
