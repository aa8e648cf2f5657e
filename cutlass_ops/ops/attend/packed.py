"""Attention over sequences of any lengths that are packed into one row, on kernels that take a batch of equal ones.

A sequence's queries are cut into *tiles* of a few fixed sizes, with no padding, and the tiles of one size are a batch.
The small tiles go first, where a causal query has the fewest keys. Only the device knows how many tiles there are, so
a batch has room for the most that there can be, and its spare tiles have no keys.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime.limits import MAX_COUNT
from cutlass_ops.ops.decode_attention import MAX_QUERIES

PREFILL_QUERIES = 128  # a tile of `attention`'s kernel
ROW_PAGE = 128


class Tiles(NamedTuple):
    """A batch of N tiles of one size."""

    sources: Tensor  # [N, size], the tokens to read
    targets: Tensor  # [N, size], the tokens to write; those of a spare tile are one past the last
    positions: Tensor  # [N, size], of the queries among their sequence's keys
    sequence: Tensor  # [N]
    seqlens: Tensor  # [N]; if causal, the keys up to the tile's last query
    page_table: Tensor  # [N, pages]

    @property
    def is_decode(self) -> bool:
        return self.sources.shape[1] <= MAX_QUERIES


Attend = Callable[[Tensor, Tiles], Tensor | tuple[Tensor, Tensor]]  # takes q as [N, Hq, size, D]


class Packing:
    """The tiles of one packed row, which all layers can share. Nothing is read on the host.

    Tiles have at most `most_queries` queries. A sequence with more is still right, in more tiles.
    """

    def __init__(
        self,
        cu_seqlens: Tensor,
        tokens: int,
        seqlens: Tensor,
        page_table: Tensor,
        page_size: int,
        causal: bool,
        most_queries: int,
    ) -> None:
        self._capacity = page_size * page_table.shape[1]
        sizes = [size for size in (PREFILL_QUERIES, MAX_QUERIES) if size <= min(most_queries, tokens)] + [1]
        self._is_in_place = sizes == [1]  # Tile `i` is token `i`.
        bounds, lengths = in_order(cu_seqlens, tokens), seqlens.long().clamp(0, self._capacity)
        starts, queries = bounds[:-1], bounds.diff()

        self._batches: list[Tiles] = []
        left, most_left = queries, tokens  # what the larger tiles have left of each sequence
        for size in sizes:
            room = min(tokens // size, starts.shape[0] * (most_left // size))
            counts, left, most_left = left // size, left % size, size - 1
            if room == 0:
                continue
            ends = bounds[1:] if self._is_in_place else counts.cumsum(0)
            tile = torch.arange(room, device=bounds.device)
            sequence = torch.bucketize(tile, ends[:-1], right=True)
            within = tile - (ends - counts)[sequence]
            is_used = (within >= 0) & (within < counts[sequence])
            offsets = (left[sequence] + within * size)[:, None] + torch.arange(size, device=bounds.device)
            targets = (starts[sequence, None] + offsets).where(is_used[:, None], tokens)
            positions = (lengths - queries)[sequence, None] + offsets
            keys = (positions[:, -1] + 1 if causal else lengths[sequence]).where(is_used, 0).to(page_table.dtype)
            sources = targets.clamp(max=tokens - 1)
            self._batches.append(Tiles(sources, targets, positions, sequence, keys, page_table[sequence]))

    def attend(self, q: Tensor, attend: Attend, return_lse: bool = False) -> tuple[Tensor, Tensor | None]:
        """Returns the output, contiguous and like q `[T, Hq, D]`, and the log-sum-exp `[T, Hq]` if `attend` gives it.

        A token in no sequence gives 0 and -inf.
        """
        tokens, heads, head_size = q.shape
        parts = list(self._parts(heads))
        if self._is_in_place and len(parts) == 1:
            result = attend(q[:, :, None], parts[0])
            return (result[0][:, :, 0], result[1][:, :, 0]) if isinstance(result, tuple) else (result[:, :, 0], None)
        out = q.new_zeros(tokens + 1, heads, head_size)
        lse = q.new_full((tokens + 1, heads), -math.inf, dtype=torch.float32) if return_lse else None
        for tiles in parts:
            result = attend(q[tiles.sources].transpose(1, 2), tiles)
            out[tiles.targets] = (result[0] if isinstance(result, tuple) else result).transpose(1, 2)
            if lse is not None:
                lse[tiles.targets] = result[1].transpose(1, 2)
        return out[:tokens], None if lse is None else lse[:tokens]

    def _parts(self, heads: int) -> Iterator[Tiles]:
        """Cuts a batch that is too large for one call. The decode kernel counts all the keys that there could be."""
        most = max(MAX_COUNT // max(heads * ((self._capacity + 63) // 64), 1), 1)
        for tiles in self._batches:
            if tiles.sequence.shape[0] <= most:
                yield tiles
            else:
                yield from map(Tiles._make, zip(*(field.split(most) for field in tiles), strict=True))


def in_order(offsets: Tensor, total: int) -> Tensor:
    """Returns int64 offsets from 0 to `total`, none of them below the one before."""
    return offsets.long().clamp(0, total).cummax(0).values


def row_pages(rows: Tensor) -> Tensor:
    """Views packed keys `[S + ROW_PAGE, Hkv, D]`, whose last rows are padding, as pages that begin at every row."""
    return rows.unfold(0, ROW_PAGE, 1).transpose(2, 3)


def row_page_table(starts: Tensor, most_keys: int) -> Tensor:
    """Returns the table of `row_pages` for sequences that begin at these rows."""
    return starts[:, None] + torch.arange(0, max(most_keys, 1), ROW_PAGE, dtype=starts.dtype, device=starts.device)
