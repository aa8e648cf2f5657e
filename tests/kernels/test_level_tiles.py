"""Hopper's level tiles. Only large problems get them by default, so here small ones are made to."""

from functools import partial

import pytest
import torch

from cutlass_ops.kernels.gemm.cute.spec import Problem, Variant
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.sm90.gemm import candidates
from cutlass_ops.kernels.sm90.gemm.heuristics import choose_grouped, specify
from cutlass_ops.kernels.sm90.gemm.launch import launch
from tests.grouped import check_grouped, check_list, ends, grouped_inputs, list_inputs, list_into, stacked_into
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, poison
from tests.layer import launching

EXPERTS = Problem(256, 1536, 2048, False, groups=128)
LEVEL = choose_grouped(EXPERTS)
# Each height, whole and one row into its last run; groups of several tiles; and one of more than a band.
SIZES = [*range(1, 193, 32), 0, *range(32, 193, 32), 193, 0, 0, 384, 385, 609, 2500]

run = launching(stacked_into, partial(launch, config=LEVEL))


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


def test_many_experts_get_level_tiles():
    assert LEVEL.level


@pytest.mark.parametrize(
    "change",
    [{"promote": True}, {"sides": 2}, {"k_major": (False, True)}, {"groups": 8}, {"m": 1024, "k_bytes": 7168}],
    ids=["exact", "gated", "m-major", "few tiles", "lockstep"],
)
def test_others_do_not(change):
    assert not choose_grouped(EXPERTS._replace(**change)).level


def test_a_tuning_result_may_name_either_kind():
    names = {config.name for config in candidates.grouped(EXPERTS, gathers=False)}

    assert {LEVEL.name, "sm90_gemm_128x128x6_pingpong_cluster1x2", "sm90_gemm_256x128x4_cluster1x2"} <= names


def test_a_ragged_k_is_refused():
    with pytest.raises(ValueError, match="level tiles need groups of K-major rows"):
        specify(Variant.usual(BF16, form=Form.RAGGED_K), LEVEL)


@on_hopper
@pytest.mark.parametrize(
    "options",
    [
        dict(a=E5M2, b=E4M3, fast_accum=True, integers=True),
        dict(a=E4M3, fast_accum=True, integers=True, bias=FP32, activation="gelu", row_weight=BF16),
        dict(a=FP16, layout="row-row", bias=FP16),
        dict(out_dtype=FP32),
    ],
    ids=["mixed-fp8", "whole-epilogue", "n-major", "direct-store"],
)
def test_every_height(cuda, options):
    check_grouped(grouped_inputs("2Dx3D", SIZES, cuda, tail=230, n=1096, k=784, **options), run=run)


@on_hopper
def test_nan_in_the_other_groups_and_in_the_tail_does_not_leak(cuda):
    inputs = grouped_inputs("2Dx3D", [5, 227, 40], cuda, tail=230)
    rows = torch.arange(len(inputs["a"]), device=cuda)
    inputs["a"] = poison(inputs["a"], ((rows < 5) | (rows >= 232))[:, None])

    out = check_grouped(inputs, run=run)

    assert out[5:232].isfinite().all() and not out[272:].any()


@on_hopper
@pytest.mark.parametrize("spoil", [lambda offs: offs.roll(2), lambda offs: offs * 2], ids=["falling", "overrunning"])
def test_bad_offsets(cuda, spoil):
    check_grouped(grouped_inputs("2Dx3D", SIZES, cuda) | {"offs": spoil(ends(SIZES, cuda))}, run=run)


@on_hopper
def test_lists(cuda):
    shapes = [(m, 72 + 136 * (i % 5), 16 + 208 * (i % 4)) for i, m in enumerate(SIZES)]
    inputs = list_inputs(shapes, cuda, a=E4M3, fast_accum=True, integers=True, bias=BF16)

    check_list(inputs, run=launching(list_into, partial(launch, config=LEVEL)), out_padding=8)
