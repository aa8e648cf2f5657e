"""A persistent, warp-specialized matmul on tcgen05. It has been compiled, and never run.

The roles walk the same tiles:

- one warp loads the operands' stages, by TMA, and two more help if the rows of `a` are gathered;
- one warp fetches each tile's row and column operands;
- one warp issues the MMAs, whose accumulator lies in one of two slots of tensor memory;
- four or eight consumer warps read a slot, apply the epilogue and store, while the other slot fills.

Each CTA of a two-SM pair loads into its own pipeline, as a lone CTA does. The leader issues the MMAs of both, and its
commits reach both. It alone waits for empty slots, so the consumers of both CTAs arrive at its barriers.

In CuTe's names, `tCr` is an operand's descriptors and `tCt` the accumulator in tensor memory.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.kernel import Cta, PersistentGemm, TensorMaps
from cutlass_ops.kernels.gemm.cute.operands import OperandLoader
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.warp_epilogue import WarpEpilogue, load_scalars
from cutlass_ops.kernels.gemm.tail import Tail
from cutlass_ops.kernels.sm100 import hardware, tensor_memory
from cutlass_ops.kernels.sm100.gemm.accumulator import StreamedEpilogue, TmemAccumulator
from cutlass_ops.kernels.sm100.gemm.config import ACCUMULATOR_SLOTS, GemmConfig, GemmSpec
from cutlass_ops.kernels.sm100.gemm.mainloop import LEADER, Mainloop


@dataclass(frozen=True)
class HalfLoader:
    """An `OperandLoader` for the half of each side of b that one CTA of a pair holds."""

    loader: OperandLoader
    offset: Int32

    def prefetch_descriptors(self) -> None:
        self.loader.prefetch_descriptors()

    def load(self, row: Int32, k: Int32, group: Int32, stage: Int32, barrier: cute.Pointer) -> None:
        self.loader.load(row + self.offset, k, group, stage, barrier)

    def prefetch(self, row: Int32, k: Int32, group: Int32) -> None:
        self.loader.prefetch(row + self.offset, k, group)


class Gemm(PersistentGemm):
    spec: GemmSpec
    config: GemmConfig

    def __init__(self, spec: GemmSpec) -> None:
        super().__init__(spec)
        self.tma_bytes = spec.tma_bytes
        self.warps = self.consumer_warps + 3 + spec.gather_warps

    @cute.kernel
    def kernel(self, arguments: GemmArguments, clusters: Int64, overlap: Int64, tail: Tail, maps: TensorMaps) -> None:
        config, barriers = self.config, self.config.barriers
        cta = self.make_cta(arguments, clusters, tail, maps, (barriers.stages, barriers.vectors, barriers.split))
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        tmem_slot = cta.shared + config.barriers.tmem_address

        # Up to a role's griddepcontrol_wait, the kernel before this one may still be running.
        if warp == 0:
            with cute.arch.elect_one():
                self._init_barriers(cta)
            cute.arch.mbarrier_init_fence()
        if warp == self.consumer_warps:
            self.prefetch(cta)
        if cutlass.const_expr(config.cluster > 1):
            self._sync_cluster()
        if warp == 0:
            tensor_memory.allocate(config.tmem_columns, tmem_slot, config.pair)
        tensor_memory.fence_before_sync()
        cute.arch.sync_threads()
        tensor_memory.fence_after_sync()
        tmem = ptx.load_shared(Int32, 1, tmem_slot)[0]
        # Not earlier: the next kernel could take the tensor memory, and hold it while it waits for this one.
        cute.arch.griddepcontrol_launch_dependents()

        if warp == self.consumer_warps:
            if cutlass.const_expr(cta.scheduler.reads_memory):
                cute.arch.griddepcontrol_wait()
            # A commit arrives some time after it is issued, and its barrier must still be there.
            self.wait_for_last_stages(cta, self.for_each_tile(cta, partial(self.load_tile, cta)))
        else:
            cute.arch.griddepcontrol_wait()
            if warp < self.consumer_warps:
                self.for_each_tile(cta, partial(self._epilogue, cta, warp, tmem, load_scalars(self.spec, arguments)))
                self.store(cta, warp).finish()
            elif warp == self.consumer_warps + 1:
                self.for_each_tile(cta, partial(self.fetch_vectors, cta))
            elif warp == self.consumer_warps + 2:
                self.for_each_tile(cta, self._mainloop(cta, tmem).run)
            else:
                self.gather_rows(cta)

        # A CTA's tensor memory, stages and barriers are in use until its whole cluster is done.
        tensor_memory.fence_before_sync()
        if cutlass.const_expr(config.cluster > 1):
            self._sync_cluster()
        else:
            cute.arch.sync_threads()
        if warp == 0:
            tensor_memory.fence_after_sync()
            tensor_memory.free(config.tmem_columns, tmem, config.pair)

    def _epilogue(
        self, cta: Cta, warp: Int32, tmem: Int32, scalars: Any, tile: Tile, first_step: Int32, turn: Int32
    ) -> None:
        spec, config, slots = self.spec, self.config, self._accumulator_pipeline(cta)
        arguments, rows = self.arguments_of(cta, tile), [config.first_row(warp, i) for i in range(config.blocks)]
        address = tmem + hardware.tmem_offset(config.first_lane(warp), config.first_column(slots.stage(turn)))
        accumulator = TmemAccumulator(spec, address, tile.k_steps == 0 if config.split_k > 1 else tile.void)
        slots.wait_full(turn)
        cute.arch.sync_warp()
        tensor_memory.fence_after_sync()
        if config.swap:
            epilogue = WarpEpilogue(spec, accumulator.blocks(), rows, cta.vectors, turn, scalars)
            self._release(slots, turn)
            (self.write if config.split_k == 1 else self.reduce_and_write)(cta, warp, arguments, tile, epilogue)
        else:
            epilogue = StreamedEpilogue(spec, [], rows, cta.vectors, turn, scalars, accumulator)
            self.write(cta, warp, arguments, tile, epilogue)
            self._release(slots, turn)

    def _release(self, slots: Pipeline, turn: Int32) -> None:
        tensor_memory.fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            if self.config.pair:
                ptx.arrive_at_peer(slots.empty(turn), LEADER)
            else:
                cute.arch.mbarrier_arrive(slots.empty(turn))

    def _init_barriers(self, cta: Cta) -> None:
        cta.pipeline.init(*self.spec.stage_arrivals(cta.rank))
        self._accumulator_pipeline(cta).init(*self.spec.accumulator_arrivals)
        cta.vectors.pipeline.init(*self.spec.vector_arrivals)
        cta.split.init()

    def _sync_cluster(self) -> None:
        cute.arch.sync_warp()
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()

    # The rest puts the parts together, at compile time.

    def _accumulator_pipeline(self, cta: Cta) -> Pipeline:
        return Pipeline(cta.shared + self.config.barriers.accumulators, ACCUMULATOR_SLOTS)

    def loaders(self, cta: Cta, tile: Tile | None = None) -> tuple[OperandLoader, Any]:
        a, b = super().loaders(cta, tile)
        return a, HalfLoader(b, cta.rank * self.spec.side_run) if self.config.pair else b

    def _mainloop(self, cta: Cta, tmem: Int32) -> Mainloop:
        slots = self._accumulator_pipeline(cta)
        return Mainloop(self.spec, cta.pipeline, slots, *self.mma_operands(cta), tmem, cta.rank)  # type: ignore[call-arg]
