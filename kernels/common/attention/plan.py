"""Lists the tiles of keys that a mask leaves, so that the others are never read and the rest can be shared evenly.

A *list* belongs to a sequence, or to one of its KV heads if the mask tells heads apart. An entry has a bit for each
key of a tile, set if any row sees that key, and then the tile's first key.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32

from cutlass_ops.kernels.common import ptx, warp
from cutlass_ops.kernels.common.attention.arguments import (
    PLAN_ENTRY_BYTES,
    PLAN_KEY_OFFSET,
    AttentionArguments,
    Features,
)
from cutlass_ops.kernels.common.attention.masking import Masking, Span
from cutlass_ops.kernels.common.attention.softmax import NEG_INF
from cutlass_ops.kernels.common.integers import bits_between, ceil_div, divide
from cutlass_ops.kernels.common.naming import name_kernel

_MAX_WARPS = 16
_MAX_CLUSTER = 8
_RUN_KEYS = 32 * 32  # that a warp reads at once
_COUNTS_BYTES = 4 * _MAX_WARPS * _MAX_CLUSTER


@dataclass(frozen=True)
class Plan:
    arguments: AttentionArguments
    tile_keys: int

    def count(self, list_index: Int32) -> Int32:
        """Returns the length of a list. It is at least 1: an empty list has one tile with no key."""
        # The bounds matter only to a guess, made before the plan is sure to be written.
        return cutlass.max(cutlass.min(ptx.load(torch.int32, self.count_address(list_index)), self._tiles()), 1)

    def count_address(self, list_index: Int32) -> Int64:
        return self.arguments.work.plan_counts + Int64(list_index) * 4

    def entry_address(self, list_index: Int32, entry: Int32) -> Int64:
        return self.arguments.work.plan_entries + (Int64(list_index) * self._tiles() + entry) * PLAN_ENTRY_BYTES

    def _tiles(self) -> Int32:
        return ceil_div(Int32(self.arguments.sizes.capacity), self.tile_keys)


class Planner:
    """The kernel that writes the plan.

    A cluster makes one list. In each round every warp reads a run of the mask and tells all the others how many
    live tiles it found, from which each knows where its entries go.
    """

    def __init__(self, features: Features, tile_keys: int) -> None:
        self.features = features
        self.tile_keys = tile_keys
        self.tile_words = tile_keys // 32

    @cute.jit
    def launch(self, arguments: AttentionArguments, stream: CUstream) -> None:
        runs = ceil_div(Int32(arguments.sizes.capacity), _RUN_KEYS)
        warps, cluster = cutlass.min(runs, _MAX_WARPS), cutlass.min(ceil_div(runs, _MAX_WARPS), _MAX_CLUSTER)
        name_kernel(self.kernel, "mask_plan")
        self.kernel(arguments, runs, warps, cluster).launch(
            grid=(Int32(arguments.sizes.batch * arguments.work.plan_heads) * cluster, 1, 1),
            block=(32 * warps, 1, 1),
            cluster=(cluster, 1, 1),
            max_number_threads=(32 * _MAX_WARPS, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=100,  # as in the kernel that starts beside it
            smem=2 * _COUNTS_BYTES,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, arguments: AttentionArguments, runs: Int32, warps: Int32, cluster: Int32) -> None:
        plan, lane = Plan(arguments, self.tile_keys), cute.arch.lane_idx()
        list_index, rank = divide(cute.arch.block_idx()[0], cluster)
        warp_id = rank * warps + cute.arch.warp_idx()
        cute.arch.griddepcontrol_launch_dependents()
        self._sync_cluster(cluster)  # Every CTA's shared memory exists.
        cute.arch.griddepcontrol_wait()

        listed, counts = Int32(0), Int32(0)
        for first_run in cutlass.range(0, runs, warps * cluster, unroll=1):
            first_key = (first_run + warp_id) * _RUN_KEYS
            word = self._read_run(arguments, list_index, first_key)  # Lane `i` has word `i`.
            tile, within = divide(lane, self.tile_words)
            filled = Int32(cute.arch.vote_ballot_sync(word != 0))
            live = (filled >> tile * self.tile_words & (1 << self.tile_words) - 1) != 0
            leaders = Int32(cute.arch.vote_ballot_sync(live & (within == 0)))

            before, total = self._scan(ptx.shared_base() + counts, warp_id, warps, cluster, cute.arch.popc(leaders))
            entry = plan.entry_address(list_index, listed + before + cute.arch.popc(leaders & (1 << lane - within) - 1))
            ptx.store_global(entry + 4 * within, [word], when=live)
            ptx.store_global(entry + PLAN_KEY_OFFSET, [first_key + 32 * lane], when=live & (within == 0))
            listed += total
            counts ^= _COUNTS_BYTES  # A slow warp may still be reading the other half.

        if warp_id == 0:
            nothing = (listed == 0) & (lane < PLAN_ENTRY_BYTES // 4)
            ptx.store_global(plan.entry_address(list_index, Int32(0)) + 4 * lane, [Int32(0)], when=nothing)
            ptx.store_global(plan.count_address(list_index), [cutlass.max(listed, 1)], when=lane == 0)

    @cute.jit
    def _read_run(self, arguments: AttentionArguments, list_index: Int32, first_key: Int32) -> Int32:
        masking, lane = Masking(self.features, arguments), cute.arch.lane_idx()
        batch, kv_head = divide(list_index, Int32(arguments.work.plan_heads))
        ratio, length = Int32(arguments.sizes.ratio), masking.length(batch)
        mask = arguments.mask
        starts = mask.address | mask.stride0 | mask.stride1 | mask.stride2 | arguments.sizes.capacity
        word = Int32(0)
        for head in cutlass.range(ptx.select(mask.stride1 == 0, Int32(1), ratio), unroll=1):
            for query in cutlass.range(Int32(arguments.sizes.queries), unroll=1):
                row, span = masking.row_address(batch, kv_head * ratio + head, query), masking.span(length, query)
                if (mask.stride3 == 1) & (starts & 15 == 0) & (self.features.mask == torch.bool):
                    word |= _read_aligned_bools(row, span, first_key + 32 * lane)
                else:
                    for half in cutlass.range(2, unroll=1):
                        word |= _read_strided(masking, row, span, first_key, 16 * half)
        return word

    @cute.jit
    def _scan(self, counts: Int32, warp_id: Int32, warps: Int32, cluster: Int32, own: Int32) -> tuple[Int32, Int32]:
        """Returns the sum of `own` over the cluster's warps before this one, and over all of them."""
        lane = cute.arch.lane_idx()
        if cluster > 1:
            ptx.store_peer(counts + 4 * warp_id, lane, own, when=lane < cluster)
        else:
            ptx.store_shared(counts + 4 * warp_id, [own], when=lane == 0)
        self._sync_cluster(cluster)
        warp_counts = ptx.load_shared(Int32, 4, counts + 16 * lane)
        return self._sum_below(warp_counts, warp_id), self._sum_below(warp_counts, warps * cluster)

    @staticmethod
    def _sum_below(warp_counts: tuple[Int32, ...], end: Int32) -> Int32:
        first = 4 * cute.arch.lane_idx()
        return warp.reduce_sum(sum(ptx.select(first + i < end, count, 0) for i, count in enumerate(warp_counts)))

    @cute.jit
    def _sync_cluster(self, cluster: Int32) -> None:
        if cluster > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()


