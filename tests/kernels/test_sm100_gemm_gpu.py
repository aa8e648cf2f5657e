"""Each Blackwell config against float64, on sizes that give a CTA several tiles and end in partial ones."""

from functools import partial

import pytest
import torch

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.sm100 import hardware
from cutlass_ops.kernels.sm100.gemm.heuristics import dense_configs, grouped_configs
from cutlass_ops.kernels.sm100.gemm.launch import launch
from tests.card import CARD
from tests.grouped import FUSED, INTERLEAVED, LAYOUTS, check_grouped, check_list, grouped_inputs, list_inputs
from tests.helpers import BF16, E4M3, E5M2, FP16, case_name, check_scaled_mm, scaled_mm_inputs
from tests.layer import check_mm, mm_inputs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(CARD is None or CARD.arch not in hardware.DSL_ARCHS, reason="needs a Blackwell GPU (sm100)"),
]
every_dense_config = pytest.mark.parametrize("config", dense_configs(), ids=lambda config: config.name)
every_grouped_config = pytest.mark.parametrize("index", range(4), ids=["swap16", "swap64", "1sm", "2sm"])


@pytest.fixture
def force(monkeypatch):
    def use(config):
        monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: partial(launch, config=config))

    return use


def rows_of(config):
    return config.tile_m * config.cluster_m


@every_dense_config
def test_dense(cuda, force, config):
    """More tiles than slots of tensor memory in each CTA, and more steps than stages."""
    m, n, k = 5 * rows_of(config) - 3, 97 * config.tile_n - 8, 128 * (config.stages + 1) + 48
    force(config)

    check_scaled_mm(scaled_mm_inputs(m, n, k, cuda, integers=True))


@every_dense_config
@pytest.mark.parametrize(
    "options",
    [
        dict(bias=torch.float32, residual=BF16, activation="gelu", out_scale=0.75),
        dict(b=E5M2, scale_a="tensor", scale_b="tensor", out_dtype=torch.float32),
    ],
    ids=case_name,
)
def test_the_epilogue_after_one_step(cuda, force, config, options):
    """One CTA of a split then has no step at all."""
    inputs = scaled_mm_inputs(2 * rows_of(config) + 9, 3 * config.tile_n + 24, 80, cuda, integers=True, **options)
    force(config)

    check_scaled_mm(inputs)


@every_dense_config
def test_small_terms_survive_a_long_sum(cuda, force, config):
    a, one = torch.ones(16, 16384, device=cuda), torch.ones((), device=cuda)
    a[:, 0] = 256
    force(config)

    out = cutlass_ops.scaled_mm(a.to(E4M3), a.to(E4M3).T, one, one, out_dtype=torch.float32)

    assert (out - 81919).abs().max() <= 128


@every_dense_config
@pytest.mark.parametrize("transposed", [False, True])
def test_mm(cuda, force, config, transposed):
    layout = LAYOUTS[0] if not transposed else "row-row" if config.swap else "column-row"
    force(config)

    check_mm(mm_inputs(3 * rows_of(config) - 8, 5 * config.tile_n - 8, 456, cuda, layout=layout, integers=True))


@every_grouped_config
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("2Dx3D", dict(a=E4M3)),
        ("2Dx3D", dict(a=BF16)),
        ("2Dx3D", dict(a=E4M3, **FUSED)),
        ("2Dx3D", dict(a=FP16, layout="row-row", **FUSED)),
        ("2Dx3D", INTERLEAVED),
        ("3Dx3D", dict(a=BF16)),
        ("3Dx2D", dict(a=E4M3)),
        ("2Dx2D", dict(a=E4M3)),
        ("2Dx2D", dict(a=BF16, layout="row-row")),
    ],
    ids=case_name,
)
def test_grouped(cuda, force, index, form, options):
    config = grouped_configs(1 + ("gated" in options))[index]
    tile = rows_of(config)
    sizes = [1, tile + 2, 0, tile // 2 + 1, 2 * tile, 0, 0, tile - 1] * (5 if form == "2Dx3D" else 1)
    force(config)

    check_grouped(grouped_inputs(form, sizes, cuda, n=7 * config.tile_n - 16, k=336, integers=True, **options))


@every_grouped_config
@pytest.mark.parametrize("options", [dict(a=E4M3), dict(bias=BF16, gated=True, activation="silu")], ids=case_name)
def test_lists(cuda, force, index, options):
    force(grouped_configs(1 + ("gated" in options))[index])
    shapes = [(7, 96, 512), (0, 32, 32), (300, 544, 1040), (513, 16, 16), (1, 1040, 0)] * 7

    check_list(list_inputs(shapes, cuda, integers=True, **options))
