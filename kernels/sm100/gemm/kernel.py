"""A persistent, warp-specialized matmul on tcgen05. It has been compiled, and never run.

It is Hopper's kernel with the multiplying taken from the consumers. The roles walk the same tiles:

- one warp loads the operands' stages, by TMA, and two more help if the rows of `a` are gathered;
- one warp fetches each tile's scales and bias;
- one warp issues the MMAs, whose sums lie in one of two slots of tensor memory;
- four or eight consumer warps read a slot, apply the epilogue and store, while the other slot fills.

Each CTA of a two-SM pair loads into its own ring, as a lone CTA does. The leader issues the MMAs of both, and its
commits reach both. It alone waits for empty slots, so the consumers of both CTAs arrive at its barriers.

In CuTe's names, `tCr` is an operand's descriptors and `tCt` the sums in tensor memory, under the MMA's partition.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.gemm_arguments import GemmArguments
from cutlass_ops.kernels.common.ring import Ring
from cutlass_ops.kernels.common.tiles import Tile, Tiling
from cutlass_ops.kernels.sm90.gemm import kernel as hopper
from cutlass_ops.kernels.sm90.gemm.kernel import Parts, TensorMaps
from cutlass_ops.kernels.sm90.gemm.operands import OperandLoader
from cutlass_ops.kernels.sm90.gemm.results import Results
from cutlass_ops.kernels.sm90.gemm.split_k import SplitK
from cutlass_ops.kernels.sm90.gemm.vectors import Vectors
from cutlass_ops.kernels.sm100 import hardware, tensor_memory
from cutlass_ops.kernels.sm100.gemm.config import ACCUMULATOR_SLOTS, GemmConfig, GemmSpec
from cutlass_ops.kernels.sm100.gemm.mainloop import LEADER, Mainloop
from cutlass_ops.kernels.sm100.gemm.sums import StreamedResults, Sums


@dataclass(frozen=True)
class HalfLoader:
    """Has the methods of `OperandLoader`, for the half of each side of b that one CTA of a pair holds."""

    loader: OperandLoader
    offset: Int32

    def prefetch_descriptors(self) -> None:
        self.loader.prefetch_descriptors()

    def load(self, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        self.loader.load(row + self.offset, k, group, stage, barrier)

    def prefetch(self, row: Int32, k: Int32, group: Int32) -> None:
        self.loader.prefetch(row + self.offset, k, group)


class Gemm(hopper.Gemm):
    spec: GemmSpec
    config: GemmConfig

    def __init__(self, spec: GemmSpec) -> None:
        super().__init__(spec.one_cta)
        self.spec, self.config, self.tma_bytes = spec, spec.config, spec.tma_bytes
        self.warps = self.consumer_warps + 3 + spec.gather_warps

    @cute.kernel
    def kernel(self, arguments: GemmArguments, maps: TensorMaps) -> None:
        config = self.config
        parts = self._parts(arguments, maps)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        tmem_slot = parts.shared + config.barriers.tmem_address

        # Up to a role's griddepcontrol_wait, the kernel before this one may still be running.
        if warp == 0:
            with cute.arch.elect_one():
                self._init_barriers(parts)
            cute.arch.mbarrier_init_fence()
        if warp == self.consumer_warps:
            self._prefetch(parts)
        if cutlass.const_expr(config.cluster > 1):
            self._meet_cluster()
        if warp == 0:
            tensor_memory.allocate(config.tmem_columns, tmem_slot, config.pair)
        tensor_memory.fence_before_sync()
        cute.arch.sync_threads()
        tensor_memory.fence_after_sync()
        tmem = ptx.load_shared(Int32, 1, tmem_slot)[0]
        # Not earlier: the next kernel could take the tensor memory, and hold it while it waits for this one.
        cute.arch.griddepcontrol_launch_dependents()

        if warp == self.consumer_warps:
            self._load_operands(parts)
        else:
            cute.arch.griddepcontrol_wait()
            if warp < self.consumer_warps:
                self._drain(parts, warp, tmem)
            elif warp == self.consumer_warps + 1:
                self._walk(parts, partial(self._fetch_vectors, parts))
            elif warp == self.consumer_warps + 2:
                self._walk(parts, self._multiplier(parts, tmem).run)
            else:
                self._gather(parts)

        # A CTA's tensor memory, stages and barriers are in use until its whole cluster is done.
        tensor_memory.fence_before_sync()
        if cutlass.const_expr(config.cluster > 1):
            self._meet_cluster()
        else:
            cute.arch.sync_threads()
        if warp == 0:
            tensor_memory.fence_after_sync()
            tensor_memory.free(config.tmem_columns, tmem, config.pair)

    @cute.jit
    def _load_operands(self, parts: Parts) -> None:
        if cutlass.const_expr(parts.tiles.reads_memory):
            cute.arch.griddepcontrol_wait()
        steps = self._walk(parts, partial(self._load_tile, parts))
        # A commit arrives some time after it is issued, and its barrier must still be there.
        for i in cutlass.range(parts.ring.stages, unroll=1):
            parts.ring.wait_empty(steps + i)

    def _drain(self, parts: Parts, warp: Int32, tmem: Int32) -> None:
        self._walk(parts, partial(self._drain_tile, parts, warp, tmem, self._output_factor(parts.arguments)))
        self._store(parts, warp).finish()

    def _drain_tile(
        self, parts: Parts, warp: Int32, tmem: Int32, factor: Any, tile: Tile, first_step: Int32, turn: Int32
    ) -> None:
        spec, config, slots = self.spec, self.config, self._accumulator_ring(parts)
        arguments, rows = self._arguments(parts, tile), [config.first_row(warp, i) for i in range(config.blocks)]
        address = tmem + hardware.tmem_offset(config.first_lane(warp), config.first_column(slots.stage(turn)))
        sums = Sums(spec, address, tile.k_steps == 0 if config.split_k > 1 else tile.void)
        slots.wait_full(turn)
        cute.arch.sync_warp()
        tensor_memory.fence_after_sync()
        if config.swap:
            results = Results(spec, sums.blocks(), rows, parts.vectors, turn, factor)
            self._release(slots, turn)
            self._write_total(parts, warp, arguments, tile, results)
        else:
            self._write(
                parts, warp, arguments, tile, StreamedResults(spec, [], rows, parts.vectors, turn, factor, sums)
            )
            self._release(slots, turn)

    @cute.jit
    def _write_total(self, parts: Parts, warp: Int32, arguments: GemmArguments, tile: Tile, results: Results) -> None:
        if cutlass.const_expr(self.config.split_k == 1):
            self._write(parts, warp, arguments, tile, results)
        elif parts.split.owns(warp):
            parts.split.receive(results.accumulators, warp)
            self._write(parts, warp, arguments, tile, results)
        else:
            parts.split.send(results.accumulators, warp)

    def _release(self, slots: Ring, turn: Int32) -> None:
        tensor_memory.fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(slots.empty(turn), LEADER if self.config.pair else None)

    def _init_barriers(self, parts: Parts) -> None:
        parts.ring.init(*self.spec.stage_arrivals(parts.rank))
        self._accumulator_ring(parts).init(*self.spec.accumulator_arrivals)
        parts.vectors.ring.init(*self.spec.vector_arrivals)
        parts.split.init()

    def _meet_cluster(self) -> None:
        cute.arch.sync_warp()
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()

    # The rest puts the parts together, at compile time.

    def _parts(self, arguments: GemmArguments, maps: TensorMaps) -> Parts:
        spec, config, barriers = self.spec, self.config, self.config.barriers
        shared, block = ptx.shared_base(), cutlass.Uint32(cute.arch.block_idx()[0])
        rank, cluster = Int32(block % config.cluster), Int32(block // config.cluster)
        tiling = Tiling(config.tile_m, spec.out_tile_n, spec.tile_k, config.cluster_m, 1, config.split_k, rank)
        ring = Ring(shared + barriers.stages, config.stages)
        vectors = Vectors(spec, Ring(shared + barriers.vectors, config.vector_slots), shared + config.shared.vectors)
        split = SplitK(config, shared + config.shared.inbox, shared + barriers.split, rank)
        return Parts(arguments, maps, shared, rank, cluster, self._tiles(tiling, arguments), ring, vectors, split)

    def _accumulator_ring(self, parts: Parts) -> Ring:
        return Ring(parts.shared + self.config.barriers.accumulators, ACCUMULATOR_SLOTS)

    def _loaders(self, parts: Parts, tile: Tile | None = None) -> tuple[OperandLoader, Any]:
        a, b = super()._loaders(parts, tile)
        return a, HalfLoader(b, parts.rank * self.spec.side_run) if self.config.pair else b

    def _multiplier(self, parts: Parts, tmem: Int32) -> Mainloop:
        config, slots = self.config, self._accumulator_ring(parts)
        operands = [(self.a, parts.shared + config.shared.a), (self.b, parts.shared + config.shared.b)]
        (rows, row_address), (columns, column_address) = reversed(operands) if config.swap else operands
        return Mainloop(self.spec, parts.ring, slots, rows, columns, row_address, column_address, tmem, parts.rank)
