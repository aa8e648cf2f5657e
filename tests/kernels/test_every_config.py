"""Each config against float64, on sizes that give every CTA several tiles and end in partial ones."""

from functools import partial

import pytest
import torch

from cutlass_ops.kernels.gemm import tail
from cutlass_ops.kernels.sm90.gemm.heuristics import all_packed_configs, deepest
from cutlass_ops.kernels.sm90.gemm.launch import launch
from cutlass_ops.ops.operator import OPERATORS
from tests.grouped import check_grouped, grouped_inputs
from tests.helpers import attention_inputs, check_attention, check_scaled_mm, scaled_mm_inputs
from tests.kernels.cases import BF16, DECODE, DENSE, E4M3, GROUPED, PACKED, PACKED_GROUPED, PREFILL, VARIANTS
from tests.layer import check_dual, check_merged, dual_inputs, launching, merged_inputs
from tests.mixed import check_mixed, mixed_inputs
from tests.packed import check_experts, check_fused
from tests.prefill import check_prefill, prefill_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def in_config(op, config):
    return launching(OPERATORS[op].run_into, partial(launch, config=config))


@pytest.mark.parametrize("name", DENSE)
def test_dense(cuda, name):
    config, promote = DENSE[name]
    m, n = 5 * config.tile_m - 3, 67 * config.tile_n - 8
    k = 128 * (config.stages + 1) + 48
    inputs = scaled_mm_inputs(m, n, k, cuda, integers=True, fast_accum=not promote)

    check_scaled_mm(inputs, run=in_config("scaled_mm", config))


