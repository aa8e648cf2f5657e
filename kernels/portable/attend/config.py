"""What an attention kernel is compiled for, and the rules that choose its tiles."""

from dataclasses import dataclass

import torch

from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target

COMBINED_AT_ONCE = 32  # splits
ROPE_DIMS = 64
FP8_CODES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_LARGE_SMEM = ("sm80", "sm87", "sm90", "sm100", "sm103", "sm110")  # The others have 99 KB of shared memory for a CTA.
_MIN_SPLIT_KEYS = 128  # in a split; fewer take less to read than to combine
_MAX_SPLIT_KEYS = 8192  # in a split, so that one long sequence among short ones is not left to a few SMs


@dataclass(frozen=True)
class Config:
    rows: int  # of queries, in a program
    keys: int  # in a tile
    warps: int
    buffers: int  # tiles of K and of V in shared memory
    programs_per_sm: int = 2  # that decode's splits aim at
    keys_first: bool = False  # The keys take the MMA's rows, so that WGMMA's warpgroups can share the columns.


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
    rope_dims: int = 0  # The keys have this many further columns, and without those they are the values too.
    keys_first: bool = False
    value_dims: int = 0  # as `dims`, for values that are narrower than the keys
    is_dependent: bool = False


def padded(head_size: int) -> int:
    return max(64, 1 << (head_size - 1).bit_length())


def for_decode(target: Target, rows: int, head_size: int, cache_itemsize: int) -> Config:
    """Picks a config for a KV head of `rows` rows. It ignores the batch, so a sequence's bits need not depend on it."""
    dims = padded(head_size)
    if dims == 512:
        return _for_wide_heads(target, rows)
    keys = max((8192 if target.arch in _LARGE_SMEM else 4096) // dims, 32)
    if rows > 16:
        return Config(64 if dims <= 128 else 32, min(keys, 64), warps=4, buffers=2)
    # An FP8 tile has half the bytes and must be converted, so it takes more of them at once to keep the memory busy.
    return Config(16, keys, warps=4, buffers=3 if cache_itemsize == 1 else 2, programs_per_sm=4 - cache_itemsize)


def for_latent(target: Target, rows: int) -> Config:
    """Picks a config for all heads' `rows` rows. The accumulator's 512 columns leave room for few of them."""
    if rows > 32 and target.arch == "sm90":
        return Config(64, 32, warps=8, buffers=2, programs_per_sm=1, keys_first=True)
    if rows > 16 and target.arch in _LARGE_SMEM:
        return Config(32, 32, warps=8, buffers=2, programs_per_sm=1)
    return Config(16, 32, warps=4, buffers=2)


def for_prefill(target: Target, head_size: int, biased: bool) -> Config:
    """Picks a config. A bias takes registers and room in each stage, so it gets smaller tiles."""
    dims, has_large_smem = padded(head_size), target.arch in _LARGE_SMEM
    if dims == 512:
        return _for_wide_heads(target, 32)
    if dims == 256:
        return Config(64, 32, warps=4, buffers=2 if has_large_smem else 1)
    if has_large_smem:
        return Config(128, 32 if biased else 64, warps=8, buffers=2)
    return Config(64, 64 if dims == 64 and not biased else 32, warps=4, buffers=2)


def _for_wide_heads(target: Target, rows: int) -> Config:
    if target.arch not in _LARGE_SMEM:
        return Config(16, 16, warps=4, buffers=2, programs_per_sm=1)
    rows = 32 if rows > 16 and target.arch not in ("sm80", "sm87") else 16  # Those two have 163 KB.
    return Config(rows, 32, warps=8, buffers=2, programs_per_sm=1)


def splits(target: Target, config: Config, units: int, keys: int) -> int:
    """Returns decode's number of splits, for `units` units of at most `keys` keys each."""
    to_fill = min(config.programs_per_sm * target.sm_count // units, keys // max(_MIN_SPLIT_KEYS, config.keys))
    if to_fill > COMBINED_AT_ONCE:
        to_fill -= to_fill % COMBINED_AT_ONCE
    return max(1, to_fill, min(ceil_div(keys, _MAX_SPLIT_KEYS), 16))


def stages(config: Config, lookups: int) -> int:
    """Returns `num_stages`, which Triton divides among dependent loads: decode's plan, the page table, the cache."""
    return 1 + config.buffers * (1 + lookups)
