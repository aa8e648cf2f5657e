"""What an attention kernel is compiled for, and what it is given at run time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

PRODUCER_WARPS = 4  # of a decode kernel
RECORD_BYTES = 16
SECTOR_BYTES = 32
COMBINED_COLUMNS = 128  # of one row, by a warp
COMBINED_SPLITS = 18  # in one round of loads, which serves one sequence with eight KV heads
PLAN_ENTRY_BYTES = 32
PLAN_KEY_OFFSET = 16  # after a bit for each of up to 128 keys


@dataclass(frozen=True)
class AppendVariant:
    """The compile-time options of a new token that the kernel prepares."""

    ratio: int  # query heads for each KV head
    positions: torch.dtype
    wraps: bool = False
    norm: torch.dtype | None = None
    adds_one: bool = False
    tables: torch.dtype | None = None  # of the rotary embedding
    rotary: int = 0
    interleaved: bool = False
    by_pair: bool = False  # The tables have an entry for each pair of columns, not for each column.


@dataclass(frozen=True)
class Features:
    """The compile-time options of a call. An optional operand is given by its dtype, or None if it is absent."""

    q: torch.dtype
    cache: torch.dtype
    head_size: int
    seqlens: torch.dtype | None = None
    mask: torch.dtype | None = None
    page_table: torch.dtype | None = None
    sinks: torch.dtype | None = None
    softcap: bool = False
    mask_by_key: bool = False  # The mask is bool and equal for all rows, so the plan's bits replace it.
    append: AppendVariant | None = None
    narrow_values: int | None = None  # their columns, if they have fewer than the keys
    rope: int = 0  # In latent attention the values are the keys, less so many further columns, which `v` holds.

    @property
    def value_size(self) -> int:
        return self.narrow_values or self.head_size


class Strided(NamedTuple):
    """A tensor of up to four dimensions. Strides count elements; an absent tensor has address 0."""

    address: Any = 0
    stride0: Any = 0
    stride1: Any = 0
    stride2: Any = 0
    stride3: Any = 0

    def at(self, dtype: torch.dtype, *indices: Any) -> Any:
        """Returns the address of an element. Indices left out are 0."""
        return self.address + sum(stride * i for stride, i in zip(self[1:], indices, strict=False)) * dtype.itemsize


ABSENT = Strided()


class Sizes(NamedTuple):
    """The problem's sizes. A *unit* is a block of the query rows of one KV head; row `r` is query `r % queries`."""

    batch: Any = 0
    kv_heads: Any = 0
    ratio: Any = 0  # query heads for each KV head
    queries: Any = 0
    row_blocks: Any = 0  # units for each KV head
    capacity: Any = 0
    window: Any = 0
    lookahead: Any = 0  # how many keys after its own a query sees: 0 is causal
    page_shift: Any = 0
    pool_pages: Any = 0


class Work(NamedTuple):
    """The split of the keys over the CTAs (split-KV), and the addresses of its workspace."""

    ctas: Any = 0
    splits: Any = 0  # for each unit; 0 shares all the tiles evenly instead
    record_count: Any = 0  # for the combine kernel; 0 if that is not needed
    records: Any = 0
    partials: Any = 0
    plan_heads: Any = 0  # 1, or every KV head if the mask tells them apart
    plan_counts: Any = 0
    plan_entries: Any = 0
    shared_bytes: Any = 0  # that a CTA asks for
    counters: Any = 0  # one for each unit, if the kernel combines the splits itself
    is_planned: Any = 0  # 1 if an earlier call has planned the mask


class AttentionArguments(NamedTuple):
    """An attention kernel's arguments: numbers on the host, and Int64 or Float32 values inside the kernel."""

    sizes: Sizes = Sizes()
    work: Work = Work()
    scale: Any = 0.0
    softcap: Any = 0.0
    q: Strided = ABSENT
    k: Strided = ABSENT
    v: Strided = ABSENT
    out: Strided = ABSENT
    lse: Strided = ABSENT
    seqlens: Strided = ABSENT
    mask: Strided = ABSENT
    page_table: Strided = ABSENT
    sinks: Strided = ABSENT
    k_scale: Strided = ABSENT
    v_scale: Strided = ABSENT
    nan_if_masked: Any = 0  # 1 if a row with no live key and no sink gives NaN instead of 0
    append: Any = ()  # `AppendArguments`, if there is a new token
    q_rope: Any = ()  # `Strided`, in latent attention


class DropoutArgs(NamedTuple):
    seed: Any = 0  # an address
    threshold: Any = 0  # Weights whose 16 random bits are below it are dropped.
    factor: Any = 1.0  # scales the weights that are kept


class PrefillArguments(NamedTuple):
    """A *work tile* is a block of the queries of a *pack* of heads that share their keys, on a split of those keys.

    Each pack has `sizes.row_blocks` blocks, and each block `work.splits` splits.
    """

    attention: AttentionArguments = AttentionArguments()
    group: Any = 0  # how many packs are worked on side by side, so that their keys stay in the L2
    counter: Any = 0  # the address of a zero, to count the work tiles taken; 0 if each CTA has only one
    states: Strided = ABSENT  # a byte for each tile of the mask
    dropout: DropoutArgs = DropoutArgs()
    pack_bits: Any = 0  # A pack has two to this power heads.


def partial_row_bytes(columns: int) -> int:
    """A row of a split's result starts on a sector. Its row_max and row_sum take one more, after the columns."""
    return 4 * columns + SECTOR_BYTES
