"""Which bf16 and fp16 matmuls are routed, and what they take over."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from tests.lowering.helpers import (
    BF16,
    assert_rounded_once,
    compile_and_run,
    half,
    in_float64,
    kernel_calls,
    only_reason,
    routed,
    run_pass,
    wrapper_lines,
)

FOLDED = {
    "plain": (lambda x, w, bias, full: x @ w.t(), ()),
    "linear": (lambda x, w, bias, full: F.linear(x, w, bias), ("bias",)),
    "all, in 3D": (
        lambda x, w, bias, full: F.gelu(F.linear(x.view(2, 8, 32), w, bias)) + full.view(2, 8, 16),
        ("bias", "gelu", "residual"),
    ),
    "addmm of a matrix": (lambda x, w, bias, full: torch.addmm(full, x, w.t()), ("residual",)),
    "addmm of a value a row": (lambda x, w, bias, full: torch.addmm(bias[:, None], x, w.t()), ("residual",)),
    "beta of 0 drops NaN": (lambda x, w, bias, full: torch.addmm(full * torch.nan, x, w.t(), beta=0), ()),
    "through float32": (lambda x, w, bias, full: F.silu((x @ w.t()).float() + bias).to(x.dtype), ("bias", "silu")),
}

NOT_FOLDED = {
    "activation after addmm of a matrix": (lambda x, w, bias, full: torch.addmm(full, x, w.t()).relu(), ("residual",)),
    "scale": (lambda x, w, bias, full: (x @ w.t() * bias).relu(), ()),
    "float32 result": (lambda x, w, bias, full: F.silu((x @ w.t()).float()), ()),
}


def inputs(m=16, dtype=BF16):
    return [half(*shape, dtype=dtype) for shape in [(m, 32), (16, 32), (16,), (m, 16)]]


@pytest.mark.parametrize("name", FOLDED)
def test_folded(name):
    (layer, folded), args = FOLDED[name], inputs()

    result, report = run_pass(layer, *args)

    assert routed(report) == [("mm", *folded)]
    assert_rounded_once(result, in_float64(layer, *args))


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_not_folded(name):
    (layer, folded), args = NOT_FOLDED[name], inputs()

    result, report = run_pass(layer, *args)

    assert routed(report) == [("mm", *folded)]
    torch.testing.assert_close(result, layer(*args))


@pytest.mark.parametrize("factor", [{"alpha": 2}, {"beta": 0.5}], ids=str)
def test_scaled_addmm_stays(factor):
    _, report = run_pass(lambda x, w, bias, full: torch.addmm(full, x, w.t(), **factor), *inputs())

    assert "alpha or beta" in only_reason(report)


def test_float32_stays():
    _, report = run_pass(FOLDED["linear"][0], *inputs(dtype=torch.float32))

    assert "float32" in only_reason(report)


def test_either_layout_is_read_where_it_is():
    def layer(x, w, bias, full):
        return F.linear(x, w, bias).relu() @ full.t() @ w

    args = inputs(dtype=torch.float16)
    result, report = compile_and_run(layer, *args)

    assert routed(report) == [("mm", "bias", "relu"), ("mm",), ("mm",)]
    assert "b=arg" in kernel_calls(report)[-1]
    assert not any("cpp_fused" in line for line in wrapper_lines(report))
    torch.testing.assert_close(result, layer(*args), rtol=1e-3, atol=2e-3)


@torch._inductor.config.patch(coordinate_descent_tuning=True)
def test_one_row_that_inductor_decomposed():
    def layer(x, w, other, full):
        return F.silu(x @ w.t()) * (x @ other.t()) @ full + x[:, :16]

    report = cutlass_ops.explain(layer, half(1, 32), half(16, 32), half(16, 32), half(16, 16), target="sm90")

    assert "aten.mm" not in report.before
    assert routed(report) == [("dual_mm", "silu", "gate"), ("mm", "residual")]
    assert "@triton.jit" not in report.code


SUMS = {
    "a matmul": (lambda a, b: (a.unsqueeze(2) * b.unsqueeze(0)).sum(1), [("mm",)]),
    "over the columns": (lambda a, b: (a.unsqueeze(2) * b.unsqueeze(0)).sum(2), []),
    "elementwise": (lambda a, b: (a.unsqueeze(1) * b.unsqueeze(0)).sum(1), []),
    "broadcast along K": (lambda a, b: (a[:, :1].unsqueeze(2) * b.unsqueeze(0)).sum(1), []),
    "terms used twice": (lambda a, b: (terms := a.unsqueeze(2) * b.unsqueeze(0)).sum(1) + terms.amax(1), []),
}


@pytest.mark.parametrize("name", SUMS)
def test_product_and_sum(name):
    (layer, calls), args = SUMS[name], (half(1, 16), half(16, 16))

    result, report = run_pass(layer, *args)

    assert routed(report) == calls
    torch.testing.assert_close(result, layer(*args), rtol=1e-2, atol=1e-2)


@pytest.fixture
def wins_up_to_8_rows(default_route, monkeypatch):
    kernel = SimpleNamespace(
        describe=lambda target, **problem: "stand-in",
        loses_to_stock=lambda target, m, **problem: "cuBLAS is faster" if m > 8 else None,
    )
    monkeypatch.setattr(dispatch, "why_no_kernel", lambda op, target: None)
    monkeypatch.setattr(dispatch, "kernel_module", lambda op, target: kernel)


def test_those_that_stay_print_as_one_row(wins_up_to_8_rows):
    def layers(xs, w):
        return [x @ w for x in xs]

    report = cutlass_ops.explain(layers, [half(m, 32) for m in (8, 16, 24, 40)], half(32, 16), target="sm90")

    assert (len(report.rewrites), len(report.skipped)) == (1, 3)
    assert str(report).splitlines()[-1].split() == ["3", "cuBLAS", "is", "faster"]


def test_weight_that_would_be_copied_stays(wins_up_to_8_rows):
    report = cutlass_ops.explain(torch.mm, half(8, 32), half(32, 19), target="sm90")

    assert "would be copied" in only_reason(report)
