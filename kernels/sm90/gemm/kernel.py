"""A persistent, warp-specialized matmul.

A CTA has three roles, which walk the same tiles and meet only at rings of barriers:

- one warp loads the operands' stages, by TMA;
- one warp fetches each tile's scales and bias;
- one or two consumer warpgroups multiply, apply the epilogue and store.

In CuTe's names a prefix says where a tensor is: `g` global memory, `s` shared memory, and `tCr` a thread's
share, in registers, under the MMA's partition.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.gemm_arguments import GemmArguments, Side, View
from cutlass_ops.kernels.common.ring import BARRIER_BYTES, Ring
from cutlass_ops.kernels.common.tiles import DenseTiles, Tile, Tiling
from cutlass_ops.kernels.sm90.gemm.config import STORE_BUFFER_BYTES, WARP_ROWS, GemmSpec
from cutlass_ops.kernels.sm90.gemm.mainloop import Mainloop
from cutlass_ops.kernels.sm90.gemm.operands import OperandLayout, OperandLoader, TensorMap
from cutlass_ops.kernels.sm90.gemm.results import Results
from cutlass_ops.kernels.sm90.gemm.split_k import SplitK
from cutlass_ops.kernels.sm90.gemm.stores import DirectStore, StagedStore
from cutlass_ops.kernels.sm90.gemm.vectors import Vectors

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_TURN_BARRIER = 1  # and the next: a ping-pong consumer waits on its own for the tensor cores


class TensorMaps(NamedTuple):
    a: TensorMap
    b: tuple[TensorMap, ...]
    out: TensorMap | None


@dataclass(frozen=True)
class Parts:
    """What the roles of one CTA share."""

    arguments: GemmArguments
    maps: TensorMaps
    shared: Int32
    rank: Int32
    cluster: Int32
    tiles: DenseTiles
    ring: Ring
    vectors: Vectors
    split: SplitK


class Gemm:
    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec
        self.config = config = spec.config
        self.a = OperandLayout(spec.a, config.tile_m, config.stages, sharers=config.cluster_n)
        self.b = OperandLayout(spec.b, config.tile_n, config.stages, spec.epilogue.sides, config.cluster_m)
        self.consumer_warps = 4 * config.consumers
        # Registers move between whole warpgroups only.
        self.moves_registers = config.consumers == 2 and config.accumulators(spec.promote) > 96
        self.warps = self.consumer_warps + (4 if self.moves_registers else 2)

    def example_arguments(self) -> GemmArguments:
        return GemmArguments(sides=(Side(),) * self.spec.epilogue.sides)

    @cute.jit
    def __call__(self, arguments: GemmArguments, stream: CUstream) -> None:
        self.kernel.set_name_prefix(f"cutlass_ops_{self.spec.name}")
        self.kernel(arguments, self._tensor_maps(arguments)).launch(
            grid=(Int32(arguments.clusters) * self.config.cluster, 1, 1),
            block=(32 * self.warps, 1, 1),
            cluster=self._cluster_shape(),
            smem=self.config.shared.end,
            min_blocks_per_mp=self.spec.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: GemmArguments, maps: TensorMaps) -> None:
        config = self.config
        parts = self._parts(arguments, maps)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        # Up to a role's griddepcontrol_wait, the kernel before this one may still be running.
        cute.arch.griddepcontrol_launch_dependents()
        if warp == 0:
            with cute.arch.elect_one():
                parts.ring.init(1, 4 * config.team * config.multicast)
                parts.vectors.ring.init(32, 4 * config.team)
                parts.split.init()
            cute.arch.mbarrier_init_fence()
        if warp == self.consumer_warps:
            self._prefetch(parts)
        cute.arch.sync_threads()
        if cutlass.const_expr(config.cluster > 1):
            cute.arch.cluster_arrive_relaxed()
        if cutlass.const_expr(config.multicast > 1):
            cute.arch.cluster_wait()

        if warp >= self.consumer_warps:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if warp == self.consumer_warps:
                self._load_operands(parts)
            elif warp == self.consumer_warps + 1:
                self._fetch_vectors(parts)
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
            self._consume(parts, warp)

    @cute.jit
    def _prefetch(self, parts: Parts) -> None:
        """The L2 is coherent, so this is safe even if the kernel before is still writing the weights."""
        a, b = self._loaders(parts)
        a.prefetch_descriptors()
        b.prefetch_descriptors()
        if cutlass.const_expr(self.config.prefetch > 0):
            tile = parts.tiles.tile(parts.cluster)
            for step in cutlass.range(cutlass.min(tile.k_steps, self.config.prefetch), unroll=1):
                b.prefetch(tile.n, tile.k + step * self.spec.tile_k, tile.group)

    @cute.jit
    def _load_operands(self, parts: Parts) -> None:
        ring, burst = parts.ring, self.config.burst
        a, b = self._loaders(parts)
        step = Int32(0)
        index = parts.cluster
        while index < parts.tiles.count():
            tile = parts.tiles.tile(index)
            cute.arch.griddepcontrol_wait()
            for i in cutlass.range(tile.k_steps, unroll=1):
                if i % burst == 0:
                    ring.wait_empty(step + burst - 1)  # Stages empty in order.
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive_and_expect_tx(ring.full(step), self.a.stage_bytes + self.b.stage_bytes)
                k = tile.k + i * self.spec.tile_k
                b.load(tile.n, k, tile.group, ring.stage(step), ring.full(step))
                a.load(tile.m, k, tile.group, ring.stage(step), ring.full(step))
                step += 1
            index += Int32(parts.arguments.clusters)
        if cutlass.const_expr(self.config.multicast > 1):
            # The other CTAs still arrive on this one's barriers, so it may not exit yet.
            for i in cutlass.range(ring.stages, unroll=1):
                ring.wait_empty(step + i)

    @cute.jit
    def _fetch_vectors(self, parts: Parts) -> None:
        cute.arch.griddepcontrol_wait()
        turn = Int32(0)
        index = parts.cluster
        while index < parts.tiles.count():
            parts.vectors.fetch(parts.arguments, parts.tiles.tile(index), turn)
            turn += 1
            index += Int32(parts.arguments.clusters)

    @cute.jit
    def _consume(self, parts: Parts, warp: Int32) -> None:
        config = self.config
        consumer = warp >> 2
        mainloop, store = self._mainloop(parts, consumer), self._store(parts, warp)
        if cutlass.const_expr(config.pingpong):
            if consumer == 1:
                cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER, number_of_threads=256)
        cute.arch.griddepcontrol_wait()
        factor = self._output_factor(parts.arguments)

        step, turn = Int32(0), Int32(0)
        index = parts.cluster
        while index < parts.tiles.count():
            tile = parts.tiles.tile(index)
            if (turn & 1 == consumer) | (not config.pingpong):
                accumulators = mainloop.zeros()
                if cutlass.const_expr(config.pingpong):
                    cute.arch.barrier(barrier_id=_TURN_BARRIER + consumer, number_of_threads=256)
                mainloop.issue(accumulators, step, tile.k_steps)
                if cutlass.const_expr(config.pingpong):
                    cute.arch.barrier_arrive(barrier_id=_TURN_BARRIER + 1 - consumer, number_of_threads=256)
                mainloop.drain(step, tile.k_steps)

                rows = self._first_rows(mainloop, warp)
                results = Results(self.spec, accumulators, rows, parts.vectors, turn, factor)
                if cutlass.const_expr(config.split_k == 1):
                    self._write(parts, store, tile, results)
                else:
                    cute.arch.cluster_wait()  # The owner's barriers exist.
                    if parts.split.owns(warp):
                        parts.split.receive(accumulators, warp)
                        self._write(parts, store, tile, results)
                    else:
                        parts.split.send(accumulators, warp)
            step += tile.k_steps
            turn += 1
            index += Int32(parts.arguments.clusters)
        store.finish()

    def _write(self, parts: Parts, store: DirectStore | StagedStore, tile: Tile, results: Results) -> None:
        parts.vectors.ring.wait_full(results.turn)
        store.write(parts.arguments, tile, results)
        parts.vectors.release(results.turn)

    # The rest puts the parts together, at compile time.

    def _cluster_shape(self) -> tuple[int, int, int] | None:
        return (self.config.cluster, 1, 1) if self.config.cluster > 1 else None

    def _tensor_maps(self, arguments: GemmArguments) -> TensorMaps:
        m, n, k, groups = arguments[:4]
        return TensorMaps(
            self.a.tensor_map(arguments.a, (m, k, groups)),
            tuple(self.b.tensor_map(_transposed(side.b), (n, k, groups)) for side in arguments.sides),
            StagedStore.make_tensor_map(self.spec, arguments) if self.spec.staged else None,
        )

    def _parts(self, arguments: GemmArguments, maps: TensorMaps) -> Parts:
        spec, config = self.spec, self.config
        shared, block = ptx.shared_base(), cutlass.Uint32(cute.arch.block_idx()[0])
        rank, cluster = Int32(block % config.cluster), Int32(block // config.cluster)
        tiling = Tiling(
            config.tile_m, spec.out_tile_n, spec.tile_k, config.cluster_m, config.cluster_n, config.split_k, rank
        )
        tiles = DenseTiles(tiling, *map(Int32, arguments[:3]))
        ring = Ring(shared + config.shared.barriers, config.stages)
        vector_ring = Ring(ring.address + 2 * ring.stages * BARRIER_BYTES, config.vector_slots)
        split_barriers = vector_ring.address + 2 * vector_ring.stages * BARRIER_BYTES
        vectors = Vectors(spec, vector_ring, shared + config.shared.vectors)
        split = SplitK(config, shared + config.shared.inbox, split_barriers, rank)
        return Parts(arguments, maps, shared, rank, cluster, tiles, ring, vectors, split)

    def _loaders(self, parts: Parts) -> tuple[OperandLoader, OperandLoader]:
        config, arguments = self.config, parts.arguments
        place_m, place_n = parts.rank % config.cluster_m, parts.rank // config.cluster_m
        same_m = Int32(sum(1 << (n * config.cluster_m) for n in range(config.cluster_n))) << place_m
        same_n = Int32((1 << config.cluster_m) - 1) << (place_n * config.cluster_m)
        a, b = parts.shared + config.shared.a, parts.shared + config.shared.b
        weights = tuple(side.b for side in arguments.sides)
        return (
            OperandLoader(self.a, (parts.maps.a,), (arguments.a,), a, place_n, same_m, read_once=False),
            OperandLoader(self.b, parts.maps.b, weights, b, place_m, same_n, read_once=config.evict_first),
        )

    def _mainloop(self, parts: Parts, consumer: Int32) -> Mainloop:
        config = self.config
        operands = [(self.a, parts.shared + config.shared.a), (self.b, parts.shared + config.shared.b)]
        (rows, row_address), (columns, column_address) = reversed(operands) if config.swap else operands
        member = consumer if config.team > 1 else Int32(0)
        return Mainloop(self.spec, parts.ring, rows, columns, row_address, column_address, member)

    def _store(self, parts: Parts, warp: Int32) -> DirectStore | StagedStore:
        if parts.maps.out is None:
            return DirectStore(self.spec)
        buffers = parts.shared + self.config.shared.store + warp * self.config.store_buffers * STORE_BUFFER_BYTES
        return StagedStore(self.spec, parts.maps.out, buffers)

    def _first_rows(self, mainloop: Mainloop, warp: Int32) -> list[Int32]:
        return [mainloop.first_row(block) + (warp & 3) * WARP_ROWS for block in range(self.config.blocks)]

    def _output_factor(self, arguments: GemmArguments) -> Any:
        return Float32(1) / ptx.load(torch.float32, arguments.out_scale) if self.spec.epilogue.out_scale else None


def _transposed(view: View) -> View:
    return View(view.address, view.column_stride, view.row_stride, view.group_stride)