@pytest.mark.parametrize("name", [name for name in DENSE if "once" not in name and "cluster2" not in name])
def test_dense_with_the_whole_epilogue(cuda, name):
    config, promote = DENSE[name]
    options = {
        "bias": torch.float32,
        "residual": BF16,
        "activation": "gelu",
        "out_scale": 0.75,
        "fast_accum": not promote,
    }
    inputs = scaled_mm_inputs(2 * config.tile_m + 9, 3 * config.tile_n + 24, 272, cuda, integers=True, **options)

    check_scaled_mm(inputs, run=in_config("scaled_mm", config))


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(cuda, name):
    config, variant = VARIANTS[name]
    m, n, k = 3 * config.tile_m - 3, 51 * config.tile_n - 8, 128 * (config.stages + 1) + 48
    if variant == "merged":
        inputs = merged_inputs(m, (n, 8, 200), k, cuda, biases=(BF16, None), integers=True)
        check_merged(inputs, run=in_config("merged_mm", config))
    elif "dual" in variant:
        options = {"a": E4M3, "scales": "block"} if "blockwise" in variant else {}
        inputs = dual_inputs(m, n // 16 * 8, k, cuda, integers=True, **options)
        check_dual(inputs, run=in_config("dual_mm", config))
    elif variant == "int8":
        inputs = scaled_mm_inputs(m, n, k, cuda, a=torch.int8, b=torch.int8, azp="row", bias=BF16)
        check_scaled_mm(inputs, run=in_config("scaled_mm", config))
    else:
        inputs = scaled_mm_inputs(m, n, k, cuda, scale_a="block", scale_b="block", integers=True)
        check_scaled_mm(inputs, run=in_config("scaled_mm", config))


@pytest.mark.parametrize("name", PACKED)
def test_packed(cuda, name):
    config, bits = PACKED[name]
    m, n, k = 3 * config.tile_m - 3, 51 * config.tile_n - 8, 128 * (config.stages + 1) + 64
    inputs = mixed_inputs(m, n, k, cuda, bits=bits, group=64, zeros=torch.int8, bias=BF16, integers=True)

    check_mixed(inputs, run=in_config("mixed_mm", config))


@pytest.mark.parametrize("config", all_packed_configs(sides=2), ids=lambda config: config.name)
def test_packed_gated(cuda, config):
    sizes = dict(m=2 * config.tile_m - 3, ns=(5 * config.tile_n - 8,), k=128 * (config.stages + 4))

    check_fused(cuda, "int4", "gated", **sizes, run=in_config("fused_mixed_mm", config))


@pytest.mark.parametrize("kind", ["int4", "mxfp4"])
@pytest.mark.parametrize("name", PACKED_GROUPED)
def test_packed_experts(cuda, name, kind):
    """A cluster that splits K takes one tile, so there must be one for each, even if rows lie past the last group."""
    config, form = PACKED_GROUPED[name]
    sizes = (1, 0, 2, 0, 0, 1, 0, 0) if config.split_k > 1 else (1, 0, config.tile_m + 3, 2)

    check_experts(cuda, kind, form, in_config("grouped_mixed_mm", config), sizes=sizes, k=1024)


@pytest.mark.parametrize("name", GROUPED)
def test_grouped(cuda, name):
    config, dtype, promote, fusion = GROUPED[name]
    tile = config.tile_m
    sizes = [1, tile + 2, 0, tile // 2 + 1, 2 * tile, 0, 0, tile - 1] * 5
    options = {"up": {"gather": torch.int64, "gated": True, "activation": "silu"}, "down": {"row_weight": BF16}}
    inputs = grouped_inputs(
        "2Dx3D", sizes, cuda, n=7 * config.tile_n - 16, k=336, a=dtype, integers=True,
        fast_accum=dtype == E4M3 and not promote, **options.get(fusion, {}),
    )  # fmt: skip

    check_grouped(inputs, run=in_config("grouped_mm", config))


_SHARING = [name for name, (config, _) in DENSE.items() if config.handover and config.cluster_n == 2]


@pytest.mark.parametrize("name", _SHARING)
def test_a_shared_last_wave(cuda, name):
    """With several pieces of each tile, and with several for each helper; alone, and after a whole wave."""
    (config, promote), k = DENSE[name], 128 * 64 + 48
    resident = torch.cuda.get_device_properties().multi_processor_count // config.cluster
    for waves in (0.15, 0.6, 1.3):
        across = round(waves * resident / 2)
        assert tail.schedule(2 * across, 65, resident, config.handover).tail.tiles
        m, n = 2 * config.tile_m * config.cluster_m - 19, across * config.tile_n * config.cluster_n - 8
        inputs = scaled_mm_inputs(m, n, k, cuda, integers=True, bias=BF16, residual=BF16, fast_accum=not promote)

        check_scaled_mm(inputs, run=in_config("scaled_mm", config))


@pytest.mark.parametrize("variant", ["int8", "blockwise", "merged", "dual", "int4"])
def test_a_shared_last_wave_in_each_variant(cuda, variant):
    m, n, k = 500, 2040, 128 * 64
    if variant == "int4":
        inputs = mixed_inputs(m, n, k, cuda, group=128, integers=True)
        check_mixed(inputs, run=in_config("mixed_mm", deepest(128, 128, swap=True, store_buffers=1)))
        return
    config = deepest(128, 192, cluster_m=2, store_buffers=1)
    if variant == "merged":
        check_merged(merged_inputs(m, (n, 8, 200), k, cuda, integers=True), run=in_config("merged_mm", config))
    elif variant == "dual":
        check_dual(dual_inputs(m, n, k, cuda, integers=True), run=in_config("dual_mm", config))
    else:
        options = dict(a=torch.int8, b=torch.int8) if variant == "int8" else dict(scale_a="block", scale_b="block")
        check_scaled_mm(scaled_mm_inputs(m, n, k, cuda, integers=True, **options), run=in_config("scaled_mm", config))


@pytest.mark.parametrize("name", [name for name, (_, promote) in DENSE.items() if promote and "cluster1x2" in name])
def test_column_major_scales_come_in_bulk(cuda, name):
    """With more than 32 steps, shared tiles, and a last tile whose scales are aligned, or are not."""
    config = DENSE[name][0]
    for m in (5 * config.tile_m - 4, 2 * config.tile_m - 3):
        inputs = scaled_mm_inputs(
            m, 31 * config.tile_n - 8, 128 * 70 + 48, cuda, scale_a="block", scale_b="block", integers=True
        )
        inputs["scale_a"] = inputs["scale_a"].T.contiguous().T

        check_scaled_mm(inputs, run=in_config("scaled_mm", config))


@pytest.mark.parametrize("name", DECODE)
def test_decode(cuda, name):
    spec = DECODE[name]
    queries = min(spec.rows // 2, 15)
    ratio = spec.rows // queries
    inputs = attention_inputs(
        cuda, heads=2 * ratio, queries=queries, head_size=spec.features.head_size, cache=spec.features.cache,
        capacity=4100, lengths=[4100, 0, 1, 2500, 129, 4033],
    )  # fmt: skip

    check_attention(inputs)


@pytest.mark.parametrize("name", PREFILL)
def test_prefill(cuda, name):
    spec, variant = PREFILL[name]
    options = {"lengths": [720, 0, 1, 385], "page_size": 16} if variant == "paged" else {"batch": 4}
    inputs = prefill_inputs(
        cuda, heads=30, kv_heads=6, queries=300, capacity=720, head_size=spec.width, bias=spec.features.mask,
        causal=True, **options,
    )  # fmt: skip

    check_prefill(inputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": 1500},
        {"causal": True, "lengths": [3000, 0, 140], "page_size": 16},
        {"bias": torch.bool},
        {"head_size": 72},
    ],
    ids=["plain", "window", "paged", "mask", "narrow"],
)
def test_prefill_packs_heads_and_splits_keys(cuda, options):
    for ratio, queries in ((1, 17), (4, 17), (7, 33), (8, 16), (3, 200), (16, 70)):
        check_prefill(prefill_inputs(cuda, heads=2 * ratio, kv_heads=2, queries=queries, capacity=3000, **options))


@pytest.mark.parametrize("capacity", [4608, 4611])
@pytest.mark.parametrize("dtype", [torch.bool, BF16, torch.float32], ids=str)
def test_prefill_skips_the_tiles_that_a_mask_drops(cuda, dtype, capacity):
    """More than 32 tiles: dead ones full of NaN, plain ones, and ones that differ from those in a single entry."""
    inputs = prefill_inputs(cuda, capacity=capacity, bias=dtype, bias_shape=(2, 1, 150, capacity))
    keep, drop = (True, False) if dtype == torch.bool else (0.0, -torch.inf)
    bias, clean = inputs["bias"].fill_(drop), inputs["v"].clone()
    bias[..., 128:256], bias[1, ..., 4224:4480] = keep, keep
    bias[0, 0, 149, 255], bias[1, 0, 127, 1023] = drop, keep
    expected, _ = check_prefill(inputs)

    inputs["v"].fill_(torch.nan)
    for live in (slice(128, 256), slice(896, 1024), slice(4224, 4480), slice(4608, None)):
        inputs["v"][:, :, live] = clean[:, :, live]

    assert torch.equal(torch.ops.cutlass_ops.attention(**inputs)[0], expected)


def test_prefill_with_row_maxima_that_rise_from_tile_to_tile(cuda):
    """In steps below and above the slack that a row's maximum is given."""
    inputs = prefill_inputs(cuda, capacity=1024, bias=torch.float32, bias_shape=(1, 1, 150, 1024))
    slopes = torch.linspace(0, 0.1, 150, device=cuda)[:, None]
    inputs["bias"].copy_(slopes * torch.arange(1024, device=cuda))

    check_prefill(inputs)


@pytest.mark.parametrize(
    ("capacity", "mask"), [(20_000, torch.bool), (20_001, torch.bool), (140_000, torch.bool), (140_000, BF16)], ids=str
)
def test_masks_that_take_a_cluster_and_several_rounds_to_plan(cuda, capacity, mask):
    inputs = attention_inputs(cuda, batch=2, heads=2, kv_heads=1, head_size=64, capacity=capacity, mask=mask)
    live_runs = (
        torch.rand(2, 1, 1, capacity // 100 + 1, device=cuda, generator=torch.Generator(cuda).manual_seed(0)) < 0.2
    )
    dropped = ~live_runs.repeat_interleave(100, dim=-1)[..., :capacity]
    inputs["mask"].masked_fill_(dropped, False if mask == torch.bool else -torch.inf)
    inputs["v"].masked_fill_(dropped.mT, torch.nan)

    check_attention(inputs)
