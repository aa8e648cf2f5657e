"""Picks a config for a problem. These are pure functions; their constants were measured on an H100."""

import functools
from typing import Any, NamedTuple

from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.sm90 import hardware
from cutlass_ops.kernels.sm90.gemm.config import STAGE_K_BYTES, WGMMA_ROWS, GemmConfig

TOKEN_TILES = (8, 16, 32, 64)
_MIN_SPLIT_STEPS = 3
_MAX_STAGES = 22
_MANY_TILES = 8  # along M; with more, the last round of tiles matters little
_FEW_ROWS_A_GROUP = 48
_SHORT_K_BYTES = 2048  # Up to here the epilogue is a large part of a tile, and worth hiding.


class Problem(NamedTuple):
    m: int  # of a group; if they differ, their mean
    n: int  # of a gated matmul, both sides together
    k_bytes: int
    promote: bool
    groups: int = 1
    sides: int = 1
    k_major: tuple[bool, bool] = (True, True)


def choose(sm_count: int, problem: Problem) -> GemmConfig:
    """For one matmul, or a batch of equal ones."""
    if problem.m <= TOKEN_TILES[-1] and problem.k_major[0]:
        return _few_tokens(sm_count, problem)
    candidates = _wide_candidates(min(ceil_div(problem.m, 128), _MANY_TILES + 1), problem.promote)
    run = 8 if problem.k_major[1] else 64
    usable = (config for config in candidates if config.tile_n % (run * problem.sides) == 0)
    return min(usable, key=lambda config: _microseconds(config, sm_count, problem))


def choose_grouped(problem: Problem, gathers: bool = False, row_weights: bool = False) -> GemmConfig:
    """For groups of sizes that the host does not know, so they cannot be fitted to the chip."""
    fields: dict[str, Any] = {"row_weights": row_weights}
    if problem.m <= _FEW_ROWS_A_GROUP and problem.k_major[0]:
        # Twice the mean, so that few groups need a second tile and a second read of their weights.
        tile_m = next((size for size in TOKEN_TILES[1:] if size >= 2 * problem.m), TOKEN_TILES[-1])
        return deepest(tile_m, WGMMA_ROWS * problem.sides, consumers=1, swap=True, read_once=True, **fields)
    # CTAs that share `a` work on the same rows, so a group's last, partial tile wastes no second CTA.
    fields |= {"cluster_n": 1 if gathers else 2, "store_buffers": 1 if row_weights else 2}
    if problem.promote:
        return deepest(128 if gathers else 256, 128, **fields)
    if problem.k_bytes <= _SHORT_K_BYTES or problem.n <= 128:
        return deepest(128, 128, pingpong=True, **fields | {"store_buffers": 1})
    return deepest(128, 256, **fields)


def all_configs(promote: bool) -> list[GemmConfig]:
    """Every config that `choose` can return for a matmul with one side."""
    skinny = [_skinny(tile_m, split_k, sides=1) for tile_m in TOKEN_TILES for split_k in (1, 2, 4)]
    wide = [config for m_tiles in range(1, _MANY_TILES + 2) for config in _wide_candidates(m_tiles, promote)]
    return list(dict.fromkeys(skinny + wide))


def deepest(tile_m: int, tile_n: int, ctas_per_sm: int = 1, **fields: Any) -> GemmConfig:
    """The config with as many stages as shared memory holds."""
    shallow = GemmConfig(tile_m, tile_n, 2, **fields)
    room = hardware.SHARED_PER_SM // ctas_per_sm - hardware.SHARED_RESERVED - shallow.shared.end
    stages = 2 + room // ((tile_m + tile_n) * STAGE_K_BYTES + 16)
    return GemmConfig(tile_m, tile_n, min(stages, _MAX_STAGES), **fields)


def _few_tokens(sm_count: int, problem: Problem) -> GemmConfig:
    """The time is that of reading the weights, so K is split only until the chip is full."""
    tile_m = next(size for size in TOKEN_TILES if size >= problem.m)
    tiles = problem.groups * ceil_div(problem.n, WGMMA_ROWS * problem.sides)
    steps = ceil_div(problem.k_bytes, STAGE_K_BYTES)
    splits = (split for split in (4, 2) if tiles * split <= sm_count and steps >= split * _MIN_SPLIT_STEPS)
    return _skinny(tile_m, next(splits, 1), problem.sides)


def _skinny(tile_m: int, split_k: int, sides: int) -> GemmConfig:
    # Clusters of four do not divide the chip's groups of SMs evenly, and fit only if two CTAs can share an SM.
    return deepest(
        tile_m, WGMMA_ROWS * sides, 1 + (split_k > 2), consumers=1, swap=True, split_k=split_k, read_once=True
    )


@functools.cache
def _wide_candidates(m_tiles: int, promote: bool) -> tuple[GemmConfig, ...]:
    """`m_tiles` counts tiles of 128 rows."""
    cluster_m = 2 if m_tiles % 2 == 0 or m_tiles > _MANY_TILES else 1
    common = {"cluster_m": cluster_m, "read_once": m_tiles <= cluster_m, "store_buffers": 1}
    # The odd widths only serve to fill one or two rounds of tiles exactly.
    widths = [32, 64, 96, 128, 192] + ([] if m_tiles > _MANY_TILES else [160] if promote else [160, 224])
    # Ping-pong leaves the tensor cores idle while its one working consumer promotes.
    configs = [deepest(128, width, pingpong=width == 128 and not promote, **common) for width in widths]
    if promote:
        configs.append(deepest(256, 128, cluster_n=2, store_buffers=2))
    else:
        configs.append(deepest(128, 256, **common | {"store_buffers": 2}))
        if m_tiles > _MANY_TILES:
            configs[widths.index(128)] = deepest(128, 128, pingpong=True, cluster_n=2, store_buffers=1)
    splits = [(64, 2), (64, 4), (96, 2)]
    configs += [deepest(128, width, split_k=split, store_buffers=1, read_once=m_tiles == 1) for width, split in splits]
    return tuple(configs)


def _microseconds(config: GemmConfig, sm_count: int, problem: Problem) -> float:
    """Good enough to rank configs."""
    down = ceil_div(problem.m, config.tile_m * config.cluster_m)
    tiles = problem.groups * down * ceil_div(problem.n, config.tile_n * config.cluster_n)
    usable = sm_count if config.cluster <= 2 else sm_count * 7 // 8
    rounds = ceil_div(tiles, max(1, usable // config.cluster))
    size = config.tile_m * config.tile_n / 128**2
    # A step is held up by the tensor cores or by the L2, and both slow down as more of the chip works.
    busy = tiles * config.cluster / (rounds * sm_count)
    fetched = (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) / 128
    step = max(0.15, 0.04 + size * (0.27 + 0.06 * busy), 0.15 * fetched * busy)
    epilogue = 0.7 * size * (1 if config.pingpong else rounds) + (0.9 * rounds if config.split_k > 1 else 0)
    return rounds * ceil_div(problem.k_bytes, STAGE_K_BYTES * config.split_k) * step + epilogue
