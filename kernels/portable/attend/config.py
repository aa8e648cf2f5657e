"""What an attention kernel is compiled for, and the rules that choose its tiles."""

from dataclasses import dataclass

from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target

_ROOMY = ("sm80", "sm87", "sm90", "sm100", "sm103", "sm110")  # The others have 99 KB of shared memory for a CTA.
_TILE_BYTES = 16 * 1024  # of K, in decode
_FEWEST_KEYS = 128  # in a split; fewer take less to read than to combine
_MOST_KEYS = 8192  # in a split, so that one long sequence among short ones is not left to a few SMs


@dataclass(frozen=True)
class Config:
    rows: int  # of queries, in a program
    keys: int  # in a tile
    warps: int
    buffers: int  # tiles of K and of V in shared memory
    programs_per_sm: int = 2  # that decode's splits aim at


@dataclass(frozen=True)
class Form:
    """The constants of a kernel. Lengths, strides and the head size are not among them."""

    rows: int
    keys: int
    dims: int  # the head size, rounded up to a power of two
    warps: int
    stages: int
    fp8: str = ""  # the cache's format, "e4m3" or "e5m2"
    native_fp8: bool = False
    cache_alignment: int = 16  # bytes; the rows of an FP8 cache may have only 8
    paged: bool = False
    listed: bool = False  # A plan lists what the mask leaves.
    masked: bool = False  # The mask is read with each tile.
    mask_run: int = 1  # This many adjacent entries of the mask are aligned, and all inside it or all outside.
    softcap: bool = False
    dropout: bool = False


def padded(head_size: int) -> int:
    return max(64, 1 << (head_size - 1).bit_length())


def for_decode(target: Target, rows: int, head_size: int, cache_itemsize: int) -> Config:
    """`rows` attend to one KV head. The batch has no say, so that a sequence's bits need not depend on it."""
    dims = padded(head_size)
    keys = min(_TILE_BYTES // (dims * cache_itemsize), 128)
    if rows <= 16:
        return Config(16, keys, 4, 2)
    return Config(64 if dims <= 128 else 32, min(keys, 8192 // dims), 4, 2)


def for_prefill(target: Target, head_size: int, biased: bool) -> Config:
    dims = padded(head_size)
    if target.arch not in _ROOMY:
        return Config(64, 64 if dims == 64 else 32, 4, 1 if dims == 256 else 2)
    if dims == 256:
        return Config(64, 32, 4, 2)
    return Config(128, 64, 8, 2)


def splits(target: Target, config: Config, units: int, keys: int) -> int:
    """Into how many parts decode cuts each of `units` runs of at most `keys` keys."""
    to_fill = min(config.programs_per_sm * target.sm_count // units, keys // max(_FEWEST_KEYS, config.keys))
    return max(1, to_fill, min(ceil_div(keys, _MOST_KEYS), 16))


def stages(config: Config, lookups: int) -> int:
    """Triton divides its stages among the loads that wait for each other: the plan, the page table, the cache."""
    return 1 + config.buffers * (1 + lookups)
