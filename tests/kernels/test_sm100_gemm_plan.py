"""The Blackwell matmul's arithmetic of tiles, memory and barriers, and its choice of a config."""

import itertools
from dataclasses import replace

import pytest
import torch

from cutlass_ops.kernels.gemm.cute.operands import operand_layouts
from cutlass_ops.kernels.gemm.cute.spec import Problem, Variant
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.epilogue.bias import Bias
from cutlass_ops.kernels.gemm.epilogue.gate import Gate
from cutlass_ops.kernels.gemm.epilogue.row_weight import RowWeight
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.sm100 import hardware
from cutlass_ops.kernels.sm100.gemm.config import ACCUMULATOR_SLOTS, OCTETS_PER_LOAD, GemmConfig
from cutlass_ops.kernels.sm100.gemm.heuristics import choose, choose_grouped, dense_configs, grouped_configs, specify
from tests.helpers import BF16, E4M3

CONFIGS = {config.name: config for sides in (1, 2) for config in dense_configs(sides)}
LONE, PAIR = grouped_configs()[2:]
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def spec_of(config, gated=False, dtype=BF16, **variant):
    gated = config.blocks == 2 if config.swap else gated
    return specify("sm100", Variant(dtype, dtype, Epilogue(BF16, (Gate(),) * gated), **variant), config)


@pytest.mark.parametrize(("used", "allocated"), [(1, 32), (32, 32), (33, 64), (256, 256), (384, 512), (512, 512)])
def test_tensor_memory_comes_in_powers_of_two(used, allocated):
    assert hardware.tmem_allocation(used) == allocated


@every_config
def test_the_sums_fit_in_tensor_memory_and_do_not_overlap(config):
    places = itertools.product(range(ACCUMULATOR_SLOTS), range(config.blocks))
    columns = [config.first_column(*place) + i for place in places for i in range(config.columns)]

    assert len(set(columns)) == len(columns)
    assert max(columns) < config.tmem_columns <= 512


