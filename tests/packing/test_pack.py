"""`pack_weight` and the layout that it writes."""

import itertools
import math

import pytest
import torch

from cutlass_ops import pack_weight
from tests.helpers import BF16, FP16, FP32, INT8, assert_refused, blank, case_name, reversed_strides, same_bits
from tests.mixed import FORMATS, exact_weight, mixed_inputs, packed

UINT8 = torch.uint8


@pytest.mark.parametrize("signed", [True, False], ids=["signed", "unsigned"])
@pytest.mark.parametrize("n, k", [(32, 256), (21, 140)], ids=str)
def test_four_bits_lie_where_the_format_says(device, n, k, signed):
    inputs = mixed_inputs(0, n, k, device, group=None, signed=signed)
    q, data = inputs["q"].tolist(), packed(inputs).data
    assert (data.shape, data.dtype) == ((math.ceil(n / 16), math.ceil(k / 128), 256), torch.int32)
    words = data.tolist()
    for n_block, k_block, chunk, lane, w, j, h in itertools.product(*map(range, (*data.shape[:2], 2, 32, 4, 4, 2))):
        column = 16 * n_block + lane // 4 + 8 * (j % 2)
        row = 128 * k_block + 16 * (4 * chunk + w) + 8 * (j // 2) + 2 * (lane % 4) + h
        expected = q[row][column] + 8 * signed if row < k and column < n else 0
        assert words[n_block][k_block][(chunk * 32 + lane) * 4 + w] >> (4 * j + 16 * h) & 15 == expected


@pytest.mark.parametrize("signed", [True, False], ids=["signed", "unsigned"])
def test_eight_bits_are_the_transposed_integers(signed):
    inputs = mixed_inputs(0, 21, 140, "cpu", bits=8, group=None, signed=signed)
    assert same_bits(packed(inputs).data, inputs["q"].T)


@pytest.mark.parametrize("options", FORMATS, ids=case_name)
def test_there_is_a_way_back(device, options):
    inputs = mixed_inputs(0, 21, 384, device, **options)
    weight = packed({name: reversed_strides(x) if torch.is_tensor(x) else x for name, x in inputs.items()})
    assert all(tensor.is_contiguous() for tensor in weight.state_dict().values())
    assert (weight.shape, weight.bits, weight.group_size) == ((384, 21), options["bits"], options["group"] or 384)
    assert same_bits(weight.unpack(), inputs["q"])
    expected = exact_weight(inputs["q"], inputs["scales"], inputs.get("zeros"))
    torch.testing.assert_close(weight.dequantize().double(), expected, rtol=2**-22, atol=0)
    assert same_bits(weight.dequantize(FP16), weight.dequantize().half())


@pytest.mark.parametrize("bits", [4, 8])
def test_it_shares_no_memory_with_the_caller(bits):
    inputs = mixed_inputs(0, 1, 128, "cpu", bits=bits, signed=False, zeros=torch.int16)
    weight = packed(inputs)
    expected = weight.dequantize()
    for tensor in (inputs["q"], inputs["scales"], inputs["zeros"], weight.unpack()):
        tensor.zero_()
    assert same_bits(weight.dequantize(), expected)


@pytest.mark.parametrize("dtype", [UINT8, INT8, torch.int32, torch.int64, BF16, FP16], ids=case_name)
def test_zeros_of_any_dtype(dtype):
    weight = pack_weight(blank(UINT8, 32, 2), torch.ones(1, 2), torch.tensor([[3, 16]]).to(dtype))
    assert weight.zeros.dtype == (FP32 if dtype.is_floating_point else torch.int16)
    assert weight.dequantize()[0].tolist() == [-3, -16]


def full(dtype, value, *shape):
    return torch.full(shape, value, dtype=dtype)


@pytest.mark.parametrize(
    "error, change, cause",
    [
        (TypeError, dict(q=None), "tensor"),
        (TypeError, dict(q=blank(torch.int32, 128, 8)), "int8"),
        (ValueError, dict(q=blank(INT8, 128)), "[K, N]"),
        (ValueError, dict(q=full(INT8, 8, 128, 8)), "[-8, 7]"),
        (ValueError, dict(q=full(INT8, -9, 128, 8)), "[-8, 7]"),
        (ValueError, dict(q=full(UINT8, 16, 128, 8)), "[0, 15]"),
        (ValueError, dict(bits=3), "4 or 8"),
        (ValueError, dict(bits=4.0), "4 or 8"),
        (TypeError, dict(scales=blank(INT8, 2, 8)), "float32"),
        (ValueError, dict(scales=blank(BF16, 8, 2)), "N = 8"),
        (ValueError, dict(scales=blank(BF16, 8)), "[K / group, N]"),
        (ValueError, dict(scales=blank(BF16, 128), q=blank(INT8, 128, 128)), "ambiguous"),
        (ValueError, dict(scales=blank(BF16, 3, 8)), "divides K = 128"),
        (ValueError, dict(scales=blank(BF16, 2, 8), q=blank(INT8, 192, 8)), "divides K = 192"),
        (ValueError, dict(scales=blank(BF16, 8, 8)), "32, 64 or 128"),
        (ValueError, dict(scales=blank(BF16, 0, 8)), "32, 64 or 128"),
        (ValueError, dict(scales=blank(BF16, 2, 8).to("meta")), "cpu"),
        (TypeError, dict(zeros=8), "tensor"),
        (TypeError, dict(zeros=blank(torch.bool, 2, 8)), "int16"),
        (ValueError, dict(zeros=blank(INT8, 1, 8)), "as scales"),
        (ValueError, dict(zeros=full(INT8, 9, 2, 8)), "[-8, 8]"),
        (ValueError, dict(zeros=full(torch.int32, 2**16, 2, 8)), "[-8, 8]"),
        (ValueError, dict(zeros=full(INT8, -1, 2, 8), q=blank(UINT8, 128, 8), bits=8), "[0, 256]"),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else case_name(value),
)
def test_bad_input(error, change, cause):
    inputs = dict(q=blank(INT8, 128, 8), scales=blank(BF16, 2, 8)) | change
    assert_refused(pack_weight, inputs, next(iter(change)), error, cause)
