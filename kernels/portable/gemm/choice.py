"""From a problem to a config, by arithmetic alone."""

import functools
from dataclasses import replace

from cutlass_ops.kernels.common.gemm_arguments import Form
from cutlass_ops.kernels.portable.gemm.spec import MAX_SPLITS, Config, Variant
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.runtime.target import Target, capability

FEW_ROWS = (Config(16, 64, stages=5), Config(32, 64, stages=4))
GATED_FEW_ROWS = (Config(16, 128, stages=4), Config(32, 128, stages=4))  # Each side fills the tensor cores' 64 rows.
AWKWARD = Config(64, 64, depth=64, stages=2)
# Each with the share of the widest one's rate that it is expected to reach.
MANY_ROWS = {
    Config(64, 64): 0.45,
    Config(64, 128): 0.65,
    Config(128, 128, warps=8, stages=3): 0.88,
    Config(128, 256, warps=8, stages=4): 1.0,
}
_SPLIT_BYTES = 1024  # the least of a row that is worth a split
_SPLITTABLE = (Form.DENSE, Form.BATCHED, Form.MERGED)


def shared_memory(arch: str) -> int:
    """The bytes that one block may use."""
    return 1024 * (227 if 90 <= capability(arch) < 120 else 163 if arch in ("sm80", "sm87") else 99)


def candidates(arch: str, variant: Variant) -> list[Config]:
    """Every tile that `choose` may return."""
    if variant.is_awkward:
        return [AWKWARD]
    # The widest needs Hopper's shared memory, and leaves no registers for a second tile of anything.
    epilogue = variant.epilogue
    is_lean = variant.aligned and not (variant.promotes or variant.packed or epilogue.zero_point or epilogue.residual)
    fits_widest = is_lean and 90 <= capability(arch) < 120
    few_rows = GATED_FEW_ROWS if epilogue.gated else FEW_ROWS
    return [*few_rows, *(config for config in MANY_ROWS if fits_widest or config.tile_n < 256)]


@functools.lru_cache(maxsize=4096)
def choose(target: Target, variant: Variant, m: int, n: int, k: int, groups: int = 1) -> Config:
    """The sizes are those of an average group, and `n` is the output's width."""
    columns = n * variant.epilogue.sides
    # Groups are uneven, and a second tile of rows reads the weights again.
    rows = m + m // 2 if variant.form in (Form.RAGGED_M, Form.LIST) and m <= 64 else m

    def tiles(config: Config) -> int:
        return groups * ceil_div(rows, config.tile_m) * ceil_div(columns, config.tile_n)

    def time(config: Config) -> float:
        # The widest has an SM to itself, so no other block's sums hide its start and its epilogue.
        depth = k * variant.a.itemsize + (320 if config.tile_n == 256 else 1)
        return ceil_div(tiles(config), target.sm_count) * config.tile_m * config.tile_n * depth / MANY_ROWS[config]

    configs = candidates(target.arch, variant)
    config = next((config for config in configs if config not in MANY_ROWS and rows <= config.tile_m), None)
    if config is None:
        config = configs[0] if variant.is_awkward else min(filter(MANY_ROWS.get, configs), key=time)
    if config.tile_m == 128 and variant.promotes and 90 <= capability(target.arch) < 120:
        config = replace(config, stages=5)  # Its registers allow one block an SM, which may as well look further ahead.
    if variant.form in _SPLITTABLE and 0 < 2 * tiles(config) <= target.sm_count:
        splits = min(2 * target.sm_count // tiles(config), k * variant.a.itemsize // _SPLIT_BYTES, MAX_SPLITS)
        config = replace(config, splits=splits if splits >= 3 else 1)  # Two would not pay for the second launch.
    return config
