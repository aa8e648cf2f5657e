"""The frame of the persistent, warp-specialized matmul: its launch, its walk over the tiles, and the producer warps.

An architecture adds the `kernel` itself, which gives each warp its role, and the mainloop.

In CuTe's names a prefix says where a tensor is: `g` global memory, `s` shared memory, and `tCr` a thread's share, in
registers, under the MMA's partition.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.gemm.arguments import GemmArguments
from cutlass_ops.kernels.gemm.cute.gather import Gatherer
from cutlass_ops.kernels.gemm.cute.grouped_scheduler import GroupedScheduler, RowScheduler
from cutlass_ops.kernels.gemm.cute.list_table import read_group, tensor_map_address
from cutlass_ops.kernels.gemm.cute.operands import MemberLoader, OperandLoader, TensorMap, operand_layouts
from cutlass_ops.kernels.gemm.cute.scheduler import DenseScheduler, MergedScheduler, Tile, Tiling
from cutlass_ops.kernels.gemm.cute.spec import STORE_BUFFER_BYTES, TileSpec
from cutlass_ops.kernels.gemm.cute.split_k import SplitK
from cutlass_ops.kernels.gemm.cute.stores import DirectStore, StagedStore
from cutlass_ops.kernels.gemm.cute.tail import TailScheduler
from cutlass_ops.kernels.gemm.cute.vectors import Vectors
from cutlass_ops.kernels.gemm.cute.warp_epilogue import WarpEpilogue
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.gemm.tail import Tail


class TensorMaps(NamedTuple):
    a: tuple[TensorMap, ...]  # none if it is gathered, or made by a prologue
    b: tuple[TensorMap, ...]
    out: TensorMap | None


@dataclass(frozen=True)
class Cta:
    """What the warps of one CTA share."""

    arguments: GemmArguments
    maps: TensorMaps
    shared: Int32  # the address of its shared memory
    rank: Int32  # within its cluster
    cluster: Int32
    clusters: Int32
    scheduler: DenseScheduler | MergedScheduler | GroupedScheduler | RowScheduler | TailScheduler
    pipeline: Pipeline  # of the operands' stages
    vectors: Vectors
    split: SplitK
    tail: Tail


class PersistentGemm:
    """The roles walk the same tiles, and meet only at the barriers of pipelines."""

    kernel: Any
    warps: int
    tma_bytes: int  # of one stage

    def __init__(self, spec: TileSpec) -> None:
        self.spec, self.config = spec, spec.config
        self.a, self.b = operand_layouts(spec.one_cta)
        self.consumer_warps = 4 * spec.config.consumers
        # The real loads queue behind the prefetches, so more than this is slower.
        self.prefetch_steps = 8 if spec.config.stages > 12 else 4

    @cute.jit
    def __call__(self, launch: tuple[GemmArguments, Int64, Int64, Tail], stream: CUstream) -> None:
        arguments, clusters, overlap, tail = launch
        name_kernel(self.kernel, self.spec.name)
        self.kernel(arguments, clusters, overlap, tail, self.tensor_maps(arguments)).launch(
            grid=(Int32(clusters) * self.config.cluster, 1, 1),
            block=(32 * self.warps, 1, 1),
            cluster=self._cluster_shape(),
            smem=self.config.shared.end,
            min_blocks_per_mp=self.spec.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    def first_cursor(self, cta: Cta) -> Any:
        return cta.scheduler.seek(cta.scheduler.start(), cta.cluster)

    @cute.jit
    def for_each_tile(self, cta: Cta, visit: Any, first: Any = None) -> Int32:
        """Calls `visit(tile, its first step, its turn)` for each of this CTA's tiles. Returns the number of steps."""
        step, turn, index = Int32(0), Int32(0), cta.cluster
        cursor = self.first_cursor(cta) if cutlass.const_expr(first is None) else first
        while cta.scheduler.has(cursor, index):
            tile = cta.scheduler.tile(cursor, index)
            visit(tile, step, turn)
            step += tile.k_steps
            turn += 1
            index += cta.clusters
            cursor = cta.scheduler.seek(cursor, index)
        return step

    @cute.jit
    def prefetch(self, cta: Cta, streams: Boolean | bool = False) -> None:
        """Brings the first weights to the L2. It is coherent, so the kernel before may still be writing them."""
        a, b = self.loaders(cta)
        a.prefetch_descriptors()
        b.prefetch_descriptors()
        if cutlass.const_expr(not cta.scheduler.reads_memory):
            tile = cta.scheduler.tile(cta.scheduler.start(), cta.cluster)
            steps = ptx.select(streams, Int32(0), cutlass.min(tile.k_steps, self.prefetch_steps))
            for step in cutlass.range(steps, unroll=1):
                b.prefetch(tile.n, tile.k + step * self.spec.tile_k, tile.group)

    @cute.jit
    def stream_weights(self, cta: Cta, cursor: Any, streams: Boolean) -> Int32:
        """Fills the first stages, their weights before the wait and their rows of `a` after. Returns how many."""
        pipeline, (a, b), tile_k = cta.pipeline, self.loaders(cta), self.spec.tile_k
        tile = cta.scheduler.tile(cursor, cta.cluster)
        has_tile = cta.scheduler.has(cursor, cta.cluster) if cutlass.const_expr(cta.scheduler.reads_memory) else True
        steps = ptx.select(streams & has_tile, cutlass.min(tile.k_steps, pipeline.stages), 0)
        for step in cutlass.range(steps, unroll=1):
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(step), self.tma_bytes)
            b.load(tile.n, tile.k + step * tile_k, tile.group, step, pipeline.full(step))
        cute.arch.griddepcontrol_wait()
        for step in cutlass.range(steps, unroll=1):
            a.load(tile.m, tile.k + step * tile_k, tile.group, step, pipeline.full(step))
        return steps

    @cute.jit
    def load_tile(self, cta: Cta, tile: Tile, first_step: Int32, turn: Int32, filled: Int32 | None = None) -> None:
        """Fills the pipeline's stages for one tile, by TMA, less the CTA's first `filled`. One warp calls this."""
        pipeline = cta.pipeline
        a, b = self.loaders(cta, tile)
        a_parts = self.a.parts
        rows = [tile.m + part * self.a.part_shape[0] for part in range(a_parts)]
        unused = sum(Int32(row >= tile.m_end) for row in rows) if cutlass.const_expr(a_parts > 1) else 0
        cute.arch.griddepcontrol_wait()
        start = 0 if cutlass.const_expr(filled is None) else cutlass.max(filled - first_step, 0)
        for i in cutlass.range(start, tile.k_steps, unroll=1):
            step, k = first_step + i, tile.k + i * self.spec.tile_k
            pipeline.wait_empty(step)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(
                    pipeline.full(step), self.tma_bytes - unused * (self.a.stage_bytes // a_parts)
                )
            b.load(tile.n, k, tile.group, pipeline.stage(step), pipeline.full(step))
            if cutlass.const_expr(a_parts == 1):
                a.load(tile.m, k, tile.group, pipeline.stage(step), pipeline.full(step))
            else:
                for part in cutlass.range_constexpr(a_parts):
                    if rows[part] < tile.m_end:
                        a.load_part(part, rows[part], k, tile.group, pipeline.stage(step), pipeline.full(step))

    @cute.jit
    def wait_for_last_stages(self, cta: Cta, steps: Int32) -> None:
        """Keeps the CTA alive while arrivals on its barriers are still to come."""
        for i in cutlass.range(cta.pipeline.stages, unroll=1):
            cta.pipeline.wait_empty(steps + i)

    def fetch_vectors(self, cta: Cta, tile: Tile, first_step: Int32, turn: Int32) -> None:
        """Brings one tile's row and column operands to shared memory. One warp calls this."""
        cta.vectors.fetch(self.arguments_of(cta, tile), tile, turn)

    def gather_rows(self, cta: Cta) -> None:
        """Fills the stages of `a` if its rows are gathered. Two warps call this."""
        if self.spec.gather is not None:
            cute.arch.griddepcontrol_wait()
            self.for_each_tile(
                cta, Gatherer(self.spec, cta.arguments, cta.pipeline, cta.shared + self.config.shared.a).load
            )
            ptx.finish_copies()

    @cute.jit
    def reduce_and_write(self, cta: Cta, warp: Int32, arguments: GemmArguments, tile: Tile, epilogue: Any) -> None:
        """Sends a warp's accumulators to the CTA that owns their rows, or adds the others' and writes the output."""
        if cta.split.owns(warp):
            cta.split.receive(epilogue.accumulators, warp)
            self.write(cta, warp, arguments, tile, epilogue)
        else:
            cta.split.send(epilogue.accumulators, warp)

    def write(self, cta: Cta, warp: Int32, arguments: GemmArguments, tile: Tile, epilogue: WarpEpilogue) -> None:
        cta.vectors.pipeline.wait_full(epilogue.turn)
        self.store(cta, warp).write(arguments, tile, epilogue)
        cta.vectors.release(epilogue.turn)

    # The rest puts the parts together, at compile time.

    def make_cta(
        self, arguments: GemmArguments, clusters: Int64, tail: Tail, maps: TensorMaps, barriers: tuple[int, ...]
    ) -> Cta:
        """`barriers` has the offsets of those of the stages, of the vectors and of split-K."""
        spec, config = self.spec, self.config
        shared, block = ptx.shared_base(), cutlass.Uint32(cute.arch.block_idx()[0])
        rank, cluster = Int32(block % config.cluster), Int32(block // config.cluster)
        sizes = config.tile_m, spec.out_tile_n, spec.tile_k
        tail = Tail._make([*map(Int32, tail[:4]), tail.workspace])
        tiling = Tiling(*sizes, config.cluster_m, config.cluster_n, config.split_k, rank, config.level)
        pipeline = Pipeline(shared + barriers[0], config.stages)
        vectors = Vectors(spec, Pipeline(shared + barriers[1], config.vector_slots), shared)
        split = SplitK(config, shared + config.shared.split_k, shared + barriers[2], rank)
        scheduler = self._scheduler(tiling, arguments)
        scheduler = TailScheduler(scheduler, tail, Int32(clusters)) if spec.shares_tail else scheduler
        return Cta(arguments, maps, shared, rank, cluster, Int32(clusters), scheduler, pipeline, vectors, split, tail)

    def tensor_maps(self, arguments: GemmArguments) -> TensorMaps:
        spec = self.spec
        a = (self.a.tensor_map(arguments.a, (arguments.m, arguments.k, arguments.groups)),) if spec.loads_a else ()
        has_one_output = spec.form not in (Form.LIST, Form.MERGED)
        out = StagedStore.make_tensor_map(spec, arguments) if spec.staged and has_one_output else None
        return TensorMaps(a, self.weight_maps(arguments), out)

    def weight_maps(self, arguments: GemmArguments) -> tuple[TensorMap, ...]:
        widths = arguments.widths or [2 * arguments.n if self.spec.interleaved else arguments.n] * self.spec.weights
        return tuple(
            self.b.tensor_map(weight.b, (width, arguments.k, arguments.groups), index % self.b.parts)
            for index, (weight, width) in enumerate(zip(arguments.weights, widths, strict=True))
        )

    def arguments_of(self, cta: Cta, tile: Tile) -> GemmArguments:
        """Returns the arguments of the matmul that a tile belongs to."""
        arguments = cta.arguments
        if self.spec.form == Form.MERGED:
            start = ptx.pick(tile.group, list(accumulate(arguments.widths[:-1], initial=Int64(0))))
            out = arguments.out._replace(address=arguments.out.address + start * self.spec.epilogue.out.itemsize)
            return arguments._replace(weights=(ptx.pick(tile.group, arguments.weights),), out=out)
        return read_group(self.spec, arguments.grouping.table, tile.group) if self.spec.form == Form.LIST else arguments

    def loaders(self, cta: Cta, tile: Tile | None = None) -> tuple[OperandLoader, Any]:
        config, arguments = self.config, cta.arguments
        place_m, place_n = cta.rank % config.cluster_m, cta.rank // config.cluster_m
        same_m = Int32(sum(1 << (n * config.cluster_m) for n in range(config.cluster_n))) << place_m
        same_n = Int32((1 << config.cluster_m) - 1) << (place_n * config.cluster_m)
        a, b = cta.shared + config.shared.a, cta.shared + config.shared.b
        weights = tuple(weight.b for weight in arguments.weights)
        a = OperandLoader(self.a, cta.maps.a, (arguments.a,), a, place_n, same_m, read_once=False)
        b = OperandLoader(self.b, cta.maps.b, weights, b, place_m, same_n, read_once=config.read_once)
        if self.spec.form == Form.MERGED:
            members = zip(cta.maps.b, weights, strict=False)
            return a, MemberLoader(tuple(replace(b, maps=(each,), views=(view,)) for each, view in members))
        if tile is None or self.spec.form != Form.LIST:
            return a, b
        own = [tensor_map_address(arguments.grouping.table, tile.group, i) for i in range(1 + len(weights))]
        return a.for_group(own[:1]), b.for_group(own[1:])

    def mma_operands(self, cta: Cta) -> tuple[Any, ...]:
        """Returns the layouts of the MMA's row and column operands, and then their addresses."""
        order = -1 if self.config.swap else 1
        addresses = cta.shared + self.config.shared.a, cta.shared + self.config.shared.b
        return *(self.a, self.b)[::order], *addresses[::order]

    def store(self, cta: Cta, warp: Int32) -> Any:
        if not self.spec.staged:
            return DirectStore(self.spec)
        buffers = cta.shared + self.config.shared.store + warp * self.config.store_buffers * STORE_BUFFER_BYTES
        return StagedStore(self.spec, cta.maps.out, buffers)

    def _cluster_shape(self) -> tuple[int, int, int] | None:
        return (self.config.cluster, 1, 1) if self.config.cluster > 1 else None

    def _scheduler(self, tiling: Tiling, arguments: GemmArguments) -> Any:
        spec = self.spec
        m, n, k, groups = map(Int32, arguments[:4])
        if spec.form == Form.MERGED:
            return MergedScheduler(tiling, m, tuple(map(Int32, arguments.widths)), k, spec.k_major[0])
        if spec.form in (Form.DENSE, Form.BATCHED):
            return DenseScheduler(tiling, m, n, k, groups if spec.form == Form.BATCHED else None, spec.k_major[0])
        contiguous = any(spec.k_major) if spec.form == Form.RAGGED_K else not spec.k_major[0]
        ahead = 3 if spec.form == Form.RAGGED_M and self.config.tile_m <= 16 else 0
        grouped = GroupedScheduler(tiling, spec.form, arguments, 16 // spec.a.itemsize if contiguous else 1, ahead)
        return RowScheduler.over(grouped) if spec.combine else grouped
