"""Picks a config for a problem. These are pure functions; their constants were measured on an H100."""

import functools
import itertools
from dataclasses import replace
from typing import Any

from cutlass_ops.kernels.gemm import tail
from cutlass_ops.kernels.gemm.cute.spec import MMA_ROWS, STAGE_K_BYTES, Problem, Variant
from cutlass_ops.kernels.gemm.formats import packed
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.sm90 import hardware
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig, GemmSpec, most_ctas

TOKEN_TILES = (8, 16, 32, 64)
_ODD_TOKEN_TILE = 96
MIN_SPLIT_STEPS = 3
_FINE_SPLITS = (8, 6, 4, 3, 2)
_MAX_STAGES = 22
_MANY_TILES = 8  # along M; with more, the last wave of tiles matters little
_TALL_ROWS = 256  # With more, arithmetic is the limit.
_MIN_FINE_STEPS = 8  # of a split of K, where there are several CTAs to an SM
_FEWEST_ROWS_A_GROUP, _FEW_ROWS_A_GROUP, _MANY_ROWS_A_GROUP = 4, 48, 768
_LEVEL_TILE = 192, 128
_SERIALIZED_TILE = 64, 256  # With packed weights, ptxas waits for each of its WGMMAs.
_FEW_LEVEL_TILES = 512  # Up to about four waves, the last one wastes more than levelling saves.
_SHORT_K_BYTES = 2048  # Up to here the epilogue is a large part of a tile, and worth hiding.


def choose(sm_count: int, problem: Problem, is_light: bool = True) -> GemmConfig:
    """Picks a config for one matmul, or a batch of equal ones. A CTA `is_light` unless it has a long prologue."""
    if is_light and problem.m <= TOKEN_TILES[0] and problem.k_major[0] and (config := _finely_split(sm_count, problem)):
        return config
    if problem.m <= TOKEN_TILES[-1] and problem.k_major[0]:
        return _few_tokens(sm_count, problem)
    if problem.m > _TALL_ROWS:
        candidates = _tall_candidates(problem.promote, problem.blockwise)
    else:
        candidates = _wide_candidates(ceil_div(problem.m, 128), problem.promote, problem.blockwise)
    run = 64 if not all(problem.k_major[1:]) else 32 if problem.blockwise else 8
    usable = (config for config in candidates if config.tile_n % (run * problem.sides) == 0)
    best = min(usable, key=lambda config: _microseconds(config, sm_count, problem))
    # TMA is slow to fill in missing rows, and the stages of a narrow tile are too short to hide that.
    if problem.m <= _ODD_TOKEN_TILE and best.tile_n <= 96 and problem.k_major[0] and problem.sides == 1:
        return _few_tokens(sm_count, problem)
    return best


def choose_grouped(problem: Problem, gathers: bool = False, may_level: bool = True, sm_count: int = 132) -> GemmConfig:
    """Picks a config for groups of sizes that the host does not know, so they cannot be fitted to the chip."""
    is_tall, is_long = problem.m >= _MANY_ROWS_A_GROUP, problem.k_bytes > 2 * _SHORT_K_BYTES
    if problem.m <= _FEW_ROWS_A_GROUP and problem.k_major[0]:
        # Tiles of four times the mean, so that few groups need a second tile and a second read of their weights.
        if (is_fewest := problem.m <= _FEWEST_ROWS_A_GROUP) or is_long:
            tiles = problem.row_tiles * ceil_div(problem.n, MMA_ROWS * problem.sides)
            # A gate leaves its idle SMs whole to the next matmul, which streams its weights there.
            ctas = 1 + (problem.sides == 1 and sm_count < tiles <= 2 * sm_count)
            return _lean(8 if 0 < tiles <= 2 * sm_count else 16 if is_fewest else 64, MMA_ROWS * problem.sides, ctas)
        return deepest(64, 128, pingpong=True, store_buffers=1, read_once=True)
    # CTAs that share `a` work on the same rows, so a group's last, partial tile wastes no second CTA.
    cluster: dict[str, Any] = {"cluster_n": 1 if gathers else 2}
    if problem.promote:
        wide = problem.k_bytes >= _SHORT_K_BYTES and not gathers
        return deepest(128, 192 if wide else 128, store_buffers=1, **cluster)
    if may_level and not gathers and not (is_long and is_tall) and _gains_by_levelling(problem):
        return deepest(*_LEVEL_TILE, pingpong=True, swap=True, level=32, store_buffers=1, **cluster)
    if problem.k_bytes <= _SHORT_K_BYTES or problem.n <= 128:
        return deepest(128, 128, pingpong=True, store_buffers=1, **cluster)
    if not is_tall:
        return deepest(128, 256, store_buffers=2, **cluster)
    # Large groups are limited by power, so the fewer bytes move the better. A tall tile takes least from the L2.
    if not is_long and not gathers:
        return deepest(256, 128, store_buffers=2, **cluster)
    # With a longer K, the L2 no longer holds what a CTA that is half a tile ahead has read.
    return deepest(128, 256, store_buffers=2, lockstep=True, **cluster)


