"""The producer: it takes work tiles from an atomic counter, finds the tiles of keys that each needs, and loads them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention.arguments import PrefillArguments
from cutlass_ops.kernels.common.attention.masking import Masking
from cutlass_ops.kernels.common.attention.paging import cache_row, page_of
from cutlass_ops.kernels.common.attention.tile_states import EMPTY, FULL, PARTIAL
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.gemm.cute.spec import WARP_ROWS
from cutlass_ops.kernels.sm90.prefill.config import CONSUMERS, TILE_ROWS, PrefillSpec
from cutlass_ops.kernels.sm90.prefill.storage import SharedStorage, SmemTile, WorkTile

_NEXT_WORK_BARRIER = 1 + CONSUMERS


class TensorMaps(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any


@dataclass(frozen=True)
class Producer:
    """The first warp issues TMA. Where rows are copied, four warps walk the same work tiles together."""

    spec: PrefillSpec
    shared: SharedStorage
    arguments: PrefillArguments
    maps: TensorMaps
    warp: Int32

    @cute.jit
    def run(self) -> None:
        sizes, splits = self.arguments.attention.sizes, self.arguments.attention.work.splits
        index, q_step, step = cute.arch.block_idx()[0], Int32(0), Int32(0)
        while index < Int32(sizes.batch * sizes.kv_heads * sizes.row_blocks * splits) * self._packs():
            step = self._load_work(self._work_tile(index), q_step, step)
            q_step += 1
            index = self._next_index(q_step)
        self._load_q(WorkTile(*[Int32(-1)] * 6), q_step, 0)
        ptx.finish_copies()

    def _work_tile(self, index: Int32) -> WorkTile:
        """Returns work tile `index`. In a group of packs the last queries, the longest if causal, go first."""
        attention, group = self.arguments.attention, Int32(self.arguments.group)
        batches, kv_heads, ratio, _, blocks = map(Int32, attention.sizes[:5])
        index, split = divide(index, Int32(attention.work.splits))
        groups, within = divide(index, group * blocks)
        from_end, member = divide(within, cutlass.min(batches * kv_heads * self._packs() - groups * group, group))
        # Heads that share keys are neighbours, and then sequences, which may share a bias.
        rest, sibling = divide(groups * group + member, self._packs())
        kv_head, batch = divide(rest, batches)
        length = cute.arch.make_warp_uniform(self._masking().length(batch))
        head = kv_head * ratio + (sibling << Int32(self.arguments.pack_bits))
        return WorkTile(batch, head, (blocks - 1 - from_end) * self._block_rows(), length, Int32(0), split)

    def _packs(self) -> Int32:
        """Returns the number of packs for each KV head."""
        return (Int32(self.arguments.attention.sizes.ratio) - 1 >> Int32(self.arguments.pack_bits)) + 1

    def _block_rows(self) -> Int32:
        return Int32(TILE_ROWS) >> Int32(self.arguments.pack_bits)

    @cute.jit
    def _next_index(self, q_step: Int32) -> Int32:
        counter, slot = self.arguments.counter, ptx.shared_base() + self.spec.shared.next_work + 4 * (q_step & 1)
        if cute.arch.thread_idx()[0] == 0:
            taken = Int32(0)
            if counter != 0:
                taken = ptx.increment(counter)
            ptx.store_shared(slot, [taken + Int32(self.arguments.attention.work.ctas)])
        cute.arch.barrier(barrier_id=_NEXT_WORK_BARRIER, number_of_threads=self.spec.producer_threads)
        return cute.arch.make_warp_uniform(ptx.load_shared(Int32, 1, slot)[0])

    @cute.jit
    def _load_work(self, work: WorkTile, q_step: Int32, step: Int32) -> Int32:
        """Loads a work tile's q, K and V, and returns the next step of the K and V pipelines."""
        first, end = self._tile_range(work)
        tiles = Int32(0)
        for run in cutlass.range(first, end, 32, unroll=1):
            tiles += warp.count(self._state(work, run, end) != EMPTY)
        self._load_q(work._replace(tiles=tiles), q_step, self.shared.q.stage_bytes)
        for run in cutlass.range(first, end, 32, unroll=1):
            state = self._state(work, run, end)
            live = Int32(cute.arch.vote_ballot_sync(state != EMPTY))
            partial = cute.arch.vote_ballot_sync(state == PARTIAL)
            while live != 0:
                place = Int32(cute.arch.popc((live & -live) - 1))
                self._load_tile(work, (run + place) * self.spec.tile_keys, Int32(partial) >> place & 1, step)
                live &= live - 1
                step += 1
        return step

    def _tile_range(self, work: WorkTile) -> tuple[Int32, Int32]:
        """Returns the range of tiles in its split of the keys that the length, causality and the window leave."""
        attention, keys = self.arguments.attention, self.spec.tile_keys
        last_row = cutlass.min(work.first_row + self._block_rows(), Int32(attention.sizes.queries)) - 1
        top, bottom = (self._masking().span(work.length, row) for row in (work.first_row, last_row))
        first, end = divide(top.first, keys)[0], ceil_div(cutlass.max(bottom.end, 0), keys)
        share = ceil_div(cutlass.max(end - first, 0), Int32(attention.work.splits))
        return first + work.split * share, cutlass.min(first + (work.split + 1) * share, end)

    def _state(self, work: WorkTile, run: Int32, end: Int32) -> Int32:
        """Returns the mask's state for tile `run + lane`, which is EMPTY from `end` on."""
        tile, state = run + cute.arch.lane_idx(), Int32(PARTIAL if self.spec.features.mask else FULL)
        if self.spec.planned:
            block = divide(work.first_row, TILE_ROWS)[0]
            address = self.arguments.states.at(torch.uint8, work.batch, work.head, block, tile)
            return ptx.load_or_zero(torch.uint8, address, when=tile < end)
        return ptx.select(tile < end, state, EMPTY)

    @cute.jit
    def _load_q(self, work: WorkTile, q_step: Int32, q_bytes: int) -> None:
        pipeline = self.shared.q_pipeline
        if self.warp == 0:
            pipeline.wait_empty(q_step)
            with cute.arch.elect_one():
                self.shared.write_work(q_step, work)
                cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(q_step), q_bytes)
            if cutlass.const_expr(q_bytes > 0):
                for index in cutlass.range(4 * CONSUMERS, unroll=1):
                    self._load_warps_q(work.of_warp(self.arguments, index), index, q_step)

    def _load_warps_q(self, work: WorkTile, index: Int32, q_step: Int32) -> None:
        """TMA is slow to fill in missing rows, so a warp that has none gets the first ones."""
        piece, pipeline, row = self.shared.q_piece, self.shared.q_pipeline, work.first_row + index * WARP_ROWS
        row, strips = ptx.select(row < self.arguments.attention.sizes.queries, row, 0), self.spec.width // piece.columns
        for strip in range(strips):
            place = (pipeline.stage(q_step) * strips + strip) * 4 * CONSUMERS + index
            piece.load(
                self.maps.q, (work.batch, work.head, row, Int32(strip * piece.columns)), place, pipeline.full(q_step)
            )

    def _load_tile(self, work: WorkTile, first_key: Int32, has_bias: Int32, step: Int32) -> None:
        shared, attention = self.shared, self.arguments.attention
        kv_head = divide(work.head, Int32(attention.sizes.ratio))[0]
        keys = [first_key + place for place in self._tile_rows()] if self.spec.copies_rows else []
        pages = [page_of(self.spec.features, attention, work.batch, key) for key in keys]
        for side, (operand, pipeline) in enumerate(((shared.k, shared.k_pipeline), (shared.v, shared.v_pipeline))):
            pipeline.wait_empty(step)
            if side == 0:
                self._begin_k_stage(work, first_key, has_bias, step)
            if self.spec.copies_rows:
                for place, key, page in zip(self._tile_rows(), keys, pages, strict=True):
                    row = cache_row(self.spec.features, attention, page, kv_head, key)
                    self._copy_row(
                        operand, pipeline.stage(step), place, (row.k, row.v)[side], row.exists & (key < work.length)
                    )
                cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(step))
            else:
                if side == 1:
                    with cute.arch.elect_one():
                        cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(step), operand.stage_bytes)
                origin = work.batch, kv_head, first_key, Int32(0)
                operand.load(self.maps[1 + side], origin, pipeline.stage(step), pipeline.full(step))

    @cute.jit
    def _begin_k_stage(self, work: WorkTile, first_key: Int32, has_bias: Int32, step: Int32) -> None:
        """Writes the tile info of a stage of k, and loads its bias."""
        pipeline, k_bytes = self.shared.k_pipeline, (not self.spec.copies_rows) * self.shared.k.stage_bytes
        bias_bytes = self.spec.staged_bias * self.shared.bias.stage_bytes
        if self.warp == 0:
            with cute.arch.elect_one():
                self.shared.write_tile_info(step, first_key, has_bias)
                cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(step), k_bytes + has_bias * bias_bytes)
            if cutlass.const_expr(self.spec.staged_bias):
                if has_bias != 0:
                    origin = work.batch, work.head, work.first_row, first_key
                    self.shared.bias.load(self.maps.bias, origin, pipeline.stage(step), pipeline.full(step))

    def _tile_rows(self) -> list[Int32]:
        """Returns the rows of a tile that this thread helps to copy."""
        lanes = self.shared.k.strip_bytes // 16
        own = divide(cute.arch.thread_idx()[0], lanes)[0]
        return [own + first for first in range(0, self.spec.tile_keys, self.spec.producer_threads // lanes)]

    def _copy_row(self, operand: SmemTile, stage: Int32, place: Int32, source: Any, wanted: Any) -> None:
        own, features = 16 * cute.arch.lane_idx() & operand.strip_bytes - 1, self.spec.features
        used = 2 * (features.value_size if operand == self.shared.v else features.head_size)
        for byte in range(0, operand.row_bytes, operand.strip_bytes):
            valid = wanted if byte + operand.strip_bytes <= used else wanted & (byte + own < used)
            read = ptx.select(valid, Int32(16), 0)
            ptx.copy_async(operand.at(stage, place, byte, own), source + own + byte, 16, read, ptx.EVICT_NORMAL)

    def _masking(self) -> Masking:
        return Masking(self.spec.features, self.arguments.attention)
