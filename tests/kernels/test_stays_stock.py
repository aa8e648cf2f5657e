"""The sizes at which Hopper's large matmuls are left to stock."""

import pytest
import torch

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import named_target


def stays(op, **problem):
    return bool(dispatch.ask(op, named_target("sm90"), "loses_to_stock", problem))


@pytest.mark.parametrize(
    ("m", "n", "k", "expected"),
    [(3000, 3584, 18944, False), (5000, 37888, 3584, False), (8192, 4096, 14336, True), (3000, 57344, 8192, True)],
)
def test_rowwise_fp8(m, n, k, expected):
    assert stays("scaled_mm", m=m, n=n, k=k, dtype=torch.float8_e4m3fn) == expected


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
