"""`quantize` against a float64 oracle. Without a norm, every case must also have the reference's bits."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, assert_differs, case_name, same_bits
from tests.layer import (
    FEW_ROWS,
    LARGEST,
    MANY_ROWS,
    VIEWS,
    check_quantize,
    on,
    quantize_inputs,
    quantize_oracle,
    run_quantize,
)

INT8 = torch.int8
K = 400
MODES = [
    dict(granularity="row"),
    dict(granularity="tensor"),
    dict(granularity="block"),
    dict(granularity="row", norm_weight=BF16),
    dict(granularity="block", norm_weight=BF16),
]
every_mode = pytest.mark.parametrize("mode", MODES, ids=case_name)
every_granularity = pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
every_dtype = pytest.mark.parametrize("dtype", LARGEST, ids=case_name)


def from_rows(rows, dtype, device, **options):
    """fp32 rows, each padded with zeros to one block."""
    x = torch.zeros(len(rows), 128)
    for i, row in enumerate(rows):
        x[i, : len(row)] = torch.as_tensor(row)
    return dict(x=x.to(device), dtype=dtype, **options)


@every_mode
@pytest.mark.parametrize("m", FEW_ROWS + MANY_ROWS)
def test_matches_float64(device, m, mode):
    inputs = quantize_inputs((m, K), device, **mode)
    assert same_bits(check_quantize(inputs), on("cpu", cutlass_ops.quantize(**inputs)))


@every_mode
@pytest.mark.parametrize("k", [1, 7, 127, 128, 129, 1368, 4096, 14336, 69999, 70000])
def test_any_k(device, k, mode):
    check_quantize(quantize_inputs((3, k), device, **mode))


@pytest.mark.parametrize(
    "options",
    [
        dict(x=FP16, dtype=E5M2, granularity="tensor"),
        dict(x=FP16, dtype=INT8, granularity="block", norm_weight=FP32),
        dict(x=FP32, dtype=E5M2, norm_weight=FP16),
        dict(x=BF16, dtype=INT8),
    ],
    ids=case_name,
)
def test_other_dtypes(device, options):
    check_quantize(quantize_inputs((7, K), device, **options))


@every_mode
@pytest.mark.parametrize("shape", [(K,), (2, 3, K), (2, 1, 3, K), (0, K), (3, 0), (2, 0, K), (0,)], ids=case_name)
def test_any_rank_and_zero_sizes(device, shape, mode):
    inputs = quantize_inputs(shape, device, **mode)
    assert same_bits(check_quantize(inputs), on("cpu", cutlass_ops.quantize(**inputs)))


def test_more_rows_than_a_grid_dimension_holds(device):
    check_quantize(quantize_inputs((65539, 8), device))


@every_mode
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, mode):
    check_quantize(view(quantize_inputs((2, 3, K), device, **mode)))
    check_quantize(view(quantize_inputs((7, K), device, **mode)))


@every_mode
def test_transposed_and_broadcast_rows_and_misaligned_outputs(device, mode):
    inputs = quantize_inputs((7, K), device, **mode)
    check_quantize(inputs | dict(x=inputs["x"].T.contiguous().T))
    check_quantize(inputs | dict(x=inputs["x"][:1].expand(7, K)))
    check_quantize(inputs, out_offset=1)


@every_granularity
@pytest.mark.parametrize("position", [0, 8191, 69999])
def test_the_largest_magnitude_is_found_anywhere(device, position, granularity):
    inputs = quantize_inputs((3, 70000), device, granularity=granularity)
    inputs["x"][2, position] = -448 * 64
    q, scale = check_quantize(inputs)
    assert (q[2, position].item(), scale.max().item()) == (-448, 64)


@every_mode
def test_zeros_give_zeros(device, mode):
    inputs = quantize_inputs((7, K), device, **mode)
    inputs["x"][2] = 0
    inputs["x"][4, 128:256] = 0
    q, scale = check_quantize(inputs)
    assert (q[2].float() == 0).all()
    assert scale.ndim == 0 or (scale[2] == 1).all()
    inputs["x"].zero_()
    q, scale = check_quantize(inputs)
    assert (q.float() == 0).all()
    assert (scale == 1).all()


@every_mode
@pytest.mark.parametrize("position", [0, 131, K - 1])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_shows_in_its_scale_alone(device, value, position, mode):
    inputs = quantize_inputs((7, K), device, **mode)
    _, clean = run_quantize(inputs)
    inputs["x"][3, position] = value
    q, scale = run_quantize(inputs)
    assert q[3, position].float().isnan()
    if "norm_weight" in mode:  # A NaN spreads over its row. An infinity becomes NaN, and the rest of its row 0.
        assert scale[3, position // 128 % scale.shape[1]].isnan()
        assert math.isinf(value) or scale[3].isnan().all()
        scale[3] = clean[3]
    else:
        clean[{"row": 3, "tensor": (), "block": (3, position // 128)}[mode["granularity"]]] = abs(value)
    torch.testing.assert_close(scale, clean, rtol=0, atol=0, equal_nan=True)


def test_int8_has_zeros_under_a_scale_that_is_not_finite(device):
    q, scale = run_quantize(from_rows([[1, math.nan], [1, -math.inf]], INT8, device))
    assert (q == 0).all()
    assert scale[0].isnan()
    assert scale[1] == math.inf


@every_dtype
@pytest.mark.parametrize("step", [1, 3], ids="scale={}".format)
def test_ties_go_to_even(device, step, dtype):
    """Halfway between every two neighbours. With a scale of 3, a product with the reciprocal misses some."""
    codes = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = codes[codes.isfinite()]
    halfway, even = (values[:-1] + values[1:]) / 2, values[(torch.arange(len(values) - 1) + 1) // 2 * 2]
    row = torch.cat([halfway, values[-1:]]) * step
    q, scale = check_quantize(from_rows([row, -row], dtype, device))
    assert (scale == step).all()
    assert torch.equal(q[:, : len(even)].float(), torch.stack([even, -even]))


@every_dtype
def test_the_division_is_true(device, dtype):
    """Values within a rounding of a tie, under scales that have no exact reciprocal."""
    codes = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = codes[codes.isfinite()]
    row = torch.cat([(values[:-1] + values[1:]) / 2, values[-1:]])
    inputs = from_rows([row * step for step in torch.linspace(0.3, 7, 64)], dtype, device)
    q, scale = check_quantize(inputs)
    product = inputs["x"].cpu() * scale.reciprocal()
    assert not same_bits(q, (product.round() if dtype == INT8 else product).to(dtype))


@every_dtype
def test_subnormal_scales(device, dtype):
    tiny, largest = 2.0**-149, LARGEST[dtype]
    beyond = int(1.4 * largest) * tiny  # Its scale is rounded down so far that it saturates.
    rows = [[largest * 2.0**-130, -(2.0**-130)], [beyond, -beyond], [tiny, -tiny]]
    q, scale = check_quantize(from_rows(rows, dtype, device))
    assert scale.flatten().tolist() == [2.0**-130, tiny, 1]
    assert q[:, :2].float().tolist() == [[largest, -1], [largest, -128 if dtype == INT8 else -largest], [0, 0]]


@every_granularity
def test_the_extremes_of_the_input(device, granularity):
    inputs = quantize_inputs((7, K), device, granularity=granularity)
    inputs["x"][0] *= 2.0**-126
    check_quantize(inputs)
    check_quantize(inputs | dict(x=inputs["x"][:1]))
    inputs["x"][1, 5] = torch.finfo(BF16).min
    check_quantize(inputs)


@pytest.mark.parametrize("name", ["x", "norm_weight", "eps"])
def test_each_argument_of_the_norm_changes_the_scales(device, name):
    inputs = quantize_inputs((7, K), device, norm_weight=BF16)
    other = quantize_inputs((7, K), device, norm_weight=BF16, seed=1, eps=0.5)
    assert_differs(check_quantize(inputs | {name: other[name]})[1], quantize_oracle(**inputs)[1])


def test_the_defaults_are_e4m3_by_row(device):
    inputs = quantize_inputs((7, K), device, dtype=E4M3, granularity="row")
    assert same_bits(cutlass_ops.quantize(inputs["x"]), cutlass_ops.quantize(**inputs))