def _read_aligned_bools(row: Int64, span: Span, first_key: Int32) -> Int32:
    """Returns the bits of the 32 keys from `first_key`, read by this lane alone."""
    word = Int32(0)
    for half in (0, 16):
        readable = cutlass.min(first_key + half, cutlass.max(span.end - 1, 0) & -16)
        for i, four in enumerate(ptx.load_global(Int32, 4, row + readable)):
            tops = Uint32(((four & 0x7F7F7F7F) + 0x7F7F7F7F | four) >> 7 & 0x01010101)  # 1 for each byte that is not 0
            word |= Int32(tops * 0x10204080 >> 28) << half + 4 * i
    return word & bits_between(span.first - first_key, span.end - first_key)


def _read_strided(masking: Masking, row: Int64, span: Span, first_key: Int32, first_word: Int32) -> Int32:
    """Reads 16 words of a run's bits. The whole warp reads each word, and lane `i` returns word `i`."""
    lane, word = cute.arch.lane_idx(), Int32(0)
    biases = [masking.bias(row, span, first_key + 32 * (first_word + i) + lane) for i in range(16)]
    for i, bias in enumerate(biases):
        word = ptx.select(lane == first_word + i, ~Int32(cute.arch.vote_ballot_sync(bias == NEG_INF)), word)
    return word