@every_config
def test_the_consumers_read_every_row_once_and_only_from_their_own_lanes(config):
    warps = range(4 * config.consumers)
    rows = [config.first_row(warp, block) + i for warp in warps for block in range(config.blocks) for i in range(16)]

    assert sorted(rows) == list(range(config.rows))
    assert all(config.first_lane(warp) % 16 == 0 and config.first_lane(warp) // 32 == warp % 4 for warp in warps)


@every_config
def test_shared_memory_fits_and_holds_what_tma_writes(config):
    shared, barriers, spec = config.shared, config.barriers, spec_of(config)
    a, b = operand_layouts(spec.one_cta)

    assert (shared.b - shared.a, shared.store - shared.b) == (a.stages * a.stage_bytes, b.stages * b.stage_bytes)
    assert all(size % 1024 == 0 for size in (a.stage_bytes, b.stage_bytes, shared.store))
    assert shared.split_k % 16 == shared.vectors % 16 == shared.barriers % 8 == 0
    assert (barriers.stages, barriers.end) == (shared.barriers, shared.end)
    sizes = [(end - begin) // 8 for begin, end in itertools.pairwise(barriers)]
    assert sizes == [2 * config.stages, 4, 4, 2 * (config.split_k == 2), 1]
    assert 114 * 1024 < shared.end <= 227 * 1024  # No second CTA comes to wait for the tensor memory.
    assert spec.tma_bytes == a.stage_bytes + b.stage_bytes
    assert replace(spec, gather=torch.int32).tma_bytes == b.stage_bytes


@pytest.mark.parametrize(
    ("config", "gather", "stage", "accumulator", "vector"),
    [
        (LONE, None, [(1, 1)], (1, 8), (32, 8)),
        (LONE, torch.int32, [(65, 1)], (1, 8), (32, 8)),
        (PAIR, None, [(2, 1), (1, 1)], (1, 16), (32, 8)),
        (PAIR, torch.int32, [(66, 1), (65, 1)], (1, 16), (32, 8)),
        (dense_configs()[1], None, [(1, 1), (1, 1)], (1, 4), (32, 4)),
    ],
    ids=["lone", "lone-gather", "pair", "pair-gather", "split"],
)
def test_arrivals(config, gather, stage, accumulator, vector):
    spec = spec_of(config, gather=gather)

    assert [spec.stage_arrivals(rank) for rank in range(config.cluster)] == stage
    assert (spec.accumulator_arrivals, spec.vector_arrivals) == (accumulator, vector)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("config", dense_configs()[4:], ids=lambda config: config.name)
def test_a_sum_is_read_from_the_column_that_its_weight_was_loaded_to(config, gated):
    spec = spec_of(config, gated)
    sides, (rows, _) = range(spec.epilogue.sides), operand_layouts(spec.one_cta)[1].part_shape
    loaded = [(side, rank * spec.side_run + i) for rank in range(config.cluster) for side in sides for i in range(rows)]

    assert sorted(loaded) == list(itertools.product(sides, range(spec.out_tile_n)))
    assert [spec.accumulator_column(*column) for column in loaded] == list(range(config.tile_n))
    assert spec.store_row_bytes // 2 % (8 * OCTETS_PER_LOAD) == 0


@pytest.mark.parametrize(
    ("config", "changes", "reason"),
    [
        (PAIR, {"stages": 7}, "bytes of shared memory"),
        (PAIR, {"tile_n": 512, "stages": 2}, "1024 columns of tensor memory"),
        (LONE, {"tile_m": 64}, "128 rows"),
        (LONE, {"tile_n": 24}, "power of two"),
        (LONE, {"cluster_m": 4}, "one pair"),
        (LONE, {"split_k": 2}, "one pair"),
        (LONE, {"stages": 1}, "two stages"),
    ],
)
def test_a_config_that_cannot_run_is_refused(config, changes, reason):
    with pytest.raises(ValueError, match=reason):
        replace(config, **changes)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (LONE, {"dtype": torch.int8}, "FP8"),
        (LONE, {"dtype": E4M3, "k_major": (True, False)}, "16 bits"),
        (GemmConfig(128, 128, 2, cluster_m=2), {"gated": True, "k_major": (True, False)}, "runs of 64"),
        (GemmConfig(128, 32, 2), {"gated": True}, "whole reads"),
        (dense_configs()[1], {"form": Form.RAGGED_M}, "K is split only"),
    ],
)
def test_a_variant_that_cannot_run_is_refused(config, options, reason):
    with pytest.raises(ValueError, match=reason):
        spec_of(config, **options)


@pytest.mark.parametrize("sides", [1, 2])
def test_every_choice_is_listed_and_can_run(sides):
    dense, grouped = set(), set()
    layouts = itertools.product([True, False], repeat=2)
    sizes = (1, 16, 17, 64, 65, 128, 256, 600, 8192), (16, 1024, 4096, 16384), (32, 8192)
    for sm_count, k_major, m, n, k in itertools.product((20, 148), layouts, *sizes):
        problem = Problem(m, n, k, False, sides=sides, k_major=k_major)
        epilogue = Variant.usual(E4M3, Bias(BF16), *[Gate()] * (sides - 1), RowWeight(BF16)).epilogue
        for seen, config in ((dense, choose(sm_count, problem)), (grouped, choose_grouped(problem))):
            specify("sm100", Variant(BF16, BF16, epilogue, k_major=k_major), config)
            seen.add(config)

    assert (dense, grouped) == (set(dense_configs(sides)), set(grouped_configs(sides)))


@pytest.mark.parametrize(
    ("m", "n", "name"),
    [
        (1, 4096, "16x64x20_swap_split2_once"),
        (64, 14336, "64x64x14_swap_once"),
        (128, 4096, "128x64x8"),
        (4096, 4096, "128x256x6_2sm"),
    ],
)
def test_the_shape_decides(m, n, name):
    assert choose(148, Problem(m, n, 4096, False)).name == f"sm100_gemm_{name}"
