"""`mm` against a float64 oracle."""

import pytest
import torch

import cutlass_ops
from tests.grouped import LAYOUTS
from tests.helpers import ACTIVATIONS, BF16, FP16, FP32, assert_differs, assert_matches, case_name, poison, same_bits
from tests.layer import FEW_ROWS, MANY_ROWS, VIEWS, K, N, check_mm, mm_inputs, mm_oracle

FUSED = dict(bias=BF16, activation="silu", residual=BF16)
few_and_many = pytest.mark.parametrize("m", [7, 300])


@pytest.mark.parametrize("m", FEW_ROWS + MANY_ROWS)
@pytest.mark.parametrize("options", [{}, FUSED], ids=["plain", "fused"])
def test_matches_float64(device, options, m):
    inputs = mm_inputs(m, N, K, device, **options)
    assert same_bits(check_mm(inputs), cutlass_ops.mm(**inputs))


@few_and_many
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_each_layout(device, layout, m):
    check_mm(mm_inputs(-(-m // 8) * 8, N, K, device, layout=layout))


@pytest.mark.parametrize(
    "options",
    [
        dict(a=FP16, bias=FP32, residual=FP16, activation="gelu"),
        dict(bias=FP16, activation="relu"),
        dict(residual=FP32, activation="gelu_tanh"),
    ],
    ids=case_name,
)
def test_other_dtypes_and_activations(device, options):
    check_mm(mm_inputs(7, N, K, device, **options))


@pytest.mark.parametrize(
    "shape", [(7, 1, 1), (7, 129, 1368), (7, 35, 77), (300, 131, 77), (7, 128, 8192)], ids=case_name
)
def test_odd_sizes(device, shape):
    check_mm(mm_inputs(*shape, device, **FUSED))


@pytest.mark.parametrize("shape", [(0, N, K), (7, 0, K), (7, N, 0), (0, 0, 0)], ids=case_name)
def test_zero_sizes(device, shape):
    inputs = mm_inputs(*shape, device, **FUSED)
    assert same_bits(check_mm(inputs), cutlass_ops.mm(**inputs))


@few_and_many
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, m):
    check_mm(view(mm_inputs(m, N, K, device, **FUSED)))


@few_and_many
@pytest.mark.parametrize("where", [dict(out_padding=16), dict(out_padding=1), dict(out_offset=1)], ids=case_name)
def test_the_output_may_be_a_view(device, where, m):
    check_mm(mm_inputs(m, N, K, device, **FUSED), **where)


def test_a_bias_may_be_a_row_and_a_residual_broadcast(device):
    inputs = mm_inputs(7, N, K, device, **FUSED)
    check_mm(inputs | dict(bias=inputs["bias"][None], residual=inputs["residual"][:1].expand(7, N)))


@pytest.mark.parametrize("name", ["a", "b", "bias", "residual"])
def test_each_tensor_changes_the_result(device, name):
    inputs = mm_inputs(7, N, K, device, **FUSED)
    changed = inputs | {name: mm_inputs(7, N, K, device, seed=1, **FUSED)[name]}
    assert_differs(check_mm(changed), mm_oracle(**inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_changes_the_result(activation):
    inputs = mm_inputs(7, N, K, "cpu", a=FP16)
    out = check_mm(inputs | dict(activation=activation))
    for other in {None, *ACTIVATIONS} - {activation}:
        assert_differs(out, mm_oracle(**inputs, activation=other))


def test_a_nan_stays_in_its_row(device):
    inputs = mm_inputs(7, N, K, device)
    is_bad = torch.arange(7, device=device) == 3
    out = cutlass_ops.mm(poison(inputs["a"], is_bad[:, None]), inputs["b"])
    assert out[is_bad].isnan().all()
    assert_matches(out[~is_bad], mm_oracle(**inputs)[~is_bad.cpu()])
