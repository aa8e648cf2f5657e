"""What `grouped_mm` fuses: the gather, the bias, the activation, the gate and the routing weights."""

import pytest
import torch

import cutlass_ops
from tests.grouped import FEW, FUSED, MANY, check_grouped, grouped_inputs, grouped_oracle
from tests.helpers import ACTIVATIONS, BF16, E4M3, FP16, FP32, assert_differs, case_name, poison, same_bits

few_and_many_rows = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
both_widths = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=case_name)


@few_and_many_rows
@pytest.mark.parametrize(
    "form, options",
    [
        ("2Dx3D", dict(bias=FP32)),
        ("2Dx3D", dict(gated=True)),
        ("2Dx3D", dict(gather=torch.int32)),
        ("2Dx3D", dict(row_weight=FP32)),
        ("2Dx3D", FUSED),
        ("2Dx3D", FUSED | dict(layout="row-row")),
        ("2Dx3D", FUSED | dict(a=E4M3)),
        ("2Dx3D", FUSED | dict(a=E4M3, fast_accum=True, bias=FP16, gather=torch.int32, row_weight=FP16)),
        ("3Dx3D", dict(bias=BF16, activation="gelu_tanh", gated=True)),
        ("3Dx2D", dict(a=E4M3, activation="gelu")),
        ("2Dx2D", dict(activation="relu")),
    ],
    ids=case_name,
)
def test_matches_float64(device, form, options, sizes):
    inputs = grouped_inputs(form, sizes, device, **options)
    assert same_bits(cutlass_ops.grouped_mm(**inputs), check_grouped(inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_is_as_exact_as_fp32_and_unlike_the_others(device, activation):
    inputs = grouped_inputs("2Dx3D", FEW, device, a=E4M3, integers=True, activation=activation, out_dtype=FP32)
    inputs["scale_a"][5] *= 200  # Far into both tails, where exp overflows.
    out = check_grouped(inputs)
    for other in {None, *ACTIVATIONS} - {activation}:
        assert_differs(out, grouped_oracle(**inputs | {"activation": other}))


@few_and_many_rows
@pytest.mark.parametrize("name", ["a", "b", "offs", "scale_a", "scale_b", "bias", "gather", "row_weight"])
def test_each_tensor_changes_the_result(device, name, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, a=E4M3, **FUSED)
    other = grouped_inputs("2Dx3D", sizes[::-1], device, a=E4M3, seed=1, **FUSED)
    assert_differs(check_grouped(inputs | {name: other[name]}), grouped_oracle(**inputs))


@few_and_many_rows
@both_widths
@pytest.mark.parametrize("n, k", [(2, 1), (250, 1368), (1040, 48), (272, 0)], ids=str)
def test_any_size(device, dtype, n, k, sizes):
    check_grouped(grouped_inputs("2Dx3D", sizes, device, a=dtype, tail=2, n=n, k=k, **FUSED))


@few_and_many_rows
@pytest.mark.parametrize(
    "options", [dict(gather=torch.int32), FUSED, FUSED | dict(a=E4M3)], ids=["int32", "int64", "fp8"]
)
def test_a_negative_index_counts_from_the_end_and_one_out_of_range_reads_zeros(device, options, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, **options)
    rows, gather = len(inputs["a"]), inputs["gather"]
    limits = torch.iinfo(gather.dtype)
    odd = [-1, -rows, -rows - 1, rows - 1, rows, limits.max, limits.min]
    odd += [2**32 + 1, 1 - 2**32] if gather.dtype == torch.int64 else []  # Their low halves are in range.
    gather[1 : 2 * len(odd) : 2] = torch.tensor(odd, dtype=gather.dtype)
    assert check_grouped(inputs).isfinite().all()


@few_and_many_rows
def test_an_index_out_of_range_reads_no_row_in_its_place(device, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, a=E4M3, **FUSED)
    everywhere = torch.tensor(True, device=device)
    inputs |= {name: poison(inputs[name], everywhere) for name in ("a", "scale_a")}
    inputs["gather"] += len(inputs["a"])
    assert check_grouped(inputs).isfinite().all()


@both_widths
def test_a_gather_from_no_rows_leaves_the_bias(device, dtype):
    inputs = grouped_inputs("2Dx3D", FEW, device, a=dtype, **FUSED)
    inputs |= {name: inputs[name][:0] for name in inputs.keys() & {"a", "scale_a"}}
    assert check_grouped(inputs).any()


@few_and_many_rows
def test_a_gather_may_take_few_of_many_rows(device, sizes):
    inputs = grouped_inputs("2Dx3D", sizes, device, **FUSED)
    inputs["a"] = grouped_inputs("2Dx3D", [4000], device, n=8)["a"]
    inputs["gather"] = inputs["gather"] * 97 % 4000
    check_grouped(inputs)
