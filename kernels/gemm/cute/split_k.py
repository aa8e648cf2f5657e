"""Adds up the partial sums of a cluster that split K, through distributed shared memory."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.pipeline import BARRIER_BYTES, barrier_at
from cutlass_ops.kernels.gemm.cute.spec import TileConfig


@dataclass(frozen=True)
class SplitK:
    """The rows of warp `w` are finished by the CTA of rank `w % split_k`; the other CTAs send theirs to it.

    Each sender has a slot of its own and the slots are added in order, so the bits repeat. The slots are used
    once: such a cluster works on one tile only.
    """

    config: TileConfig
    buffers: Int32
    barriers: Int32
    rank: Int32

    def init(self) -> None:
        for index in range(self.config.split_k_buffers):
            cute.arch.mbarrier_init(barrier_at(self.barriers + index * BARRIER_BYTES), 1)

    def owns(self, warp: Int32) -> Boolean:
        return warp % self.config.split_k == self.rank

    def send(self, accumulators: list[cute.Tensor], warp: Int32) -> None:
        split = self.config.split_k
        owner = warp % split
        slot = self._slot(warp, (self.rank + split - owner - 1) % split)
        for quad, (accumulator, first) in enumerate(quads(accumulators)):
            words = tuple(accumulator[first + i].bitcast(Int32) for i in range(4))
            destination = ptx.shared_pointer(Int32, slot + quad * ptx.QUAD_BYTES, 16)
            cute.arch.store_async_dsmem(destination, words, self._barrier(warp), owner)

    def receive(self, accumulators: list[cute.Tensor], warp: Int32) -> None:
        senders = self.config.split_k - 1
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(warp), senders * self.config.partial_bytes)
        cute.arch.mbarrier_wait(self._barrier(warp), 0)
        for sender in range(senders):
            for quad, (accumulator, first) in enumerate(quads(accumulators)):
                address = self._slot(warp, sender) + quad * ptx.QUAD_BYTES
                for i, value in enumerate(ptx.load_shared(accumulator.element_type, 4, address)):
                    accumulator[first + i] += value

    def _barrier(self, warp: Int32) -> cute.Pointer:
        return barrier_at(self.barriers + warp // self.config.split_k * BARRIER_BYTES)

    def _slot(self, warp: Int32, sender: Int32) -> Int32:
        split = self.config.split_k
        index = warp // split * (split - 1) + sender
        return self.buffers + index * self.config.partial_bytes + cute.arch.lane_idx() * 16


def quads(accumulators: list[cute.Tensor]) -> list[tuple[cute.Tensor, int]]:
    """Returns each accumulator with the first index of each of its runs of four."""
    return [(accumulator, first) for accumulator in accumulators for first in range(0, cute.size(accumulator), 4)]