def _gains_by_levelling(problem: Problem) -> bool:
    """Level tiles multiply fewer empty rows and take less from the L2, but are fewer and have a slower epilogue."""
    tiles = problem.groups * ceil_div(problem.m, _LEVEL_TILE[0]) * ceil_div(problem.n, _LEVEL_TILE[1])
    is_large = tiles > _FEW_LEVEL_TILES and problem.k_bytes > _SHORT_K_BYTES // 2
    return problem.k_major[0] and problem.sides == 1 and is_large


def all_grouped_configs(promote: bool, sides: int, gathers: bool) -> list[GemmConfig]:
    shapes = itertools.product((2, 16, 512, 1024), (512, 4096, 8192), (1, 128))
    problems = (Problem(rows, 1024, k_bytes, promote, groups, sides) for rows, k_bytes, groups in shapes)
    few = (Problem(1, 2048 * sides, 512, promote, 64, sides, row_tiles=tiles) for tiles in (2, 6))
    return list(dict.fromkeys(choose_grouped(problem, gathers) for problem in (*problems, *few)))


def choose_packed(sm_count: int, m: int, n: int, k: int, sides: int = 1) -> GemmConfig:
    """Picks a config for weights that are widened in registers, and so always take WGMMA's rows."""
    tile_m, tile_n = next((size for size in TOKEN_TILES if size >= m), 128), 128 * sides
    if sides == 2 and tile_m <= 16:
        return choose_packed_lean(sm_count, tile_m, n, k)
    if (tile_m, tile_n) == _SERIALIZED_TILE:
        return deepest(tile_m, 128, 2, consumers=1, swap=True, store_buffers=1, read_once=True)
    tiles, steps = ceil_div(m, tile_m) * ceil_div(n, tile_n), ceil_div(k, packed.TILE_K)
    if m > _TALL_ROWS and sides == 1:
        # A step of the taller tile has half as much again to multiply, and no more to widen.
        tall, low = deepest(192, 128, swap=True, store_buffers=1, cluster_n=2), deepest(128, 128, swap=True)
        if 1.38 * _schedule(tall, sm_count, m, n, steps).steps < _schedule(low, sm_count, m, n, steps).steps:
            return tall
    # With few tokens the time is that of widening, which two CTAs on an SM hide best. Clusters leave some SMs unused.
    paired = tile_m * sides <= 32
    slots = sm_count * (1 + paired) * 7 // 8
    splits = [split for split in ((6, 4, 2) if paired else (3, 2)) if steps >= split * MIN_SPLIT_STEPS]
    split_k = next((split for split in splits if tiles * split <= slots or (paired and split == 2)), 1)
    split_k = 1 if tile_m * sides > 128 else split_k
    fields: dict[str, Any] = {"split_k": split_k, "store_buffers": int(not paired), "read_once": m <= tile_m}
    return deepest(tile_m, tile_n, 1 + (paired and split_k > 1), swap=True, **fields)


