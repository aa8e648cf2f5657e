"""Takes items as they come, finds the tiles of keys that each needs, and loads them."""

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
from cutlass_ops.kernels.common.attention.tile_states import DEAD, MIXED, PLAIN
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.sm90.prefill.config import CONSUMERS, TILE_ROWS, PrefillSpec
from cutlass_ops.kernels.sm90.prefill.panels import Item, Panel, Shared

_TICKET_BARRIER = 1 + CONSUMERS


class TensorMaps(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any


@dataclass(frozen=True)
class Producer:
    """The first warp issues TMA. Where rows are copied, four warps walk the same items together."""

    spec: PrefillSpec
    shared: Shared
    arguments: PrefillArguments
    maps: TensorMaps
    warp: Int32

    @cute.jit
    def run(self) -> None:
        sizes = self.arguments.attention.sizes
        index, turn, step = cute.arch.block_idx()[0], Int32(0), Int32(0)
        while index < Int32(sizes.batch * sizes.kv_heads * sizes.ratio * sizes.row_blocks):
            step = self._load_item(self._item(index), turn, step)
            turn += 1
            index = self._next_index(turn)
        self._announce(Item(*[Int32(-1)] * 5), turn, 0)
        ptx.finish_copies()

    def _item(self, index: Int32) -> Item:
        """Within a group of heads the last queries go first: if the mask is causal, they take longest."""
        attention, group = self.arguments.attention, Int32(self.arguments.group)
        batches, kv_heads, ratio, _, blocks = map(Int32, attention.sizes[:5])
        groups, within = divide(index, group * blocks)
        from_end, member = divide(within, cutlass.min(batches * kv_heads * ratio - groups * group, group))
        # Heads that share keys are neighbours, and then sequences, which may share a bias.
        rest, sibling = divide(groups * group + member, ratio)
        kv_head, batch = divide(rest, batches)
        length = cute.arch.make_warp_uniform(self._masking().length(batch))
        return Item(batch, kv_head * ratio + sibling, (blocks - 1 - from_end) * TILE_ROWS, length, Int32(0))

    @cute.jit
    def _next_index(self, turn: Int32) -> Int32:
        counter, slot = self.arguments.counter, ptx.shared_base() + self.spec.shared.tickets + 4 * (turn & 1)
        if cute.arch.thread_idx()[0] == 0:
            taken = Int32(0)
            if counter != 0:
                taken = ptx.increment(counter)
            ptx.store_shared(slot, [taken + Int32(self.arguments.attention.work.ctas)])
        cute.arch.barrier(barrier_id=_TICKET_BARRIER, number_of_threads=self.spec.producer_threads)
        return cute.arch.make_warp_uniform(ptx.load_shared(Int32, 1, slot)[0])

    @cute.jit
    def _load_item(self, item: Item, turn: Int32, step: Int32) -> Int32:
        """Returns the step after its last."""
        first, end = self._reach(item)
        tiles = Int32(0)
        for run in cutlass.range(first, end, 32, unroll=1):
            tiles += warp.count(self._state(item, run, end) != DEAD)
        self._announce(item._replace(tiles=tiles), turn, self.shared.q.stage_bytes)
        for run in cutlass.range(first, end, 32, unroll=1):
            state = self._state(item, run, end)
            live, mixed = Int32(cute.arch.vote_ballot_sync(state != DEAD)), cute.arch.vote_ballot_sync(state == MIXED)
            while live != 0:
                place = Int32(cute.arch.popc((live & -live) - 1))
                self._load_tile(item, (run + place) * self.spec.tile_keys, Int32(mixed) >> place & 1, step)
                live &= live - 1
                step += 1
        return step

    def _reach(self, item: Item) -> tuple[Int32, Int32]:
        """The first tile that the length, causality and the window leave to the item, and the one after the last."""
        last_row = cutlass.min(item.first_row + TILE_ROWS, Int32(self.arguments.attention.sizes.queries)) - 1
        top, bottom = (self._masking().span(item.length, row) for row in (item.first_row, last_row))
        return divide(top.first, self.spec.tile_keys)[0], ceil_div(cutlass.max(bottom.end, 0), self.spec.tile_keys)

    def _state(self, item: Item, run: Int32, end: Int32) -> Int32:
        """Of this lane's tile of a run."""
        tile, state = run + cute.arch.lane_idx(), Int32(MIXED if self.spec.features.mask else PLAIN)
        if self.spec.planned:
            block = divide(item.first_row, TILE_ROWS)[0]
            address = self.arguments.states.at(torch.uint8, item.batch, item.head, block, tile)
            return ptx.load_or_zero(torch.uint8, address, when=tile < end)
        return ptx.select(tile < end, state, DEAD)

    @cute.jit
    def _announce(self, item: Item, turn: Int32, q_bytes: int) -> None:
        pipeline = self.shared.q_pipeline
        if self.warp == 0:
            pipeline.wait_empty(turn)
            with cute.arch.elect_one():
                self.shared.write_item(turn, item)
                cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(turn), q_bytes)
            if cutlass.const_expr(q_bytes > 0):
                corner = item.batch, item.head, item.first_row, Int32(0)
                self.shared.q.load(self.maps.q, corner, pipeline.stage(turn), pipeline.full(turn))

    def _load_tile(self, item: Item, first_key: Int32, has_bias: Int32, step: Int32) -> None:
        shared, attention = self.shared, self.arguments.attention
        kv_head = divide(item.head, Int32(attention.sizes.ratio))[0]
        keys = [first_key + place for place in self._places()] if self.spec.copies_rows else []
        pages = [page_of(self.spec.features, attention, item.batch, key) for key in keys]
        for side, (panel, pipeline) in enumerate(((shared.k, shared.k_pipeline), (shared.v, shared.v_pipeline))):
            pipeline.wait_empty(step)
            if side == 0:
                self._open_stage(item, first_key, has_bias, step)
            if self.spec.copies_rows:
                for place, key, page in zip(self._places(), keys, pages, strict=True):
                    row = cache_row(self.spec.features, attention, page, kv_head, key)
                    self._copy_row(
                        panel, pipeline.stage(step), place, (row.k, row.v)[side], row.exists & (key < item.length)
                    )
                cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(step))
            else:
                if side == 1:
                    with cute.arch.elect_one():
                        cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(step), panel.stage_bytes)
                corner = item.batch, kv_head, first_key, Int32(0)
                panel.load(self.maps[1 + side], corner, pipeline.stage(step), pipeline.full(step))

    @cute.jit
    def _open_stage(self, item: Item, first_key: Int32, has_bias: Int32, step: Int32) -> None:
        """Says which tile comes to a stage of k, and loads its bias."""
        pipeline, k_bytes = self.shared.k_pipeline, (not self.spec.copies_rows) * self.shared.k.stage_bytes
        bias_bytes = self.spec.staged_bias * self.shared.bias.stage_bytes
        if self.warp == 0:
            with cute.arch.elect_one():
                self.shared.write_note(step, first_key, has_bias)
                cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(step), k_bytes + has_bias * bias_bytes)
            if cutlass.const_expr(self.spec.staged_bias):
                if has_bias != 0:
                    corner = item.batch, item.head, item.first_row, first_key
                    self.shared.bias.load(self.maps.bias, corner, pipeline.stage(step), pipeline.full(step))

    def _places(self) -> list[Int32]:
        """The rows of a tile that this thread helps to copy."""
        lanes = self.shared.k.strip_bytes // 16
        own = divide(cute.arch.thread_idx()[0], lanes)[0]
        return [own + first for first in range(0, self.spec.tile_keys, self.spec.producer_threads // lanes)]

    def _copy_row(self, panel: Panel, stage: Int32, place: Int32, source: Any, wanted: Any) -> None:
        own, used = 16 * cute.arch.lane_idx() & panel.strip_bytes - 1, 2 * self.spec.features.head_size
        for byte in range(0, panel.row_bytes, panel.strip_bytes):
            valid = wanted if byte + panel.strip_bytes <= used else wanted & (byte + own < used)
            read = ptx.select(valid, Int32(16), 0)
            ptx.copy_async(panel.at(stage, place, byte, own), source + own + byte, 16, read, ptx.EVICT_NORMAL)

    def _masking(self) -> Masking:
        return Masking(self.spec.features, self.arguments.attention)
