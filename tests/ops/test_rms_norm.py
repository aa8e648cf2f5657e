"""`rms_norm` against a float64 oracle."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import BF16, FP16, FP32, assert_differs, assert_matches, case_name, same_bits
from tests.layer import FEW_ROWS, MANY_ROWS, VIEWS, K, check_rms_norm, rms_norm_inputs, rms_norm_oracle

SHAPES = [
    *((m, K) for m in FEW_ROWS + MANY_ROWS),
    *((3, k) for k in (1, 7, 129, 4096, 14336, 70000)),
    *((K,), (2, 3, K), (65539, 8), (0, K), (3, 0), (2, 0, K)),
]


@pytest.mark.parametrize("shape", SHAPES, ids=case_name)
def test_matches_float64(device, shape):
    inputs = rms_norm_inputs(shape, device)
    assert same_bits(check_rms_norm(inputs), cutlass_ops.rms_norm(**inputs))


@pytest.mark.parametrize("x, weight", [(FP16, FP32), (FP32, BF16)], ids=case_name)
def test_other_dtypes(device, x, weight):
    inputs = rms_norm_inputs((7, K), device, x=x, weight=weight)
    check_rms_norm(inputs)
    check_rms_norm(inputs | dict(x=inputs["x"].clamp(-60, 60) * 1000))  # The squares overflow fp16.


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(7, K), (2, 3, K)], ids=case_name)
def test_views(device, shape, view):
    check_rms_norm(view(rms_norm_inputs(shape, device)))


def test_a_misaligned_output(device):
    check_rms_norm(rms_norm_inputs((7, K), device), out_offset=1)


def test_zeros_give_zeros_and_a_nan_stays_in_its_row(device):
    inputs = rms_norm_inputs((7, K), device)
    inputs["x"][0, K - 1] = math.nan
    inputs["x"][1] = 0
    out = cutlass_ops.rms_norm(**inputs)
    assert out[0].isnan().all()
    assert (out[1] == 0).all()
    assert_matches(out[1:], rms_norm_oracle(**inputs)[1:])


@pytest.mark.parametrize("name", ["x", "weight", "eps"])
def test_each_argument_changes_the_result(device, name):
    inputs, other = rms_norm_inputs((7, K), device, eps=0), rms_norm_inputs((7, K), device, seed=1, eps=0.5)
    assert_differs(check_rms_norm(inputs | {name: other[name]}), rms_norm_oracle(**inputs))


def test_the_default_eps_is_a_millionth(device):
    x = torch.full((7, K), 2.0**-20, dtype=BF16, device=device)
    assert_matches(cutlass_ops.rms_norm(x, x[0]), rms_norm_oracle(x, x[0], 1e-6))
