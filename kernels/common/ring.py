"""A ring of shared-memory stages between producers and consumers."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutlass_ops.kernels.common import ptx

BARRIER_BYTES = 8


def barrier_at(address: Int32) -> cute.Pointer:
    return ptx.shared_pointer(Int64, address, BARRIER_BYTES)


@dataclass(frozen=True)
class Ring:
    """A "full" and an "empty" barrier for each stage.

    Each side counts its own steps from 0; step `s` uses stage `s % stages`. A barrier remembers only the parity
    of its lap, so nobody may wait for a step until the step one lap before it has been filled.
    """

    address: Int32
    stages: int

    def init(self, producers: int, consumers: int) -> None:
        """One thread calls this, with the number of arrivals that fill a stage and that empty it."""
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.full(stage), producers)
            cute.arch.mbarrier_init(self.empty(stage), consumers)

    def stage(self, step: Int32) -> Int32:
        return Int32(Uint32(step) % self.stages)

    def full(self, step: Int32) -> cute.Pointer:
        return barrier_at(self.address + self.stage(step) * BARRIER_BYTES)

    def empty(self, step: Int32) -> cute.Pointer:
        return barrier_at(self.address + (self.stages + self.stage(step)) * BARRIER_BYTES)

    def wait_full(self, step: Int32) -> None:
        cute.arch.mbarrier_wait(self.full(step), self._lap(step))

    def wait_empty(self, step: Int32) -> None:
        cute.arch.mbarrier_wait(self.empty(step), self._lap(step) ^ 1)

    def _lap(self, step: Int32) -> Int32:
        return Int32(Uint32(step) // self.stages) & 1
