"""Gated MLPs, and the graphs that look alike and must not match."""

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.helpers import (
    BF16,
    allocations,
    assert_rounded_once,
    compile_and_run,
    half,
    in_float64,
    kernel_calls,
    linear,
    matmul_inputs,
    routed,
    run_pass,
    why_unfused,
)

N = 16


def projection(kind, m=N):
    """A function from the rows of a `[4 * N, K]` weight to their product with one input, and its arguments."""
    bias = half(4 * N)
    if kind == "fp8":

        def project(rows, biased, x, w, scale_x, scale_w, bias):
            return linear(x, w[rows], scale_x, scale_w[rows], BF16, bias=bias[rows] if biased else None)

        return project, (*matmul_inputs(m=m, n=4 * N), bias)

    def project(rows, biased, x, w, bias):
        return F.linear(x, w[rows], bias[rows] if biased else None)

    dtype = getattr(torch, kind)
    return project, (half(m, 64, dtype=dtype), half(4 * N, 64, dtype=dtype), bias.to(dtype))


def layer_of(formula, project):
    def layer(*args):
        return formula(lambda start, end, biased=False: project(slice(start * N, end * N), biased, *args))

    return layer


def gated(gate, up):
    return F.silu(gate) * up


def in_3d(y):
    return y.view(2, y.shape[0] // 2, -1)


# `p(i, j)` is the product with the weight's rows from `i * N` to `j * N`.
FUSED = {
    "swiglu": (lambda p: gated(p(0, 1), p(1, 2)), ("silu", "gate")),
    "up first": (lambda p: p(1, 2) * F.gelu(p(0, 1)), ("gelu", "gate")),
    "biases, in 3D": (
        lambda p: F.gelu(in_3d(p(0, 1, True)), approximate="tanh") * in_3d(p(1, 2, True)),
        ("bias", "gelu_tanh", "gate"),
    ),
    "one bias": (lambda p: gated(p(0, 1), p(1, 2, True)), ("bias", "silu", "gate")),
    "in float32": (lambda p: gated((y := p(0, 1)).float(), p(1, 2).float()).to(y.dtype), ("silu", "gate")),
    "chunk": (lambda p: gated(*in_3d(p(0, 2, True)).chunk(2, -1)), ("bias", "silu", "gate", "split")),
    "split, gate last": (lambda p: gated(*p(0, 2).split([N, N], 1)[::-1]), ("silu", "gate", "split")),
    "slices": (lambda p: gated((y := in_3d(p(0, 2)))[..., :-N], y[..., N:]), ("silu", "gate", "split")),
}

LOOK_ALIKES = {
    "gate used twice": lambda p: gated(y := p(0, 1), p(1, 2)) + y,
    "up used twice": lambda p: gated(p(0, 1), y := p(1, 2)) + y,
    "activation used twice": lambda p: (y := F.silu(p(0, 1))) * p(1, 2) + y,
    "both activated": lambda p: gated(p(0, 1), F.relu(p(1, 2))),
    "neither activated": lambda p: p(0, 1) * p(1, 2),
    "another activation": lambda p: torch.tanh(p(0, 1)) * p(1, 2),
    "a sum": lambda p: F.silu(p(0, 1)) + p(1, 2),
    "up transposed": lambda p: gated(p(0, 1), p(1, 2).t()),
    "rows broadcast": lambda p: gated(p(0, 1)[:, None], p(1, 2)[None]),
    "halves of the rows": lambda p: gated(*p(0, 2).chunk(2, 0)),
    "interleaved": lambda p: gated((y := p(0, 2))[:, ::2], y[:, 1::2]),
    "overlapping slices": lambda p: gated((y := p(0, 2))[:, :N], y[:, 1 : N + 1]),
    "two of three parts": lambda p: gated(*p(0, 3).chunk(3, -1)[:2]),
    "halves of each head": lambda p: gated(*p(0, 2).view(N, 2, N).chunk(2, -1)),
    "activated before the split": lambda p: torch.mul(*F.silu(p(0, 2)).chunk(2, -1)),
}


@pytest.mark.parametrize("kind", ["fp8", "bfloat16", "bfloat16, with mm left to stock"])
@pytest.mark.parametrize("name", FUSED)
def test_fused(name, kind, monkeypatch):
    kind, _, is_stock = kind.partition(",")
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "mm" if is_stock else "")
    (formula, folded), (project, args) = FUSED[name], projection(kind)
    layer = layer_of(formula, project)

    result, report = run_pass(layer, *args)

    assert routed(report) == [("dual_mm", *folded)]
    assert_rounded_once(result, in_float64(layer, *args))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike(name):
    project, args = projection("float16")
    layer = layer_of(LOOK_ALIKES[name], project)

    result, report = run_pass(layer, *args)

    assert "dual_mm" not in [call.op for call in report.rewrites]
    torch.testing.assert_close(result, layer(*args), rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("kind", ["fp8", "float16"])
@pytest.mark.parametrize("name", ["one bias", "split, gate last"])
def test_one_row_is_one_call_with_no_copy(name, kind):
    project, args = projection(kind, m=1)
    layer = layer_of(FUSED[name][0], project)

    result, report = compile_and_run(layer, *args)

    assert (len(kernel_calls(report)), allocations(report)) == (1, [f"(1, {N})"])
    assert_rounded_once(result, in_float64(layer, *args))


def test_other_inputs_scales_or_modes_do_not_match():
    def layers(x, w, scale_x, scale_w, other_x, other_scale):
        ups = (
            linear(other_x, w, scale_x, scale_w),
            linear(x, w, other_scale, scale_w),
            linear(x, w, scale_x, scale_w, use_fast_accum=True),
        )
        return [gated(linear(x, w[:], scale_x, scale_w * (2 + index)), up) for index, up in enumerate(ups)]

    other_x, _, other_scale, _ = matmul_inputs()
    _, report = run_pass(layers, *matmul_inputs(), other_x, other_scale)

    assert [call.op for call in report.rewrites] == ["scaled_mm"] * 6


@pytest.mark.parametrize("name", ["biases, in 3D", "chunk"])
def test_one_graph_serves_every_number_of_rows(name):
    project, (x, *weights) = projection("bfloat16")
    layer = layer_of(FUSED[name][0], project)
    torch._dynamo.mark_dynamic(x, 0)

    _, report = compile_and_run(layer, x, *weights)
    x = half(6, 64)
    result, later = compile_and_run(layer, x, *weights)

    assert ([call.op for call in report.rewrites], later.graphs) == (["dual_mm"], 0)
    assert_rounded_once(result, in_float64(layer, x, *weights))


def test_training_keeps_both_products():
    x, gate, up = (half(N, 64).requires_grad_() for _ in range(3))

    _, report = run_pass(lambda x, gate, up: gated(x @ gate.t(), x @ up.t()), x, gate, up)

    assert routed(report) == [("mm",), ("mm",)]
    assert "saved for the backward pass" in why_unfused(report, "merged_mm")


@torch._inductor.config.patch(emulate_precision_casts=True)
def test_emulate_precision_casts_keeps_both_products():
    project, args = projection("bfloat16")

    _, report = run_pass(layer_of(FUSED["swiglu"][0], project), *args)

    assert "emulate_precision_casts" in why_unfused(report, "dual_mm")
