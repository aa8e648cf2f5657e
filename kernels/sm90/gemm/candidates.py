"""The configs that are worth timing on a problem. Each is one that the heuristics pick for some problem of its kind."""

import itertools
from collections.abc import Iterable

from cutlass_ops.kernels.gemm.cute.spec import STAGE_K_BYTES, Problem
from cutlass_ops.kernels.gemm.formats.packed import TILE_K
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.kernels.sm90.gemm import heuristics
from cutlass_ops.kernels.sm90.gemm.config import GemmConfig
from cutlass_ops.kernels.sm90.gemm.heuristics import MIN_SPLIT_STEPS

_MAX_TOKEN_ROWS = 128  # With more, the weights never take the tensor cores' rows.
_MIN_WIDE_ROWS = 33
_MAX_NARROW_WAVES = 4  # Beyond it the chip is full anyway, and narrow tiles only load more.


def dense(sm_count: int, problem: Problem) -> list[GemmConfig]:
    configs = heuristics.all_configs(problem.promote, problem.sides, problem.blockwise)
    configs = _with_steps_to_split(configs, ceil_div(problem.k_bytes, STAGE_K_BYTES))
    has_few_tokens = problem.m <= _MAX_TOKEN_ROWS and problem.k_major[0]
    skinny = _nearest_heights([config for config in configs if config.swap and has_few_tokens], problem.m)
    if has_few_tokens and problem.m < _MIN_WIDE_ROWS:
        return skinny
    return skinny + [config for config in configs if not config.swap and _is_worth_timing(config, sm_count, problem)]


def grouped(problem: Problem, gathers: bool) -> list[GemmConfig]:
    """Returns the configs that the heuristics pick for groups a few times smaller or larger, with any K."""
    shapes = itertools.product((problem.m // 8, problem.m, 8 * problem.m), (512, 4096, 8192))
    problems = [problem._replace(m=max(m, 1), k_bytes=k_bytes) for m, k_bytes in shapes]
    return [heuristics.choose_grouped(each, gathers, may_level) for may_level in (False, True) for each in problems]


def packed_grouped(problem: Problem) -> list[GemmConfig]:
    rows = problem.m // 2, problem.m, 2 * problem.m
    return [heuristics.choose_packed_grouped(problem._replace(m=each, row_tiles=0)) for each in rows]


def packed(m: int, k: int, sides: int = 1) -> list[GemmConfig]:
    configs = _with_steps_to_split(heuristics.all_packed_configs(sides), ceil_div(k, TILE_K))
    return _nearest_heights([config for config in configs if m <= config.tile_m or not config.read_once], m)


def _nearest_heights(configs: list[GemmConfig], m: int) -> list[GemmConfig]:
    """Returns the configs of the two lowest heights that hold `m` rows, or where few do, of the two highest."""
    heights = sorted({config.tile_m for config in configs})
    first = max(0, min(sum(height < m for height in heights), len(heights) - 2))
    return [config for config in configs if config.tile_m in heights[first : first + 2]]


def _with_steps_to_split(configs: Iterable[GemmConfig], steps: int) -> list[GemmConfig]:
    return [config for config in configs if config.split_k == 1 or steps >= config.split_k * MIN_SPLIT_STEPS]


def _is_worth_timing(config: GemmConfig, sm_count: int, problem: Problem) -> bool:
    rows = config.tile_m * config.cluster_m
    ctas = problem.groups * ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n) * config.split_k
    is_narrow = config.tile_n < 128 or config.split_k > 1
    return (
        config.tile_n % ((32 if problem.blockwise else 8) * problem.sides) == 0
        and (rows == 128 or problem.m > 128)
        and (config.read_once == (problem.m <= rows) or (config.cluster_n > 1 and problem.m > 128))
        and not (is_narrow and ctas > _MAX_NARROW_WAVES * sm_count)
    )
