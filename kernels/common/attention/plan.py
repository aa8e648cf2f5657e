"""Lists the tiles of keys that a mask leaves, so that the others are never read and the rest can be shared evenly.

A *list* belongs to a sequence, or to one of its KV heads if the mask tells heads apart. An entry names a tile and
has a bit for each of its keys, set if any row sees that key.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention.arguments import (
    PLAN_BITS_BYTES,
    PLAN_ENTRY_BYTES,
    AttentionArguments,
    Features,
)
from cutlass_ops.kernels.common.attention.masking import Masking
from cutlass_ops.kernels.common.attention.softmax import NO_LOGIT
from cutlass_ops.kernels.common.integers import ceil_div, divide

_WARPS = 16
_WORDS_AT_ONCE = 16  # of 32 keys, by one warp
_KEYS_AT_ONCE = _WARPS * _WORDS_AT_ONCE * 32
_MAX_CLUSTER = 8


@dataclass(frozen=True)
class Plan:
    arguments: AttentionArguments
    tile_keys: int

    def count(self, list_index: Int32) -> Int32:
        """At least 1: an empty list has one tile with no key."""
        return ptx.load(torch.int32, self.count_address(list_index))

    def first_key(self, list_index: Int32, entry: Int32) -> Int32:
        return ptx.load(torch.int32, self.entry_address(list_index, entry) + PLAN_BITS_BYTES) * self.tile_keys

    def key_bits(self, list_index: Int32, entry: Int32, offset: Int32) -> Int32:
        """The bits of a tile's keys, from `offset` to the end of its word."""
        return ptx.load(torch.int32, self.entry_address(list_index, entry) + (offset >> 5) * 4) >> (offset & 31)

    def tiles(self) -> Int32:
        return ceil_div(Int32(self.arguments.sizes.capacity), self.tile_keys)

    def count_address(self, list_index: Int32) -> Int64:
        return self.arguments.work.plan_counts + Int64(list_index) * 4

    def entry_address(self, list_index: Int32, entry: Int32) -> Int64:
        return self.arguments.work.plan_entries + (Int64(list_index) * self.tiles() + entry) * PLAN_ENTRY_BYTES

    def bits_address(self, list_index: Int32, tile: Int32) -> Int64:
        """Of any tile, dropped or not."""
        return self.arguments.work.plan_bits + (Int64(list_index) * self.tiles() + tile) * PLAN_BITS_BYTES


class Planner:
    """The kernel that writes the plan. A cluster reads a list's part of the mask, and its first CTA compacts it."""

    def __init__(self, features: Features, tile_keys: int) -> None:
        self.features = features
        self.tile_keys = tile_keys
        self.tile_words = tile_keys // 32

    @cute.jit
    def launch(self, arguments: AttentionArguments, stream: CUstream) -> None:
        cluster = cutlass.min(ceil_div(Int32(arguments.sizes.capacity), _KEYS_AT_ONCE), _MAX_CLUSTER)
        self.kernel.set_name_prefix("cutlass_ops_mask_plan")
        self.kernel(arguments, cluster).launch(
            grid=(Int32(arguments.sizes.batch * arguments.work.plan_heads) * cluster, 1, 1),
            block=(32 * _WARPS, 1, 1),
            cluster=(cluster, 1, 1),
            smem=4 * _WARPS,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: AttentionArguments, cluster: Int32) -> None:
        plan = Plan(arguments, self.tile_keys)
        list_index, rank = divide(cute.arch.block_idx()[0], cluster)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        self._mark_keys(plan, list_index, rank, cluster)
        if cluster > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        if rank == 0:
            self._compact(plan, list_index)

    @cute.jit
    def _mark_keys(self, plan: Plan, list_index: Int32, rank: Int32, cluster: Int32) -> None:
        arguments, lane = plan.arguments, cute.arch.lane_idx()
        masking = Masking(self.features, arguments)
        batch, kv_head = divide(list_index, Int32(arguments.work.plan_heads))
        ratio = Int32(arguments.sizes.ratio)
        heads = ptx.select(arguments.mask.stride1 == 0, Int32(1), ratio)
        length = masking.length(batch)
        words = plan.tiles() * self.tile_words
        start = (rank * _WARPS + cute.arch.warp_idx()) * _WORDS_AT_ONCE
        for first in cutlass.range(start, words, cluster * _WARPS * _WORDS_AT_ONCE, unroll=1):
            seen = Int32(0)  # Bit `i` is for this lane's key in word `first + i`.
            for head in cutlass.range(heads, unroll=1):
                for query in cutlass.range(Int32(arguments.sizes.queries), unroll=1):
                    row = masking.row_address(batch, kv_head * ratio + head, query)
                    span = masking.span(length, query)
                    for i in cutlass.range_constexpr(_WORDS_AT_ONCE):
                        key = (first + i) * 32 + lane
                        seen |= Int32(span.holds(key) & ~Boolean(masking.bias(row, key) == NO_LOGIT)) << i
            word = Int32(0)
            for i in cutlass.range_constexpr(_WORDS_AT_ONCE):
                word = ptx.select(lane == i, Int32(cute.arch.vote_ballot_sync((seen >> i & 1) == 1)), word)
            tile, within = divide(first + lane, self.tile_words)
            wanted = (lane < _WORDS_AT_ONCE) & (first + lane < words)
            ptx.store_global(plan.bits_address(list_index, tile) + 4 * within, [word], when=wanted)

    @cute.jit
    def _compact(self, plan: Plan, list_index: Int32) -> None:
        thread, lane, warp_index = cute.arch.thread_idx()[0], cute.arch.lane_idx(), cute.arch.warp_idx()
        counts = ptx.shared_base()
        listed = Int32(0)
        for first in cutlass.range(0, plan.tiles(), 32 * _WARPS, unroll=1):
            tile = first + thread
            bits = ptx.load_global(Int32, self.tile_words, plan.bits_address(list_index, cutlass.min(tile, plan.tiles() - 1)))
            live = (tile < plan.tiles()) & self._any(bits)
            ptx.store_shared(counts + 4 * warp_index, [warp.count(live)], when=lane == 0)
            cute.arch.sync_threads()
            of_warp = ptx.load_shared(Int32, 1, counts + 4 * (lane % _WARPS))[0]
            before = warp.total(ptx.select(lane < warp_index, of_warp, 0)) + warp.running_total(Int32(live)) - 1
            self._write_entry(plan, list_index, listed + before, tile, bits, live)
            listed += warp.total(ptx.select(lane < _WARPS, of_warp, 0))
            cute.arch.sync_threads()
        if thread == 0:
            self._write_entry(plan, list_index, Int32(0), Int32(0), (Int32(0),) * self.tile_words, listed == 0)
            ptx.store_global(plan.count_address(list_index), [cutlass.max(listed, 1)])

    @staticmethod
    def _write_entry(
        plan: Plan, list_index: Int32, entry: Int32, tile: Int32, bits: tuple[Int32, ...], wanted: Boolean
    ) -> None:
        ptx.store_global(plan.entry_address(list_index, entry), bits, when=wanted)
        ptx.store_global(plan.entry_address(list_index, entry) + PLAN_BITS_BYTES, [tile], when=wanted)

    @staticmethod
    def _any(bits: tuple[Int32, ...]) -> Boolean:
        merged = bits[0]
        for word in bits[1:]:
            merged |= word
        return merged != 0
