"""A persistent, warp-specialized matmul.

A CTA has three roles, which walk the same tiles and meet only at rings of barriers:

- one warp loads the operands' stages, by TMA, and two more help if the rows of `a` are gathered;
- one warp fetches each tile's scales and bias, and each stage's scales if they are blockwise;
- one or two consumer warpgroups multiply, apply the epilogue and store.

In CuTe's names a prefix says where a tensor is: `g` global memory, `s` shared memory, and `tCr` a thread's
share, in registers, under the MMA's partition.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.gemm_arguments import ABSENT, Form, GemmArguments, Grouping, Side
from cutlass_ops.kernels.common.group_records import read_record, record_arguments, tensor_map_address
from cutlass_ops.kernels.common.grouped_tiles import GroupedTiles
from cutlass_ops.kernels.common.integers import ceil_div
from cutlass_ops.kernels.common.naming import name_kernel
from cutlass_ops.kernels.common.ring import BARRIER_BYTES, Ring
from cutlass_ops.kernels.common.tiles import DenseTiles, MergedTiles, Tile, Tiling
from cutlass_ops.kernels.sm90.gemm.block_scales import BlockScales
from cutlass_ops.kernels.sm90.gemm.config import STORE_BUFFER_BYTES, GemmSpec
from cutlass_ops.kernels.sm90.gemm.gather import GATHER_THREADS, Gatherer
from cutlass_ops.kernels.sm90.gemm.mainloop import Mainloop
from cutlass_ops.kernels.sm90.gemm.operands import MemberLoader, OperandLoader, TensorMap, operand_layouts, transposed
from cutlass_ops.kernels.sm90.gemm.packed import PackedLoader, packed_tensor_maps
from cutlass_ops.kernels.sm90.gemm.results import Results
from cutlass_ops.kernels.sm90.gemm.split_k import SplitK
from cutlass_ops.kernels.sm90.gemm.stores import DirectStore, StagedStore
from cutlass_ops.kernels.sm90.gemm.vectors import Vectors
from cutlass_ops.kernels.sm90.gemm.widen import Widener

Tiles = DenseTiles | MergedTiles | GroupedTiles


class TensorMaps(NamedTuple):
    a: tuple[TensorMap, ...]  # none if it is gathered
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
    tiles: Tiles
    ring: Ring
    vectors: Vectors
    split: SplitK


class Gemm:
    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec
        self.config = config = spec.config
        self.a, self.b = operand_layouts(spec)
        gathers = spec.gather is not None
        self.tma_bytes = self.b.stage_bytes + (0 if gathers else self.a.stage_bytes)
        self.tma_bytes += config.scale_bytes if spec.packed else 0
        self.arrivals = 1 + gathers * GATHER_THREADS + 32 * bool(spec.blockwise)
        # The real loads queue behind the prefetches, so more than this is slower.
        self.prefetch_steps = 8 if config.stages > 12 else 4
        self.consumer_warps = 4 * config.consumers
        # Registers move between whole warpgroups only.
        self.moves_registers = config.consumers == 2 and config.accumulators(spec.promote) > 96
        self.producer_registers, self.consumer_registers = (72, 216) if gathers else (40, 232)
        self.warps = self.consumer_warps + (4 if self.moves_registers or gathers else 2)

    def example_arguments(self) -> GemmArguments:
        spec = self.spec
        grouping = {Form.DENSE: (), Form.BATCHED: (), Form.MERGED: (0,) * spec.members}.get(spec.form, Grouping())
        zeros = (ABSENT,) * (1 if spec.packed else 2 * spec.epilogue.zero_point)
        return GemmArguments(sides=(Side(),) * spec.weights, grouping=grouping, zeros=zeros)

    @cute.jit
    def __call__(self, arguments: GemmArguments, stream: CUstream) -> None:
        name_kernel(self.kernel, self.spec.name)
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
                parts.ring.init(self.arrivals, 4 * config.team * config.multicast)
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
                cute.arch.setmaxregister_decrease(self.producer_registers)
            if warp == self.consumer_warps:
                self._load_operands(parts)
            elif warp == self.consumer_warps + 1:
                cute.arch.griddepcontrol_wait()
                self._walk(parts, partial(self._fetch_vectors, parts))
                ptx.finish_copies()
            else:
                self._gather(parts)
        else:
            if cutlass.const_expr(self.moves_registers):
                cute.arch.setmaxregister_increase(self.consumer_registers)
            self._consume(parts, warp)

    @cute.jit
    def _walk(self, parts: Parts, visit: Any) -> Int32:
        """Calls `visit(tile, its first step, its turn)` for each of this CTA's tiles. Returns the number of steps."""
        step, turn, index = Int32(0), Int32(0), parts.cluster
        cursor = parts.tiles.seek(parts.tiles.start(), index)
        while parts.tiles.has(cursor, index):
            tile = parts.tiles.tile(cursor, index)
            visit(tile, step, turn)
            step += tile.k_steps
            turn += 1
            index += Int32(parts.arguments.clusters)
            cursor = parts.tiles.seek(cursor, index)
        return step

    @cute.jit
    def _prefetch(self, parts: Parts) -> None:
        """The L2 is coherent, so this is safe even if the kernel before is still writing the weights."""
        a, b = self._loaders(parts)
        a.prefetch_descriptors()
        b.prefetch_descriptors()
        if cutlass.const_expr(not parts.tiles.reads_memory):
            tile = parts.tiles.tile(parts.tiles.start(), parts.cluster)
            for step in cutlass.range(cutlass.min(tile.k_steps, self.prefetch_steps), unroll=1):
                b.prefetch(tile.n, tile.k + step * self.spec.tile_k, tile.group)

    @cute.jit
    def _load_operands(self, parts: Parts) -> None:
        if cutlass.const_expr(parts.tiles.reads_memory):
            cute.arch.griddepcontrol_wait()
        steps = self._walk(parts, partial(self._load_tile, parts))
        if cutlass.const_expr(self.config.multicast > 1):
            # The other CTAs still arrive on this one's barriers, so it may not exit yet.
            for i in cutlass.range(parts.ring.stages, unroll=1):
                parts.ring.wait_empty(steps + i)

    @cute.jit
    def _load_tile(self, parts: Parts, tile: Tile, first_step: Int32, turn: Int32) -> None:
        ring = parts.ring
        a, b = self._loaders(parts, tile)
        a_parts = self.a.parts
        rows = [tile.m + part * self.a.part_shape[0] for part in range(a_parts)]
        unused = sum(Int32(row >= tile.m_end) for row in rows) if cutlass.const_expr(a_parts > 1) else 0
        cute.arch.griddepcontrol_wait()
        for i in cutlass.range(tile.k_steps, unroll=1):
            step, k = first_step + i, tile.k + i * self.spec.tile_k
            ring.wait_empty(step)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(
                    ring.full(step), self.tma_bytes - unused * (self.a.stage_bytes // a_parts)
                )
            b.load(tile.n, k, tile.group, ring.stage(step), ring.full(step))
            if cutlass.const_expr(a_parts == 1):
                a.load(tile.m, k, tile.group, ring.stage(step), ring.full(step))
            else:
                for part in cutlass.range_constexpr(a_parts):
                    if rows[part] < tile.m_end:
                        a.load_part(part, rows[part], k, tile.group, ring.stage(step), ring.full(step))

    def _fetch_vectors(self, parts: Parts, tile: Tile, first_step: Int32, turn: Int32) -> None:
        arguments = self._arguments(parts, tile)
        if self.spec.blockwise:  # These first: the vectors have to wait for the epilogue of the tile before.
            BlockScales(self.spec, parts.ring, self._scales(parts)).load(arguments, tile, first_step)
        parts.vectors.fetch(arguments, tile, turn)

    def _gather(self, parts: Parts) -> None:
        if self.spec.gather is not None:
            cute.arch.griddepcontrol_wait()
            self._walk(
                parts, Gatherer(self.spec, parts.arguments, parts.ring, parts.shared + self.config.shared.a).load
            )
            ptx.finish_copies()

    def _consume(self, parts: Parts, warp: Int32) -> None:
        self._mainloop(parts, warp).begin()
        cute.arch.griddepcontrol_wait()
        self._walk(parts, partial(self._consume_tile, parts, warp, self._output_factor(parts.arguments)))
        self._store(parts, warp).finish()

    @cute.jit
    def _consume_tile(self, parts: Parts, warp: Int32, factor: Any, tile: Tile, first_step: Int32, turn: Int32) -> None:
        config, mainloop = self.config, self._mainloop(parts, warp)
        if (turn & 1 == mainloop.consumer) | (not config.pingpong):
            if cutlass.const_expr(config.level):
                # Each height has its own epilogue: if they met before it, ptxas would spill the accumulators.
                runs = ceil_div(tile.m_end - tile.m, config.level)
                for count in cutlass.range_constexpr(1, config.tile_m // config.level + 1):
                    if runs == count:
                        narrowed = replace(mainloop, columns=count * config.level)
                        self._compute(parts, narrowed, factor, tile, first_step, turn)
            else:
                self._compute(parts, mainloop, factor, tile, first_step, turn)

    @cute.jit
    def _compute(self, parts: Parts, mainloop: Any, factor: Any, tile: Tile, first_step: Int32, turn: Int32) -> None:
        warp, arguments, accumulators = mainloop.warp, self._arguments(parts, tile), mainloop.zeros()
        mainloop.run(accumulators, tile, first_step)
        results = Results(self.spec, accumulators, self._first_rows(mainloop), parts.vectors, turn, factor)
        if cutlass.const_expr(self.config.split_k == 1):
            self._write(parts, warp, arguments, tile, results)
        else:
            cute.arch.cluster_wait()  # The owner's barriers exist.
            if parts.split.owns(warp):
                parts.split.receive(accumulators, warp)
                self._write(parts, warp, arguments, tile, results)
            else:
                parts.split.send(accumulators, warp)

    def _write(self, parts: Parts, warp: Int32, arguments: GemmArguments, tile: Tile, results: Results) -> None:
        parts.vectors.ring.wait_full(results.turn)
        self._store(parts, warp).write(arguments, tile, results)
        parts.vectors.release(results.turn)

    # The rest puts the parts together, at compile time.

    def _cluster_shape(self) -> tuple[int, int, int] | None:
        return (self.config.cluster, 1, 1) if self.config.cluster > 1 else None

    def _tensor_maps(self, arguments: GemmArguments) -> TensorMaps:
        spec, (m, n, k, groups) = self.spec, arguments[:4]
        widths = arguments.grouping if spec.form == Form.MERGED else [2 * n if spec.interleaved else n] * spec.weights
        if spec.packed:
            weights = packed_tensor_maps(spec, arguments)
        else:
            weights = tuple(
                self.b.tensor_map(transposed(side.b), (width, k, groups), index % self.b.parts)
                for index, (side, width) in enumerate(zip(arguments.sides, widths, strict=True))
            )
        has_one_output = spec.form not in (Form.LIST, Form.MERGED)
        return TensorMaps(
            () if spec.gather else (self.a.tensor_map(arguments.a, (m, k, groups)),),
            weights,
            StagedStore.make_tensor_map(spec, arguments) if spec.staged and has_one_output else None,
        )

    def _parts(self, arguments: GemmArguments, maps: TensorMaps) -> Parts:
        spec, config = self.spec, self.config
        shared, block = ptx.shared_base(), cutlass.Uint32(cute.arch.block_idx()[0])
        rank, cluster = Int32(block % config.cluster), Int32(block // config.cluster)
        sizes = config.tile_m, spec.out_tile_n, spec.tile_k
        tiling = Tiling(*sizes, config.cluster_m, config.cluster_n, config.split_k, rank, config.level)
        ring = Ring(shared + config.shared.barriers, config.stages)
        vector_ring = Ring(ring.address + 2 * ring.stages * BARRIER_BYTES, config.vector_slots)
        split_barriers = vector_ring.address + 2 * vector_ring.stages * BARRIER_BYTES
        vectors = Vectors(spec, vector_ring, shared + config.shared.vectors)
        split = SplitK(config, shared + config.shared.inbox, split_barriers, rank)
        return Parts(arguments, maps, shared, rank, cluster, self._tiles(tiling, arguments), ring, vectors, split)

    def _tiles(self, tiling: Tiling, arguments: GemmArguments) -> Tiles:
        spec = self.spec
        m, n, k, groups = map(Int32, arguments[:4])
        if spec.form == Form.MERGED:
            return MergedTiles(tiling, m, tuple(map(Int32, arguments.grouping)), k, spec.k_major[0])
        if spec.form in (Form.DENSE, Form.BATCHED):
            return DenseTiles(tiling, m, n, k, groups if spec.form == Form.BATCHED else None, spec.k_major[0])
        contiguous = any(spec.k_major) if spec.form == Form.RAGGED_K else not spec.k_major[0]
        return GroupedTiles(tiling, spec.form, arguments, 16 // spec.a.itemsize if contiguous else 1)

    def _arguments(self, parts: Parts, tile: Tile) -> GemmArguments:
        """Those of the matmul that the tile belongs to."""
        arguments = parts.arguments
        if self.spec.form == Form.MERGED:
            start = ptx.pick(tile.group, list(accumulate(arguments.grouping[:-1], initial=Int64(0))))
            out = arguments.out._replace(address=arguments.out.address + start * self.spec.epilogue.out.itemsize)
            return arguments._replace(sides=(ptx.pick(tile.group, arguments.sides),), out=out)
        if self.spec.form != Form.LIST:
            return arguments
        record = read_record(arguments.grouping.table, tile.group)
        return record_arguments(record, self.spec.b, self.spec.k_major, self.spec.epilogue)

    def _loaders(self, parts: Parts, tile: Tile | None = None) -> tuple[OperandLoader, Any]:
        config, arguments = self.config, parts.arguments
        place_m, place_n = parts.rank % config.cluster_m, parts.rank // config.cluster_m
        same_m = Int32(sum(1 << (n * config.cluster_m) for n in range(config.cluster_n))) << place_m
        same_n = Int32((1 << config.cluster_m) - 1) << (place_n * config.cluster_m)
        a, b = parts.shared + config.shared.a, parts.shared + config.shared.b
        weights = tuple(side.b for side in arguments.sides)
        a = OperandLoader(self.a, parts.maps.a, (arguments.a,), a, place_n, same_m, read_once=False)
        b = OperandLoader(self.b, parts.maps.b, weights, b, place_m, same_n, read_once=config.read_once)
        if self.spec.packed:
            return a, PackedLoader(self.spec, b, self._scales(parts))
        if self.spec.form == Form.MERGED:
            members = zip(parts.maps.b, weights, strict=True)
            return a, MemberLoader(tuple(replace(b, maps=(each,), views=(view,)) for each, view in members))
        if tile is None or self.spec.form != Form.LIST:
            return a, b
        own = [tensor_map_address(arguments.grouping.table, tile.group, i) for i in range(1 + len(weights))]
        return a.for_group(own[:1]), b.for_group(own[1:])

    def _mainloop(self, parts: Parts, warp: Int32) -> Mainloop:
        config = self.config
        operands = [(self.a, parts.shared + config.shared.a), (self.b, parts.shared + config.shared.b)]
        (rows, row_address), (columns, column_address) = reversed(operands) if config.swap else operands
        scales = BlockScales(self.spec, parts.ring, self._scales(parts)) if self.spec.blockwise else None
        widener = Widener(self.spec, row_address, self._scales(parts)) if self.spec.packed else None
        return Mainloop(
            self.spec, parts.ring, rows, columns, row_address, column_address, warp, scales, widener, config.columns
        )

    def _scales(self, parts: Parts) -> Int32:
        return parts.shared + self.config.shared.scales

    def _store(self, parts: Parts, warp: Int32) -> DirectStore | StagedStore:
        if not self.spec.staged:
            return DirectStore(self.spec)
        buffers = parts.shared + self.config.shared.store + warp * self.config.store_buffers * STORE_BUFFER_BYTES
        return StagedStore(self.spec, parts.maps.out, buffers)

    def _first_rows(self, mainloop: Mainloop) -> list[Int32]:
        return [mainloop.warp_row(block) for block in range(self.config.blocks)]

    def _output_factor(self, arguments: GemmArguments) -> Any:
        return Float32(1) / ptx.load(torch.float32, arguments.out_scale) if self.spec.epilogue.out_scale else None
