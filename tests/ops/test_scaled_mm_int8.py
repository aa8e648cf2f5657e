"""`scaled_mm` with int8 operands and zero points."""

import pytest
import torch

import cutlass_ops
from tests.card import FAMILY
from tests.helpers import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT8,
    INT32,
    ROWS,
    assert_passes_opcheck,
    assert_refused,
    assert_replays_follow,
    blank,
    case_name,
    check_scaled_mm,
    restride,
    reversed_strides,
    run_scaled_mm,
    same_bits,
    scaled_mm_inputs,
)

N, K = 272, 528
few_and_many_rows = pytest.mark.parametrize("m", [7, 300], ids="m={}".format)
ASYMMETRIC = dict(azp="row", bias=BF16)
plain_and_asymmetric = pytest.mark.parametrize("options", [{}, ASYMMETRIC], ids=["plain", "asymmetric"])


def int8_inputs(m, n, k, device, **options):
    return scaled_mm_inputs(m, n, k, device, a=INT8, b=INT8, **options)


def unscaled_sums(a, b, azp, device):
    """The op's fp32 output with scales of one, for operands on the CPU."""
    one = torch.ones((), device=device)
    inputs = dict(a=a.to(device), b=b.T.contiguous().T.to(device), scale_a=one, scale_b=one, out_dtype=FP32)
    if azp is not None:
        inputs |= dict(azp=azp.to(device), azp_adj=b.sum(0, keepdim=True, dtype=INT32).to(device))
    return run_scaled_mm(inputs).cpu()


@plain_and_asymmetric
@pytest.mark.parametrize("m", ROWS, ids="m={}".format)
def test_matches_exact_arithmetic(device, m, options):
    inputs = int8_inputs(m, N, K, device, **options)
    assert same_bits(check_scaled_mm(inputs), cutlass_ops.scaled_mm(**inputs))


@few_and_many_rows
@pytest.mark.parametrize(
    "options",
    [
        dict(scale_a="tensor"),
        dict(scale_b="tensor"),
        dict(scale_a="tensor", scale_b="tensor", azp="tensor", bias=BF16),
        dict(azp="tensor", bias=BF16),
        dict(out_dtype=FP32),
        dict(out_dtype=FP16, azp="row", bias=FP32, activation="gelu", residual=FP16),
        dict(out_dtype=E4M3, out_scale=0.02),
    ],
    ids=case_name,
)
def test_options(device, m, options):
    check_scaled_mm(int8_inputs(m, N, K, device, **options))


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (7, 250, 1368), (300, 131, 77), (272, 272, 272), (7, N, 0), (0, N, K), (7, 0, K)],
    ids=case_name,
)
def test_any_size(device, shape):
    check_scaled_mm(int8_inputs(*shape, device, **ASYMMETRIC))


@few_and_many_rows
@pytest.mark.parametrize(
    "view",
    [reversed_strides, lambda x: restride(x, offset=1), lambda x: restride(x, [3 * step for step in x.stride()])],
    ids=["transposed", "unaligned", "spread"],
)
def test_any_layout(device, m, view):
    inputs = int8_inputs(m, N, K, device, **ASYMMETRIC)
    check_scaled_mm({name: view(tensor) for name, tensor in inputs.items()})


@few_and_many_rows
@pytest.mark.parametrize("has_zero_point", [False, True], ids=["plain", "asymmetric"])
def test_sums_beyond_fp32_cancel_exactly(device, m, has_zero_point):
    """The running sum passes 2^24 and comes back, or the zero point brings it back."""
    rng = torch.Generator().manual_seed(0)
    a, b = (torch.randint(120, 128, shape, generator=rng) for shape in ((m, 4096), (4096, 32)))
    azp = torch.randint(122, 126, (m, 1), generator=rng).int() if has_zero_point else None
    if not has_zero_point:
        b[2048:] *= -1
    expected = (a if azp is None else a - azp) @ b
    assert expected.abs().max() < 2**24 < (a[:, :2048] @ b[:2048]).min()
    assert torch.equal(unscaled_sums(a.to(INT8), b.to(INT8), azp, device).long(), expected)


@pytest.mark.parametrize("m", [4, 130], ids="m={}".format)
@pytest.mark.parametrize("has_zero_point", [False, True], ids=["plain", "asymmetric"])
def test_the_longest_sums_of_the_largest_values(device, m, has_zero_point):
    """They just fit in int32. With the farthest zero point, the corrected sums do not."""
    k = 131071
    by_row = torch.tensor([-128, 127]).repeat(m // 2)[:, None]
    by_column = torch.tensor([-128, 127]).repeat(4)[None]
    azp = (-1 - by_row).int() if has_zero_point else None
    out = unscaled_sums(by_row.to(INT8).repeat(1, k), by_column.to(INT8).repeat(k, 1), azp, device)
    expected = (by_row if azp is None else by_row - azp) * by_column * k
    torch.testing.assert_close(out.double(), expected.double(), rtol=2**-23, atol=0)


def test_opcheck(device):
    assert_passes_opcheck(torch.ops.cutlass_ops.scaled_mm.default, int8_inputs(7, N, K, device, **ASYMMETRIC))


@pytest.mark.gpu
@few_and_many_rows
@pytest.mark.parametrize("family", [FAMILY, "reference"])
def test_a_graph_sees_new_values(cuda, m, family, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", family)
    check_scaled_mm(int8_inputs(m, N, K, cuda, **ASYMMETRIC))
    assert_replays_follow(cutlass_ops.scaled_mm, lambda seed: int8_inputs(m, N, K, cuda, seed=seed, **ASYMMETRIC))


@pytest.mark.parametrize(
    "error, change, cause",
    [
        (TypeError, dict(a=blank(torch.uint8, 4, 256)), "int8"),
        (TypeError, dict(b=blank(E4M3, 256, 8)), "int8"),
        (ValueError, dict(a=blank(INT8, 4, 131072), b=blank(INT8, 131072, 8)), "at most 131071"),
        (ValueError, dict(fast_accum=True), "int8"),
        (ValueError, dict(scale_a=blank(FP32, 4, 2), scale_b=blank(FP32, 2, 1)), "blockwise scales need FP8"),
        (ValueError, dict(azp=None), "azp_adj"),
        (ValueError, dict(azp_adj=None), "azp"),
        (TypeError, dict(azp=3), "tensor"),
        (TypeError, dict(azp=blank(INT8, 4, 1)), "int32"),
        (ValueError, dict(azp=blank(INT32, 4)), "[M, 1]"),
        (ValueError, dict(azp=blank(INT32, 4, 1).to("meta")), "cpu"),
        (TypeError, dict(azp_adj=blank(torch.int64, 1, 8)), "int32"),
        (ValueError, dict(azp_adj=blank(INT32, 8, 1)), "[1, N]"),
        (ValueError, dict(azp_adj=blank(INT32, 1, 8).to("meta")), "cpu"),
    ],
    ids=lambda value: value.__name__ if isinstance(value, type) else case_name(value),
)
def test_bad_input(error, change, cause):
    inputs = int8_inputs(4, 8, 256, "cpu", azp="row") | change
    assert_refused(cutlass_ops.scaled_mm, inputs, next(iter(change)), error, cause)
