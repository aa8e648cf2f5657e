"""The sizes at which Hopper's FP8 matmul is left to stock."""

import pytest
import torch

from cutlass_ops.kernels.runtime import dispatch
from cutlass_ops.kernels.runtime.target import named_target


@pytest.mark.parametrize(
    ("m", "n", "k", "stays"),
    [
        (3000, 3584, 18944, True),
        (8192, 4096, 14336, True),
        (2048, 3584, 18944, False),
        (3000, 4096, 14336, False),
        (1, 3584, 18944, False),
    ],
)
def test_rowwise_fp8(m, n, k, stays):
    problem = dict(m=m, n=n, k=k, dtype=torch.float8_e4m3fn)
    assert bool(dispatch.ask("scaled_mm", named_target("sm90"), "loses_to_stock", problem)) == stays
