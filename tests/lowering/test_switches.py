"""Each fusion can be turned off by itself, and each asks its kernel whether stock is faster."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from tests.lowering.helpers import (
    BF16,
    E4M3,
    half,
    linear,
    matmul_inputs,
    quantize_rows,
    rms_norm,
    run_pass,
    worst_row_error,
)


def block(x, weight, ws, scale_w, head):
    def project(x, w):
        q, scale = quantize_rows(x)
        return linear(q, w, scale, scale_w, BF16)

    normed = rms_norm(x, weight)
    mixed = project(normed, ws[0]).sin() + project(normed, ws[1]).cos()
    return rms_norm(F.silu(project(mixed, ws[2])) * project(mixed, ws[3]), weight) @ head


def inputs():
    return half(8, 64), half(64), [matmul_inputs(n=64)[1] for _ in range(4)], torch.full((64, 1), 0.03), half(64, 16)


CALLS = {
    "": "quantize merged_mm dual_mm rms_norm mm",
    "mm": "quantize merged_mm dual_mm",
    "dual_mm": "quantize merged_mm scaled_mm scaled_mm mm",
    "merged_mm": "quantize scaled_mm scaled_mm dual_mm rms_norm mm",
    "quantize": "merged_mm dual_mm rms_norm mm",
    "norm": "merged_mm dual_mm mm",
    "shared_inputs, quantize": "scaled_mm scaled_mm scaled_mm scaled_mm mm",
}


@pytest.mark.parametrize("names", CALLS)
def test_switch(names, monkeypatch):
    args = inputs()
    fused, _ = run_pass(block, *args)
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", names)

    result, report = run_pass(block, *args)

    assert [call.op for call in report.rewrites] == CALLS[names].split()
    assert not names or f"CUTLASS_OPS_DISABLE names {names.split()[-1]}" in str(report)
    assert worst_row_error(result, fused) < torch.finfo(E4M3).eps


def test_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "mm,dual")

    with pytest.raises(Exception, match="CUTLASS_OPS_DISABLE names 'dual'; each name must be one of"):
        run_pass(block, *inputs())


@pytest.fixture
def kernels(default_route, monkeypatch):
    """Stand-ins that note what they are asked, and lose to stock if their op is in `losers`."""
    kernels = SimpleNamespace(asked={}, losers=())

    def kernel_module(op, target):
        def loses_to_stock(target, **problem):
            kernels.asked.setdefault(op, problem)
            return f"{op} is slower" if op in kernels.losers else None

        return SimpleNamespace(loses_to_stock=loses_to_stock, describe=lambda target, **problem: "stand-in")

    monkeypatch.setattr(dispatch, "why_no_kernel", lambda op, target: None)
    monkeypatch.setattr(dispatch, "kernel_module", kernel_module)
    return kernels


def test_each_kernel_is_asked(kernels):
    cutlass_ops.explain(block, *inputs(), target="sm90")

    del kernels.asked["scaled_mm"]
    assert kernels.asked == {
        "mm": dict(op="mm", m=8, n=16, k=64, dtype=BF16, has_activation=False, has_residual=False),
        "dual_mm": dict(op="dual_mm", m=8, n=64, k=64, dtype=E4M3, fast_accum=False),
        "merged_mm": dict(op="merged_mm", m=8, ns=(64, 64), k=64, dtype=E4M3, fast_accum=False),
        "quantize": dict(m=8, k=64, granularity="row", norm=True),
        "rms_norm": dict(m=8, k=64),
    }


def test_what_loses_is_not_fused(kernels):
    kernels.losers = ("dual_mm", "merged_mm", "quantize")

    report = cutlass_ops.explain(block, *inputs(), target="sm90")

    assert [call.op for call in report.rewrites] == ["scaled_mm"] * 4 + ["mm"]
    assert {f"{op} is slower" for op in kernels.losers} <= {call.reason for call in report.unfused}


def test_fusions_take_matmuls_that_alone_would_stay_stock(kernels):
    def layer(x, weight, ws, bias):
        x = rms_norm(x, weight)
        x = F.linear(x, ws[0], bias).sin() * F.linear(x, ws[1])
        return F.gelu(F.linear(x, ws[2], bias)) * F.linear(x, ws[3])

    kernels.losers = ("mm", "rms_norm")

    report = cutlass_ops.explain(
        layer, half(2, 4, 32), half(32), [half(32, 32) for _ in range(4)], half(32), target="sm90"
    )

    assert [(call.op, call.replaces) for call in report.rewrites] == [
        ("merged_mm", "aten.addmm"),
        ("dual_mm", "aten.addmm"),
    ]
    assert not report.skipped
    assert [call.reason for call in report.unfused] == ["rms_norm is slower"]
