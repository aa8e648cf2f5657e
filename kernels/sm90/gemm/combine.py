"""Adds up each token's experts, in a fixed order: in the matmul's cluster, or in a kernel that follows it.

A sum by the matmul's last CTA to finish, through global memory, measured 3 µs slower than that kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.pipeline import BARRIER_BYTES, barrier_at
from cutlass_ops.kernels.common.rows import RUN
from cutlass_ops.kernels.gemm.arguments import GemmArguments, View
from cutlass_ops.kernels.gemm.combine import CombineArguments, CombineVariant
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import TileSpec
from cutlass_ops.kernels.gemm.cute.warp_epilogue import WarpEpilogue
from cutlass_ops.kernels.sm90.rows.runs import load_run, store_words, words_of

THREADS = 128

LoadRuns = Callable[[list[Int64]], list[list[Float32]]]  # a run of each of these rows


def _combine_run(variant: CombineVariant, given: CombineArguments, token: Int64, column: Int32, load: LoadRuns) -> None:
    pairs = [token * variant.terms + term for term in range(variant.terms)]
    places = [ptx.load(torch.int64, given.places + 8 * pair) for pair in pairs]
    weights = [Float32(ptx.load(variant.weights, given.weights + variant.weights.itemsize * pair)) for pair in pairs]
    total, addends = [Float32(0)] * RUN, [Float32(0)] * RUN
    if variant.residual is not None:
        addends = load_run(View(given.residual, given.residual_stride), variant.residual, token, column, Int32(given.n))
    exist = [(place >= 0) & (place < given.pairs) for place in places]
    runs = load([ptx.select(exists, place, 0) for exists, place in zip(exist, places, strict=True)])
    for run, weight, exists in zip(runs, weights, exist, strict=True):
        total = [ptx.select(exists, so_far + weight * x, so_far) for so_far, x in zip(total, run, strict=True)]
    words = words_of(variant.out, [x + addend for x, addend in zip(total, addends, strict=True)])
    store_words(given.out + (token * given.n + column) * variant.out.itemsize, words, column < given.n)


@dataclass(frozen=True)
class ClusterSum:
    """Takes the place of the matmul's store. A tile's row goes to the cluster's first CTA, rounded as if stored."""

    spec: TileSpec
    shared: Int32

    def init(self) -> None:
        cute.arch.mbarrier_init(self._barrier(), 1)

    def write(self, arguments: GemmArguments, tile: Tile, epilogue: WarpEpilogue) -> None:
        dtype = self.spec.epilogue.out
        for block in range(epilogue.blocks):
            pair = epilogue.values(block, [0], {})[::2]
            pair = pair if dtype == torch.float32 else list(ptx.unpack(dtype, ptx.pack(dtype, *pair)))
            self._send(tile.m, epilogue.position(block, 0, 0), *pair)

    def finish(self) -> None:
        """The receiver waits for what is in flight."""

    @cute.jit
    def add_up(self, arguments: GemmArguments, cluster: Int32, rank: Int32) -> None:
        """One warp of each CTA calls this. It has the weights and the residual before the rows come."""
        tile_n, given = self.spec.config.tile_n, arguments.combine[0]
        lap, first = divide(cute.arch.lane_idx() * RUN, tile_n)
        column = ptx.select(lap == 0, cluster * tile_n + first, given.n)
        cute.arch.cluster_wait()  # Without it, racecheck hangs at the wait for the rows.
        if rank == 0:
            _combine_run(self.spec.combine, given, Int64(0), column, partial(self._receive, first))  # type: ignore[arg-type]

    @cute.jit
    def _send(self, row: Int32, position: tuple[Int32, Int32], upper: Float32, lower: Float32) -> None:
        if position[0] == 0:
            self._send_one(row, position[1], upper)
            self._send_one(row, position[1] + 8, lower)

    def _send_one(self, row: Int32, column: Int32, value: Float32) -> None:
        destination = ptx.shared_pointer(Int32, self._address(row, column), 4)
        cute.arch.store_async_dsmem(destination, value.bitcast(Int32), self._barrier(), 0)

    def _receive(self, first: Int32, rows: list[Int64]) -> list[list[Float32]]:
        shared = self.spec.config.shared
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self._barrier(), shared.barriers - shared.terms)
        cute.arch.mbarrier_wait(self._barrier(), 0)
        halves = [[self._address(Int32(row), first + i) for i in range(0, RUN, 4)] for row in rows]
        return [[x for address in run for x in ptx.load_shared(Float32, 4, address)] for run in halves]

    def _address(self, row: Int32, column: Int32) -> Int32:
        return self.shared + self.spec.config.shared.terms + 4 * (row * self.spec.config.tile_n + column)

    def _barrier(self) -> cute.Pointer:
        return barrier_at(self.shared + self.spec.config.shared.end - BARRIER_BYTES)


class CombineKernel:
    def __init__(self, variant: CombineVariant) -> None:
        self.variant = variant

    @cute.jit
    def __call__(self, given: CombineArguments, stream: CUstream) -> None:
        name_kernel(self.kernel, "sm90_combine_experts")
        ctas = Int32(given.tokens) * ceil_div(Int32(given.n), THREADS * RUN)
        self.kernel(given).launch(grid=(ctas, 1, 1), block=(THREADS, 1, 1), use_pdl=True, stream=stream)

    @cute.kernel
    def kernel(self, given: CombineArguments) -> None:
        token, part = divide(cute.arch.block_idx()[0], ceil_div(Int32(given.n), THREADS * RUN))
        column = (part * THREADS + cute.arch.thread_idx()[0]) * RUN
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        if column < given.n:
            _combine_run(self.variant, given, Int64(token), column, partial(self._load, given, column))

    def _load(self, given: CombineArguments, column: Int32, rows: list[Int64]) -> list[list[Float32]]:
        return [load_run(View(given.rows, given.n), self.variant.rows, row, column, None) for row in rows]
