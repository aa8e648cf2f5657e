"""Picks a config for a problem. The rules come from counting, not from measuring."""

import functools
from dataclasses import replace

from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES, Problem, Variant
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.sm100 import hardware
from cutlass_ops.kernels.sm100.gemm.config import GemmConfig, GemmSpec

TOKEN_TILES = (16, 64)
_MIN_SPLIT_STEPS = 3
_MAX_STAGES = 20
_FEW_GROUP_ROWS, _MANY_GROUP_ROWS = 48, 512
_TILE_STEPS = 2  # what starting and ending a tile costs


def choose(sm_count: int, problem: Problem) -> GemmConfig:
    """Picks a config for one matmul, or a batch of equal ones."""
    if problem.m <= TOKEN_TILES[-1] and problem.k_major[0]:
        # The time is that of reading the weights, so K is split only while SMs would be idle.
        tiles = problem.groups * ceil_div(problem.n, 64 * problem.sides)
        splits = 2 * tiles <= sm_count and ceil_div(problem.k_bytes, STAGE_K_BYTES) >= 2 * _MIN_SPLIT_STEPS
        return _skinny(next(size for size in TOKEN_TILES if size >= problem.m), problem.sides, 1 + splits)
    run = problem.sides * (32 if problem.k_major[1] else 64)
    usable = (config for config in _wide_candidates() if config.loaded_n % run == 0)
    return min(usable, key=lambda config: _cost(config, sm_count, problem))


def choose_grouped(problem: Problem) -> GemmConfig:
    """Picks a config for groups of sizes that the host does not know, so they cannot be fitted to the chip."""
    if problem.m <= _FEW_GROUP_ROWS and problem.k_major[0]:
        return _skinny(TOKEN_TILES[problem.m > 4], problem.sides, 1)
    # A group's last, partial tile wastes twice as many rows in a pair.
    return _wide(256, 2) if problem.m >= _MANY_GROUP_ROWS and problem.n > 128 else _wide(128, 1)


def dense_configs(sides: int = 1) -> list[GemmConfig]:
    """Returns every config that `choose` can return."""
    return [*(_skinny(tile_m, sides, split_k) for tile_m in TOKEN_TILES for split_k in (1, 2)), *_wide_candidates()]


def grouped_configs(sides: int = 1) -> list[GemmConfig]:
    """Returns every config that `choose_grouped` can return."""
    return [*(_skinny(tile_m, sides, 1) for tile_m in TOKEN_TILES), _wide(128, 1), _wide(256, 2)]


def to_try(problem: Problem, form: Form) -> list[GemmConfig]:
    """Returns the configs that are worth timing."""
    configs = (dense_configs if form in (Form.DENSE, Form.BATCHED) else grouped_configs)(problem.sides)
    steps, run = ceil_div(problem.k_bytes, STAGE_K_BYTES), problem.sides * (32 if problem.k_major[1] else 64)
    skinny = [config for config in configs if config.swap and problem.k_major[0] and problem.m <= 2 * config.tile_m]
    wide = [config for config in configs if not config.swap and config.loaded_n % run == 0]
    usable = skinny + wide if problem.m > TOKEN_TILES[0] or not skinny else skinny
    return [config for config in usable if config.split_k == 1 or steps >= config.split_k * _MIN_SPLIT_STEPS]


def specify(arch: str, variant: Variant, config: GemmConfig) -> GemmSpec:
    """Returns the spec, with the config's stages refitted to the shared memory that this variant needs."""
    if variant.footprint != config.footprint:
        config = _with_max_stages(replace(config, stages=2, footprint=variant.footprint))
    fields = vars(replace(variant, aligned_out=variant.aligned_out and config.store_buffers > 0))
    return GemmSpec(**fields, config=config, arch=hardware.dsl_arch(arch))


def _with_max_stages(config: GemmConfig) -> GemmConfig:
    more = (hardware.SHARED_PER_CTA - config.shared.end) // (config.stage_bytes + 16)
    return replace(config, stages=min(config.stages + more, _MAX_STAGES))


@functools.cache
def _skinny(tile_m: int, sides: int, split_k: int) -> GemmConfig:
    return _with_max_stages(GemmConfig(tile_m, 64 * sides, 2, consumers=1, swap=True, split_k=split_k, read_once=True))


@functools.cache
def _wide(tile_n: int, sms: int) -> GemmConfig:
    return _with_max_stages(GemmConfig(128, tile_n, 2, cluster_m=sms, store_buffers=1))


def _wide_candidates() -> tuple[GemmConfig, ...]:
    return _wide(64, 1), _wide(128, 1), _wide(128, 2), _wide(256, 2)


def _cost(config: GemmConfig, sm_count: int, problem: Problem) -> float:
    """Estimates the time. A step is bound by the tensor cores or by its loads, which balance in the widest pair."""
    tiles = problem.groups * ceil_div(problem.m, config.tile_m * config.cluster_m) * ceil_div(problem.n, config.tile_n)
    waves = ceil_div(tiles, max(1, sm_count // config.cluster))
    step = max(config.tile_n, config.tile_m + config.loaded_n)
    steps = ceil_div(problem.k_bytes, STAGE_K_BYTES) + _TILE_STEPS
    return waves * steps * step * (1.2 if config.pair and problem.m <= config.tile_m else 1)
