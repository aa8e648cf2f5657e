"""Picks a config for a problem, by arithmetic alone."""

from dataclasses import replace

from cutlass_ops.kernels.gemm.epilogue.term import Staging
from cutlass_ops.kernels.gemm.epilogue.zero_point import ZeroPoint
from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.portable.gemm.spec import MAX_SPLITS, Config, Spec, Variant
from cutlass_ops.kernels.runtime import cache
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, capability

FEW_ROWS = (Config(16, 64, stages=5), Config(32, 64, stages=4))
GATED_FEW_ROWS = (Config(16, 128, stages=4), Config(32, 128, stages=4))  # Each side fills the tensor cores' 64 rows.
VIA_REGISTERS = Config(64, 64, depth=64, stages=2)
VIA_REGISTERS_BLOCKWISE = Config(64, 64, warps=8, stages=2)  # A block is summed whole before it is scaled.
MANY_ROWS = (Config(64, 64), Config(64, 128), Config(128, 128, warps=8, stages=3), Config(128, 256, warps=8))
_RATES = {64 * 64: 0.45, 64 * 128: 0.65, 128 * 128: 0.88, 128 * 256: 1.0}  # expected of a tile, by its area
_SPLIT_BYTES = 1024  # the least of a row that is worth a split
_TRIED_SPLITS, _MIN_TRIED_SPLIT_BYTES = (1, 2, 4, MAX_SPLITS), 512
_SPLITTABLE = (Form.DENSE, Form.BATCHED, Form.MERGED)


def shared_memory(arch: str) -> int:
    """Returns the bytes that one block may use."""
    return 1024 * (227 if 90 <= capability(arch) < 120 else 163 if arch in ("sm80", "sm87") else 99)


def candidates(arch: str, variant: Variant) -> list[Config]:
    """Returns every config that `choose` may return, but for its splits."""
    if variant.loads_via_registers:
        return [VIA_REGISTERS_BLOCKWISE if variant.blockwise else VIA_REGISTERS]
    epilogue, is_large = variant.epilogue, 90 <= capability(arch) < 120
    small, wide, square, widest = MANY_ROWS
    configs = [*(GATED_FEW_ROWS if epilogue.gate else FEW_ROWS), small]
    if variant.promotes and is_large:
        # With two accumulators an SM has registers for one block, which may as well look further ahead.
        return [*configs, wide, replace(square, stages=5)]
    if variant.promotes:  # Here the operands take registers too.
        larger = [replace(wide, depth=64), replace(square, depth=64, stages=4)]
        return configs if variant.blockwise else [*configs, *larger]
    # The widest needs a large shared memory, and leaves no registers for a second tile of anything.
    needs_more = variant.packed or epilogue.has(ZeroPoint) or epilogue.staged(Staging.TILE) or epilogue.interleaved
    is_lean = variant.aligned and not needs_more
    return [*configs, wide, square, *([widest] if is_large and is_lean else [])]


def to_try(target: Target, variant: Variant, m: int, n: int, k: int, groups: int = 1) -> list[Config]:
    """Returns the configs that are worth timing."""
    configs = candidates(target.arch, variant)
    configs = [config for config in configs if min(m // 4, 64) <= config.tile_m <= max(4 * m, 64)]
    most = k * variant.a.itemsize // _MIN_TRIED_SPLIT_BYTES if variant.form in _SPLITTABLE else 1

    def is_worth(config: Config, splits: int) -> bool:
        tiles = groups * ceil_div(m, config.tile_m) * ceil_div(n * variant.epilogue.sides, config.tile_n)
        return splits == 1 or (splits <= most and tiles * splits <= 4 * target.sm_count)

    return [replace(each, splits=splits) for each in configs for splits in _TRIED_SPLITS if is_worth(each, splits)]


def choose(target: Target, variant: Variant, m: int, n: int, k: int, groups: int = 1) -> Config:
    """Picks a config. The sizes are those of an average group, and `n` is the output's width."""
    columns = n * variant.epilogue.sides
    # Groups are uneven, and a second tile of rows reads the weights again.
    rows = m + m // 2 if variant.form in (Form.RAGGED_M, Form.LIST) and m <= 64 else m

    def tiles(config: Config) -> int:
        return groups * ceil_div(rows, config.tile_m) * ceil_div(columns, config.tile_n)

    def time(config: Config) -> float:
        # The widest has an SM to itself, so no other block's MMAs hide its start and its epilogue.
        depth = k * variant.a.itemsize + (320 if config.tile_n == 256 else 1)
        area = config.tile_m * config.tile_n
        return ceil_div(tiles(config), target.sm_count) * area * depth / _RATES[area]

    configs = candidates(target.arch, variant)
    few_rows = [config for config in configs if rows <= config.tile_m < 64]
    config = few_rows[0] if few_rows else min((config for config in configs if config.tile_m >= 64), key=time)
    if variant.form in _SPLITTABLE and 0 < 2 * tiles(config) <= target.sm_count:
        splits = min(2 * target.sm_count // tiles(config), k * variant.a.itemsize // _SPLIT_BYTES, MAX_SPLITS)
        config = replace(config, splits=splits if splits >= 3 else 1)  # Two would not pay for the second launch.
    return config


def specify(arch: str, variant: Variant, config: Config) -> Spec:
    if (variant.promotes and config.depth > BLOCK) or (
        variant.blockwise and config.tile_n > BLOCK * variant.epilogue.sides
    ):
        raise ValueError(f"config is {config.name}; it must be within a block of {BLOCK} for exact FP8 sums")
    if config.splits > (MAX_SPLITS if variant.form in _SPLITTABLE else 1):
        raise ValueError(f"config is {config.name}; it must be in at most {MAX_SPLITS} splits, or one if grouped")
    config = replace(config, depth=128) if variant.packed else config
    return Spec(**vars(variant), capability=capability(arch), config=config, source=cache.source_digest()[:16])
