"""A rewrite must not make Inductor store a weight or a cache that it would otherwise compute as it reads it."""

import pytest
import torch
from torch._inductor import config

import cutlass_ops
from tests.lowering.helpers import BF16, E4M3, allocations, half, only_reason


def widened(weight):
    return (weight.float() * 0.1).to(BF16)


def attend(q, k, v):
    return (q @ widened(k).mT).softmax(-1) @ widened(v)


def experts(x, weights, ids):
    return torch.bmm(x[:, None], widened(weights)[ids])


def fp8(*shape):
    return torch.zeros(shape, dtype=E4M3)


CASES = {
    "an FP8 weight": lambda: (lambda x, w: x @ widened(w).t(), half(1, 512), fp8(512, 512)),
    "an fp32 weight": lambda: (lambda x, w: x @ w.to(BF16).t(), half(1, 512), torch.zeros(512, 512)),
    "a masked weight": lambda: (lambda x, w, keep: x @ (w * keep).t(), half(1, 512), half(512, 512), half(512) > 0),
    "unpacked integers": lambda: (
        lambda x, w, scales: x @ ((w >> 4).to(BF16) * scales).t(),
        *(half(1, 512), torch.zeros(512, 512, dtype=torch.int8), half(512, 1)),
    ),
    "an FP8 cache": lambda: (attend, half(1, 1, 1, 128), fp8(1, 1, 512, 128), fp8(1, 1, 512, 128)),
    "FP8 experts": lambda: (experts, half(2, 512), fp8(8, 512, 512), torch.tensor([1, 5])),
}


@pytest.mark.parametrize("name", CASES)
@config.patch(coordinate_descent_tuning=True)  # torchao turns it on, and a one-row matmul is then Inductor's own
def test_stays_with_inductor(name, default_route):
    report = cutlass_ops.explain(*CASES[name](), target="sm90")

    assert "would have to be stored" in only_reason(report)
    assert not [shape for shape in allocations(report) if shape.endswith(("512, 512)", "512, 128)"))]


def test_a_weight_that_stock_stores_for_its_own_matmul_is_routed(default_route):
    report = cutlass_ops.explain(*CASES["an FP8 weight"](), target="sm90")

    assert [call.op for call in report.rewrites] == ["mm"]
