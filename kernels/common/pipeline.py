"""A pipeline of shared-memory stages between producers and consumers."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from cutlass_ops.kernels.common import ptx

BARRIER_BYTES = 8


def barrier_at(address: Int32) -> cute.Pointer:
    return ptx.shared_pointer(Int64, address, BARRIER_BYTES)


@dataclass(frozen=True)
class Pipeline:
    """A "full" and an "empty" barrier for each stage.

    Each side counts its own steps from 0; step `s` uses stage `s % stages`. A barrier remembers only its
    phase, so nobody may wait for a step until the stage's step before it has been filled.
    """

    address: Int32
    stages: int

    def init(self, producers: int, consumers: int) -> None:
        """Sets the number of arrivals that fill a stage and that empty it. One thread calls this."""
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.full(stage), producers)
            cute.arch.mbarrier_init(self.empty(stage), consumers)

    def stage(self, step: Int32) -> Int32:
        return Int32(Uint32(step) % self.stages)

    def full(self, step: Int32) -> cute.Pointer:
        return barrier_at(self.address + self.stage(step) * BARRIER_BYTES)

    def empty(self, step: Int32) -> cute.Pointer:
        return barrier_at(self.address + (self.stages + self.stage(step)) * BARRIER_BYTES)

    def wait_full(self, step: Int32, from_peer: bool = False) -> None:
        """Waits until a step's stage is full. `from_peer` also acquires what another CTA wrote."""
        (ptx.wait_for_peer if from_peer else cute.arch.mbarrier_wait)(self.full(step), self._phase(step))

    def wait_empty(self, step: Int32, from_peer: bool = False) -> None:
        (ptx.wait_for_peer if from_peer else cute.arch.mbarrier_wait)(self.empty(step), self._phase(step) ^ 1)

    def _phase(self, step: Int32) -> Int32:
        return Int32(Uint32(step) // self.stages) & 1
