"""The sizes at which Hopper's large matmuls are left to stock."""

import pytest
import torch

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import named_target


def stays(op, **problem):
    return bool(dispatch.ask(op, named_target("sm90"), "loses_to_stock", problem))


@pytest.mark.parametrize(
    ("m", "n", "k", "expected"),
    [(3000, 3584, 18944, False), (5000, 37888, 3584, False), (8192, 4096, 14336, True), (3000, 51200, 5120, True)],
)
def test_rowwise_fp8(m, n, k, expected):
    assert stays("scaled_mm", m=m, n=n, k=k, dtype=torch.float8_e4m3fn, rowwise=True) == expected


def test_a_very_long_k_with_fast_accumulation():
    sizes = dict(n=5120, k=32768, dtype=torch.float8_e4m3fn, rowwise=True)
    cases = (700, True), (700, False), (3000, True)
    assert [stays("scaled_mm", m=m, fast_accum=fast, **sizes) for m, fast in cases] == [True, False, False]


def test_tensorwise_fp8():
    assert [stays("scaled_mm", m=m, n=8192, k=8192, dtype=torch.float8_e4m3fn) for m in (1024, 4096)] == [False, True]


def test_many_rows_are_taken_where_stock_would_scale_them_in_another_pass():
    sizes = dict(m=14336, n=4096, dtype=torch.float8_e4m3fn)
    cases = (2048, True), (2048, False), (16384, True)
    assert [stays("scaled_mm", k=k, has_scales=after, **sizes) for k, after in cases] == [False, True, True]


@pytest.mark.parametrize(
    ("m", "n", "expected"), [(256, 4096, False), (700, 14336, True), (4096, 5120, True), (4096, 6144, False)]
)
def test_blockwise_fp8(m, n, expected):
    assert stays("scaled_mm", m=m, n=n, k=4096, dtype=torch.float8_e4m3fn, blockwise=True) == expected


@pytest.mark.parametrize(
    ("m", "k", "step", "expected"),
    [
        (3000, 3072, None, True),
        (3000, 4096, "has_activation", False),
        (3000, 8192, "has_activation", True),
        (700, 4096, "has_activation", True),
        (1100, 3072, "has_residual", False),
        (1100, 4096, "has_residual", True),
    ],
)
def test_bf16_is_taken_where_its_epilogue_pays(m, k, step, expected):
    assert stays("mm", m=m, n=4096, k=k, **({step: True} if step else {})) == expected