def choose_packed_lean(sm_count: int, tile_m: int, n: int, k: int) -> GemmConfig:
    """Picks a config with one consumer, which a prologue needs, for one tile of up to 16 rows."""
    tiles, steps = ceil_div(n, 128), ceil_div(k, packed.TILE_K)
    splits = (x for x in (6, 4, 2) if tiles * x <= _slots(sm_count, 2, x) and steps >= x * MIN_SPLIT_STEPS)
    return _lean(tile_m, 128, 2, next(splits, 1))


def choose_packed_grouped(problem: Problem, sm_count: int = 132) -> GemmConfig:
    """Picks a config for packed experts. The time is that of widening, so every SM should get an equal share."""
    rows, sides = problem.m, problem.sides
    tiles = problem.row_tiles * ceil_div(problem.n, MMA_ROWS * sides)
    if 0 < tiles <= 2 * sm_count:
        is_split = 2 * tiles <= 3 * sm_count and problem.k_bytes >= 4 * MIN_SPLIT_STEPS * packed.TILE_K
        return _lean(8, MMA_ROWS * sides, 3 if is_split and tiles > sm_count else 2, 1 + is_split)
    if rows <= 2 and sides == 1 and problem.n % 128:
        return _lean(8, MMA_ROWS, 3)
    if rows <= 4:
        return _lean(8 if rows <= 2 else 16, 128, 2)
    tile_m = next((size for size in TOKEN_TILES[2:] if size >= 2 * rows), 128)
    if sides == 2 and tile_m <= 64:
        return _lean(tile_m, 128, 2)
    return deepest(tile_m, 128 * sides, 1 + (tile_m == 32), swap=True, read_once=rows <= 64)


def choose_summed(sm_count: int, n: int, terms: int) -> GemmConfig:
    """Picks a config for one token's experts: the deepest with which all run at once. Splitting K gains nothing."""
    tiles = terms * ceil_div(n, MMA_ROWS)
    return _lean(TOKEN_TILES[0], MMA_ROWS, next((x for x in (1, 2) if tiles <= _slots(sm_count, x, terms)), 3))


def all_packed_configs(sides: int = 1) -> list[GemmConfig]:
    shapes = itertools.product((*TOKEN_TILES, 128, 256, 2048), (128, 3072, 6144, 2**20), (128, 4096))
    return list(dict.fromkeys(choose_packed(132, *shape, sides) for shape in shapes))


def all_packed_grouped_configs(sides: int) -> list[GemmConfig]:
    problems = [Problem(2**power, 4096, 4096, False, sides=sides) for power in range(8)]
    problems += [Problem(1, 2880, 4096, False, sides=sides)]
    problems += [Problem(1, 2048 * sides, 4096, False, sides=sides, row_tiles=tiles) for tiles in (4, 6, 8)]
    return list(dict.fromkeys(map(choose_packed_grouped, problems)))


def specify(variant: Variant, config: GemmConfig) -> GemmSpec:
    """Returns the spec, with the config's stages refitted to the shared memory that this variant needs."""
    if variant.footprint != config.footprint:
        shallow = replace(config, stages=2, footprint=variant.footprint, store_buffers=min(config.store_buffers, 1))
        fitting = (hardware.ctas_that_fit(each.shared.end) for each in (config, shallow))
        config = _deepened(shallow, min(most_ctas(config), *fitting))
    return GemmSpec(
        **vars(replace(variant, aligned_out=variant.aligned_out and config.store_buffers > 0)), config=config
    )


