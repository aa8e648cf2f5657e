"""The Hopper matmul, in the order in which it runs. A CTA has three roles:

- one warp loads the operands' stages, by TMA, and two more help if the rows of `a` are gathered;
- one warp fetches each tile's row and column operands, and each stage's scales if they are blockwise. It also adds
  up one token's experts;
- one or two consumer warpgroups multiply, apply the epilogue and store.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.integers import ceil_div
from cutlass_ops.kernels.common.pipeline import BARRIER_BYTES
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.kernel import Cta, PersistentGemm, TensorMaps
from cutlass_ops.kernels.gemm.cute.operands import MemberLoader, OperandLoader, TensorMap
from cutlass_ops.kernels.gemm.cute.scheduler import Tile
from cutlass_ops.kernels.gemm.cute.spec import GATHER_THREADS
from cutlass_ops.kernels.gemm.cute.tail import Handover
from cutlass_ops.kernels.gemm.cute.warp_epilogue import WarpEpilogue, load_scalars
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.gemm.tail import Tail
from cutlass_ops.kernels.runtime.overlap import Overlap
from cutlass_ops.kernels.sm90.gemm.block_scales import BlockScales
from cutlass_ops.kernels.sm90.gemm.combine import ClusterSum
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, GemmSpec
from cutlass_ops.kernels.sm90.gemm.mainloop import Mainloop
from cutlass_ops.kernels.sm90.gemm.packed import PackedLoader, packed_tensor_maps
from cutlass_ops.kernels.sm90.gemm.prologue import Prologue
from cutlass_ops.kernels.sm90.gemm.widen import Widener


class Gemm(PersistentGemm):
    spec: GemmSpec
    config: GemmConfig

    def __init__(self, spec: GemmSpec) -> None:
        super().__init__(spec)
        config, gathers = spec.config, spec.gather is not None
        self.tma_bytes = self.b.stage_bytes + (self.a.stage_bytes if spec.loads_a else 0)
        self.tma_bytes += config.scale_bytes if spec.packed else 0
        self.producer_arrivals = 1 + gathers * GATHER_THREADS + 32 * bool(spec.blockwise)
        vector_barriers = config.shared.barriers + 2 * config.stages * BARRIER_BYTES
        split_barriers = vector_barriers + 2 * config.vector_slots * BARRIER_BYTES
        self.barriers = config.shared.barriers, vector_barriers, split_barriers
        # Registers move between whole warpgroups only.
        self.moves_registers = config.consumers == 2 and config.accumulators(spec.promote) > 96
        self.producer_registers, self.consumer_registers = (72, 216) if gathers else (40, 232)
        self.warps = self.consumer_warps + (4 if self.moves_registers or gathers else 2)

    @cute.kernel
    def kernel(self, arguments: GemmArguments, clusters: Int64, overlap: Int64, tail: Tail, maps: TensorMaps) -> None:
        config = self.config
        cta = self.make_cta(arguments, clusters, tail, maps, self.barriers)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        # 1. Set up. Until a role's griddepcontrol_wait, the kernel before this one may still be running.
        if overlap != Overlap.FENCE.value:
            cute.arch.griddepcontrol_launch_dependents()
        streams = overlap == Overlap.STREAM.value if cutlass.const_expr(self.spec.can_stream) else False
        if warp == 0:
            with cute.arch.elect_one():
                cta.pipeline.init(self.producer_arrivals, 4 * config.tile_warpgroups * config.multicast)
                cta.vectors.pipeline.init(32, 4 * config.tile_warpgroups)
                cta.split.init()
                if cutlass.const_expr(self.spec.combine is not None):
                    self.store(cta, warp).init()
            cute.arch.mbarrier_init_fence()
        if warp == self.consumer_warps:
            self.prefetch(cta, streams)
        cute.arch.sync_threads()
        # A peer's barriers must exist before a multicast arrives on them. Sums wait later, when they are sent.
        if cutlass.const_expr(config.cluster > 1):
            cute.arch.cluster_arrive_relaxed()
        if cutlass.const_expr(config.multicast > 1):
            cute.arch.cluster_wait()

        if warp >= self.consumer_warps:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(self.producer_registers)
            if warp == self.consumer_warps:
                # 2. Load the operands. A grouped scheduler reads offsets, which the kernel before may write,
                # unless this one streams.
                if cutlass.const_expr(cta.scheduler.reads_memory):
                    if not streams:
                        cute.arch.griddepcontrol_wait()
                first = self.first_cursor(cta)
                filled = self.stream_weights(cta, first, streams) if cutlass.const_expr(self.spec.can_stream) else None
                steps = self.for_each_tile(cta, partial(self.load_tile, cta, filled=filled), first)
                if cutlass.const_expr(config.multicast > 1):
                    self.wait_for_last_stages(cta, steps)
            elif warp == self.consumer_warps + 1:
                # 3. Fetch the scales and the epilogue's vectors. A fence lets the next kernel start only now.
                if cutlass.const_expr(self.spec.can_stream and not cta.scheduler.reads_memory):
                    tile = cta.scheduler.tile(cta.scheduler.start(), cta.cluster)
                    cta.vectors.prefetch(self.arguments_of(cta, tile), tile)
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
                self.for_each_tile(cta, partial(self.fetch_scales_and_vectors, cta))
                ptx.finish_copies()
                if cutlass.const_expr(self.spec.combine is not None):
                    self.store(cta, warp).add_up(cta.arguments, cta.cluster, cta.rank)
            else:
                self.gather_rows(cta)
        else:
            # 4. Make the rows of `a` if there is a prologue, multiply and store.
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(self.consumer_registers)
            self.mainloop(cta, warp).begin()
            if cutlass.const_expr(self.spec.prologue is not None):
                self.prologue(cta).prefetch()
            cute.arch.griddepcontrol_wait()
            if cutlass.const_expr(self.spec.prologue is not None):
                self.prologue(cta).run()
            self.for_each_tile(cta, partial(self.take_tile, cta, warp, load_scalars(self.spec, arguments)))
            self.store(cta, warp).finish()

    def fetch_scales_and_vectors(self, cta: Cta, tile: Tile, first_step: Int32, turn: Int32) -> None:
        arguments = self.arguments_of(cta, tile)
        if self.spec.blockwise:  # These first: the vectors have to wait for the epilogue of the tile before.
            BlockScales(self.spec, cta.pipeline, cta.shared).load(arguments, tile, first_step)
        cta.vectors.fetch(arguments, tile, turn)

    @cute.jit
    def take_tile(self, cta: Cta, warp: Int32, scalars: Any, tile: Tile, first_step: Int32, turn: Int32) -> None:
        """Under ping-pong, a consumer takes every other tile."""
        config, mainloop = self.config, self.mainloop(cta, warp, first_step)
        if (turn & 1 == mainloop.consumer) | (not config.pingpong):
            if cutlass.const_expr(config.level):
                # Each height has its own epilogue: if they met before it, ptxas would spill the accumulators.
                runs = ceil_div(tile.m_end - tile.m, config.level)
                for count in cutlass.range_constexpr(1, config.tile_m // config.level + 1):
                    if runs == count:
                        narrowed = replace(mainloop, columns=count * config.level)
                        self.compute_tile(cta, narrowed, scalars, tile, first_step, turn)
            else:
                self.compute_tile(cta, mainloop, scalars, tile, first_step, turn)

    def compute_tile(self, cta: Cta, mainloop: Any, scalars: Any, tile: Tile, first_step: Int32, turn: Int32) -> None:
        warp, arguments, accumulators = mainloop.warp, self.arguments_of(cta, tile), mainloop.zeros()
        mainloop.run(accumulators, tile, first_step)
        first_rows = [mainloop.warp_row(block) for block in range(self.config.blocks)]
        epilogue = WarpEpilogue(self.spec, accumulators, first_rows, cta.vectors, turn, scalars)
        if self.config.cluster > self.config.multicast:
            cute.arch.cluster_wait()  # The receiver's barriers exist.
        if self.spec.shares_tail:
            self.hand_over_and_write(cta, warp, arguments, tile, epilogue)
        elif self.config.split_k == 1:
            self.write(cta, warp, arguments, tile, epilogue)
        else:
            self.reduce_and_write(cta, warp, arguments, tile, epilogue)

    @cute.jit
    def hand_over_and_write(self, cta: Cta, warp: Int32, arguments: GemmArguments, tile: Tile, epilogue: Any) -> None:
        handover = Handover(self.config, cta.tail, cta.rank, warp)
        if tile.pieces < 0:
            handover.give(epilogue.accumulators, tile.slot)
            cta.vectors.pipeline.wait_full(epilogue.turn)
            cta.vectors.release(epilogue.turn)
        else:
            handover.take(epilogue.accumulators, tile.slot, tile.pieces)
            self.write(cta, warp, arguments, tile, epilogue)

    # The rest puts the parts together, at compile time.

    def mainloop(self, cta: Cta, warp: Int32, first_step: Int32 | int = 0) -> Mainloop:
        spec, operands = self.spec, self.mma_operands(cta)
        scales = BlockScales(spec, cta.pipeline, cta.shared) if spec.blockwise else None
        widener = Widener(spec, cta.shared + self.config.shared.b, self._scales(cta)) if spec.packed else None
        return Mainloop(spec, cta.pipeline, *operands, warp, scales, widener, self.config.columns, first_step)  # type: ignore[call-arg]

    def prologue(self, cta: Cta) -> Prologue:
        assert self.spec.prologue is not None
        return Prologue(
            self.spec, self.spec.prologue, cta.arguments, cta.scheduler.tiling, cta.shared, cta.cluster == 0
        )

    def store(self, cta: Cta, warp: Int32) -> Any:
        return ClusterSum(self.spec, cta.shared) if self.spec.combine else super().store(cta, warp)

    def weight_maps(self, arguments: GemmArguments) -> tuple[TensorMap, ...]:
        return packed_tensor_maps(self.spec, arguments) if self.spec.packed else super().weight_maps(arguments)

    def loaders(self, cta: Cta, tile: Tile | None = None) -> tuple[OperandLoader, Any]:
        a, b = super().loaders(cta, tile)
        if not self.spec.packed:
            return a, b
        addresses = cta.shared + self.config.shared.b, self._scales(cta)
        members = PackedLoader.of_members(self.spec, cta.maps.b, cta.arguments.weights, *addresses)
        return a, MemberLoader(members) if self.spec.form == Form.MERGED else members[0]

    def _scales(self, cta: Cta) -> Int32:
        return cta.shared + self.config.shared.scales
