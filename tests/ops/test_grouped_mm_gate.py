"""The gates of `grouped_mm` that are interleaved, clamped, steeper or offset, as gpt-oss's is."""

from functools import partial

import pytest
import torch

import cutlass_ops
from cutlass_ops.kernels.gemm.cute.spec import Problem
from cutlass_ops.kernels.sm90.gemm import launch as hopper
from cutlass_ops.kernels.sm90.gemm.heuristics import choose, choose_grouped
from tests.grouped import (
    BLOCKWISE,
    CLAMPED,
    FEW,
    INTERLEAVED,
    MANY,
    check_grouped,
    grouped_inputs,
    grouped_oracle,
    list_inputs,
    scratch_bytes,
    stacked_into,
)
from tests.helpers import BF16, E4M3, FP32, assert_differs, assert_refused, case_name, same_bits
from tests.layer import launching

OPTIONS = dict(interleaved=True, gate_limit=1.25, gate_alpha=1.702, up_offset=1.0)


@pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
def test_matches_float64(device, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, **INTERLEAVED)
    assert same_bits(cutlass_ops.grouped_mm(**inputs), check_grouped(inputs))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("form", ["2Dx3D", "3Dx3D"])
def test_each_option_alone_changes_the_result(form, name):
    inputs = grouped_inputs(form, FEW, "cpu", a=E4M3, n=32, k=32, bias=BF16, activation="silu", gated=True)
    assert_differs(check_grouped(inputs | {name: OPTIONS[name]}), grouped_oracle(**inputs))


def test_clamped_halves(device):
    check_grouped(grouped_inputs("2Dx3D", FEW, device, **CLAMPED))


@pytest.mark.parametrize("n, k", [(2, 1), (250, 1368), (272, 0)], ids=str)
def test_any_size(device, n, k):
    check_grouped(grouped_inputs("2Dx3D", FEW, device, tail=2, n=n, k=k, **INTERLEAVED))


@pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
def test_the_clamps_keep_nan(device, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, **INTERLEAVED)
    inputs["bias"][:, [4, 9]] = torch.nan  # a gate, and another column's second factor
    assert check_grouped(inputs)[0].isnan().nonzero().flatten().tolist() == [2, 4]


def test_whole_numbers_will_do():
    inputs = grouped_inputs("2Dx3D", FEW, "cpu", gated=True)
    whole, real = (cutlass_ops.grouped_mm(**inputs, gate_limit=kind(1), up_offset=kind(2)) for kind in (int, float))
    assert same_bits(whole, real)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 0, 3), (200, 57)], ids=["decode", "prefill"])
def test_gpt_oss_sizes_copy_nothing(cuda, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, cuda, tail=0, n=2 * 2880, k=2880, **INTERLEAVED)
    check_grouped(inputs)
    assert scratch_bytes(lambda: cutlass_ops.grouped_mm(**inputs)) == 0


def grouped_config(rows, k_bytes, promote=False, gathers=True):
    return choose_grouped(Problem(rows, 5760, k_bytes, promote, sides=2), gathers)


BATCH = CLAMPED | dict(interleaved=True, bias=FP32)
# The tests above take the other kinds: the narrowest swapped tile, both ping-pong ones and the widest.
TILES = {
    "swapped": ("2Dx3D", grouped_config(16, 5760), INTERLEAVED),
    "widest-direct-store": ("2Dx3D", grouped_config(512, 5760), INTERLEAVED | dict(n=1790)),
    "fp8-cluster-to-fp32": ("2Dx3D", grouped_config(512, 5760, True, False), BATCH | dict(a=E4M3, out_dtype=FP32)),
    "multicast-weights": ("2Dx3D", grouped_config(1024, 8192, gathers=False), BATCH | dict(layout="row-row")),
    "swapped-split": ("3Dx3D", choose(132, Problem(8, 256, 8192, False, sides=2)), BATCH),
}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", TILES)
def test_each_kind_of_hopper_tile(cuda, name):
    """The last tile of columns ends in the first half of its weights."""
    form, config, options = TILES[name]
    height = config.tile_m * config.cluster_m
    sizes = [1, height + 2, 0, height // 2 + 1, 2 * height, height - 1] * (4 if form == "2Dx3D" else 1)
    inputs = grouped_inputs(form, sizes, cuda, **dict(n=6 * config.tile_n + 48, k=720) | options)
    check_grouped(inputs, run=launching(stacked_into, partial(hopper.launch, config=config)))


@pytest.mark.parametrize(
    "error, change",
    [
        *((ValueError, {name: value, "gated": False}) for name, value in OPTIONS.items()),
        (ValueError, dict(up_offset=0.0, gated=False)),
        (TypeError, dict(interleaved=1)),
        (TypeError, dict(gate_limit=torch.tensor(7.0))),
        (TypeError, dict(gate_alpha="1.702")),
        (TypeError, dict(up_offset=True)),
        (ValueError, dict(gate_limit=0.0)),
        (ValueError, dict(gate_limit=float("inf"))),
        (ValueError, dict(gate_alpha=float("nan"))),
        (ValueError, dict(up_offset=1e39)),
        (ValueError, dict(gate_alpha=1.702, activation="gelu")),
        (ValueError, dict(gate_alpha=1.702, activation=None)),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else case_name(value),
)
def test_bad_input(error, change):
    inputs = grouped_inputs("2Dx3D", (4, 4), "cpu", n=8, k=32, activation="silu", gated=True)
    assert_refused(cutlass_ops.grouped_mm, inputs | change, next(iter(change)), error)


def test_blockwise_scales_take_all_but_interleaving():
    inputs = grouped_inputs("2Dx3D", FEW, "cpu", **BLOCKWISE, **CLAMPED)
    check_grouped(inputs)
    assert_refused(cutlass_ops.grouped_mm, inputs | {"interleaved": True}, "interleaved", ValueError, "blockwise")


@pytest.mark.parametrize("name", OPTIONS)
def test_lists_refuse_them(name):
    inputs = list_inputs([(4, 8, 32)], "cpu", activation="silu", gated=True)
    assert_refused(cutlass_ops.grouped_mm, inputs | {name: OPTIONS[name]}, name, ValueError, "list")
