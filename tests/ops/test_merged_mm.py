"""`merged_mm` against a float64 oracle."""

import pytest
import torch

import cutlass_ops
from tests.card import on_hopper_tensor_cores
from tests.grouped import scratch_bytes
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, assert_differs, case_name, same_bits
from tests.layer import FEW_ROWS, MANY_ROWS, VIEWS, K, check_merged, merged_inputs, merged_oracle

QKV = (272, 64, 80)
ODD = (131, 1, 67, 301, 13, 35)
both_kinds = pytest.mark.parametrize("a", [BF16, E4M3], ids=case_name)
few_and_many = pytest.mark.parametrize("m", [7, 300])


@both_kinds
@pytest.mark.parametrize("m", FEW_ROWS + MANY_ROWS)
def test_matches_float64(device, m, a):
    inputs = merged_inputs(m, QKV, K, device, a=a)
    assert same_bits(check_merged(inputs), cutlass_ops.merged_mm(**inputs))


@pytest.mark.parametrize("m, a", [(7, E4M3), (300, BF16)], ids=case_name)
@pytest.mark.parametrize("members", range(1, 7))
def test_any_number_of_members_of_any_width(device, members, m, a):
    check_merged(merged_inputs(m, ODD[:members], K, device, a=a))


@few_and_many
def test_a_whole_of_aligned_width_with_members_that_are_not(device, m):
    check_merged(merged_inputs(m, (131, 4, 121), K, device))


@pytest.mark.parametrize(
    "m, options",
    [
        (7, dict(biases=())),
        (7, dict(biases=(None,))),
        (7, dict(biases=(None, BF16))),
        (300, dict(biases=(BF16, None))),
        (7, dict(a=FP16, biases=(BF16, None, FP16))),
        (7, dict(majors=("column", "row"))),
        (7, dict(out_dtype=FP32)),
        (7, dict(a=E4M3, scale_a="tensor", scales_b=("tensor",))),
        (300, dict(a=E4M3, scales_b=("tensor", "row"), integers=True)),
        (7, dict(a=E5M2, b=E4M3, out_dtype=FP16, fast_accum=True)),
    ],
    ids=case_name,
)
def test_each_option(device, m, options):
    inputs = merged_inputs(m, QKV, K, device, **options)
    assert same_bits(check_merged(inputs), cutlass_ops.merged_mm(**inputs))


@both_kinds
@pytest.mark.parametrize("k", [1, 77, 1368, 8192])
def test_any_k(device, k, a):
    check_merged(merged_inputs(7, QKV, k, device, a=a))


@both_kinds
@pytest.mark.parametrize(
    "shape", [(0, QKV, K), (7, QKV, 0), (7, (0, 0), K), (7, (0, 64, 80), K), (7, (272, 0, 0), K)], ids=case_name
)
def test_zero_sizes(device, shape, a):
    inputs = merged_inputs(*shape, device, a=a)
    assert same_bits(check_merged(inputs), cutlass_ops.merged_mm(**inputs))


@both_kinds
@few_and_many
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, m, a):
    check_merged(view(merged_inputs(m, QKV, K, device, a=a)))


@few_and_many
@pytest.mark.parametrize("where", [dict(out_padding=16), dict(out_padding=1), dict(out_offset=1)], ids=case_name)
def test_the_output_may_be_a_view(device, where, m):
    check_merged(merged_inputs(m, QKV, K, device), **where)


def test_a_weight_may_come_twice_and_a_bias_be_a_row(device):
    inputs = merged_inputs(7, (64, 64, 64), K, device)
    check_merged(inputs | dict(bs=(inputs["bs"][0],) * 3, biases=[bias[None] for bias in inputs["biases"]]))


@pytest.mark.parametrize("name", ["bs", "scales_b", "biases"])
@pytest.mark.parametrize("member", range(3))
def test_each_entry_changes_its_own_columns_alone(device, member, name):
    inputs, other = (merged_inputs(7, QKV, K, device, a=E4M3, seed=seed) for seed in (0, 1))
    before, expected = check_merged(inputs), merged_oracle(**inputs)
    inputs[name][member] = other[name][member]
    after = check_merged(inputs)
    assert_differs(after, expected)
    is_same = [same_bits(*pair) for pair in zip(before.split(QKV, 1), after.split(QKV, 1), strict=True)]
    assert is_same == [i != member for i in range(3)]


@pytest.mark.parametrize("name", ["a", "scale_a"])
def test_the_shared_tensors_change_the_result(device, name):
    inputs, other = (merged_inputs(7, QKV, K, device, a=E4M3, seed=seed) for seed in (0, 1))
    assert_differs(check_merged(inputs | {name: other[name]}), merged_oracle(**inputs))


@pytest.mark.parametrize("name, member", [("bs", 1), ("scales_b", 2), ("biases", 1)])
def test_a_gradient_is_refused_for_an_entry_of_any_list(name, member):
    inputs = merged_inputs(7, QKV, K, "cpu", a=E4M3, biases=(None, BF16))
    inputs[name][member].requires_grad_()
    with pytest.raises(RuntimeError, match=r"cutlass_ops\.merged_mm has no backward"):
        cutlass_ops.merged_mm(**inputs).sum().backward()


@pytest.mark.gpu
@on_hopper_tensor_cores
def test_fast_accum_changes_the_result(cuda):
    operand = torch.ones(64, 16384, device=cuda)
    operand[:, 0] = 256
    operand, one = operand.to(E4M3), torch.ones((), device=cuda)
    inputs = dict(a=operand[:7], bs=[operand.T] * 3, scale_a=one, scales_b=[one] * 3, out_dtype=FP32)
    exact, fast = (cutlass_ops.merged_mm(**inputs, fast_accum=flag) for flag in (False, True))
    assert (exact - 81919).abs().max() <= 128
    assert (fast - 81919).abs().min() > 128


@pytest.mark.gpu
def test_the_weights_are_not_copied(cuda):
    inputs = merged_inputs(7, (1024, 1024, 1024), 2048, cuda)
    assert scratch_bytes(lambda: cutlass_ops.merged_mm(**inputs)) < inputs["bs"][0].nbytes