def all_configs(promote: bool, sides: int = 1, blockwise: bool = False) -> list[GemmConfig]:
    """Returns every config that `choose` can return, and the others that the tuner times."""
    heights = (*TOKEN_TILES, _ODD_TOKEN_TILE) if sides == 1 else TOKEN_TILES
    skinny = [_skinny(tile_m, split_k, sides) for tile_m in heights for split_k in (1, 2, 4)]
    skinny += [_skinny(TOKEN_TILES[0], split_k, sides, paired=True) for split_k in (1, 2)]
    skinny += [_lean(TOKEN_TILES[0], MMA_ROWS * sides, ctas, split) for split in _FINE_SPLITS for ctas in (2, 3)]
    wide = [config for m_tiles in range(1, _MANY_TILES + 2) for config in _wide_candidates(m_tiles, promote, blockwise)]
    return list(dict.fromkeys([*skinny, *wide, *_tall_candidates(promote, blockwise)]))


def deepest(tile_m: int, tile_n: int, ctas_per_sm: int = 1, **fields: Any) -> GemmConfig:
    """Returns the config with as many stages as shared memory holds."""
    return _deepened(GemmConfig(tile_m, tile_n, 2, **fields), ctas_per_sm)


def _deepened(config: GemmConfig, ctas_per_sm: int) -> GemmConfig:
    free = hardware.SHARED_PER_SM // ctas_per_sm - hardware.SHARED_RESERVED - config.shared.end
    return replace(config, stages=min(config.stages + free // (config.stage_bytes + 16), _MAX_STAGES))


def _few_tokens(sm_count: int, problem: Problem) -> GemmConfig:
    tile_m = next((size for size in TOKEN_TILES if size >= problem.m), _ODD_TOKEN_TILE)
    tiles = problem.groups * ceil_div(problem.n, MMA_ROWS * problem.sides)
    split_k = _split_to_fill(sm_count, tiles, ceil_div(problem.k_bytes, STAGE_K_BYTES))
    return _skinny(tile_m, split_k, problem.sides, tile_m == TOKEN_TILES[0] and _fills_badly(sm_count, tiles, split_k))


def _split_to_fill(sm_count: int, tiles: int, steps: int) -> int:
    """The time is that of reading the weights, so K is split only until the chip is full."""
    return next((split for split in (4, 2) if tiles * split <= sm_count and steps >= split * MIN_SPLIT_STEPS), 1)


def _fills_badly(sm_count: int, tiles: int, split_k: int) -> bool:
    """Returns whether even waves of one CTA to an SM leave a third of the SMs idle. The rest cannot read as fast."""
    return sm_count < tiles <= sm_count * 4 // 3 or (split_k == 2 and tiles <= sm_count // 3)


def _skinny(tile_m: int, split_k: int, sides: int, paired: bool = False) -> GemmConfig:
    # Clusters of four do not divide the chip's groups of SMs evenly, and fit only if two CTAs can share an SM.
    ctas_per_sm = 1 + (paired or split_k > 2)
    return _lean(tile_m, MMA_ROWS * sides, ctas_per_sm, split_k)


def _lean(tile_m: int, tile_n: int, ctas_per_sm: int, split_k: int = 1) -> GemmConfig:
    return deepest(tile_m, tile_n, ctas_per_sm, consumers=1, swap=True, split_k=split_k, read_once=True)


def _finely_split(sm_count: int, problem: Problem) -> GemmConfig | None:
    """Small CTAs spread a few tiles over all SMs, and fit beside those of the kernels before and after."""
    tiles, steps = problem.groups * ceil_div(problem.n, MMA_ROWS * problem.sides), problem.k_bytes // STAGE_K_BYTES
    for split_k in _FINE_SPLITS if tiles <= sm_count else ():
        if steps >= split_k * _MIN_FINE_STEPS and sm_count < tiles * split_k <= _slots(sm_count, 3, split_k):
            ctas = 2 if tiles * split_k <= _slots(sm_count, 2, split_k) else 3
            return _lean(TOKEN_TILES[0], MMA_ROWS * problem.sides, ctas, split_k)
    return None


def _slots(sm_count: int, ctas_per_sm: int, cluster: int) -> int:
    """Returns how many CTAs are sure to run at once. Larger clusters than pairs leave some SMs unused."""
    return sm_count * ctas_per_sm if cluster <= 2 and ctas_per_sm <= 2 else sm_count * ctas_per_sm * 7 // 8


@functools.cache
def _wide_candidates(m_tiles: int, promote: bool, blockwise: bool) -> tuple[GemmConfig, ...]:
    """`m_tiles` counts tiles of 128 rows."""
    cluster_m = 2 if m_tiles % 2 == 0 or m_tiles > _MANY_TILES else 1
    common = {"cluster_m": cluster_m, "read_once": m_tiles <= cluster_m, "store_buffers": 1}
    # The odd widths only serve to fill one or two waves of tiles exactly.
    widths = [32, 64, 96, 128, 192] + ([] if m_tiles > _MANY_TILES else [160] if promote else [160, 224])
    # Ping-pong leaves the tensor cores idle while its one working consumer promotes.
    configs = [deepest(128, width, pingpong=width == 128 and not promote, **common) for width in widths]
    if promote:
        if not blockwise:  # There the 192 columns are faster.
            configs.append(deepest(256, 128, cluster_n=2, store_buffers=2))
    else:
        configs.append(deepest(128, 256, **common | {"store_buffers": 2}))
        if m_tiles > _MANY_TILES:
            configs[widths.index(128)] = deepest(128, 128, pingpong=True, cluster_n=2, store_buffers=1)
    splits = [(64, 2), (64, 4), (96, 2)]
    configs += [deepest(128, width, split_k=split, store_buffers=1, read_once=m_tiles == 1) for width, split in splits]
    return tuple(configs)


@functools.cache
def _tall_candidates(promote: bool, blockwise: bool) -> tuple[GemmConfig, ...]:
    """CTAs that share `a` work on the same rows, so an odd number of tiles along M wastes none."""
    small = [config for config in _wide_candidates(3, promote, blockwise) if config.tile_n <= 64 or config.split_k > 1]
    widths = (96, 128, 160, 192)
    configs = [deepest(128, x, pingpong=x >= 128 and not promote, cluster_n=2, store_buffers=1) for x in widths]
    largest = deepest(*(256, 128) if promote else (128, 256), cluster_n=2, store_buffers=2)
    return *small, *configs, *([] if blockwise else [largest])


def _schedule(config: GemmConfig, sm_count: int, m: int, n: int, steps: int, groups: int = 1) -> tail.Schedule:
    tiles = groups * ceil_div(m, config.tile_m * config.cluster_m) * ceil_div(n, config.tile_n * config.cluster_n)
    resident = max(1, _slots(sm_count, 1, config.cluster) // config.cluster)
    return tail.schedule(tiles, steps, resident, config.handover)


def _microseconds(config: GemmConfig, sm_count: int, problem: Problem) -> float:
    """Returns an estimate of the time, good enough to rank configs."""
    steps, size = ceil_div(problem.k_bytes, STAGE_K_BYTES * config.split_k), config.tile_m * config.tile_n / 128**2
    _, shared, taken = _schedule(config, sm_count, problem.m, problem.n, steps, problem.groups)
    waves, is_tall = taken / steps, problem.m > _TALL_ROWS
    # A step is held up by the tensor cores or by the L2, and both slow down as more of the chip works.
    busy = (shared.first + shared.tiles) * config.cluster / (waves * sm_count)
    fetched = (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) / 128
    promotion = 0.07 * (problem.promote + problem.blockwise) * is_tall * config.tile_m / 128
    step = max(0.15, 0.04 + size * (0.27 + 0.06 * busy) + promotion, 0.15 * fetched * busy)
    epilogue = (1.1 if is_tall else 0.7) * size * (1 if config.pingpong else waves)
    return taken * step + epilogue + (0.9 * waves if config.split_k > 1 else 0)
