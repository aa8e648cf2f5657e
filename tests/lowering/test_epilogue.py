"""What is folded into a matmul, and the graphs that look alike and must not be."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    assert_close_fp32,
    assert_rounded_once,
    compile_and_run,
    eager,
    kernel_calls,
    linear,
    matmul_inputs,
    wrapper_lines,
)

SIZE = 16  # M = N, so that a row and a column can be mistaken for each other.


def spelled_out_gelu(y, cubic=0.044715):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (y + cubic * torch.pow(y, 3.0))))


def in_3d(y):
    return y.view(2, SIZE // 2, SIZE)


# What follows the product y, with what must be folded in.
FOLDED = {
    "row scale": (lambda y, t: y * t.row, ["row scale"]),
    "column scale": (lambda y, t: t.column * y, ["column scale"]),
    "one scale": (lambda y, t: y * t.one, ["scale"]),
    "outer product": (lambda y, t: y * (t.row * t.column), ["row scale", "column scale"]),
    "torch.outer": (lambda y, t: y * torch.outer(t.row[:, 0], t.column), ["row scale", "column scale"]),
    "bias": (lambda y, t: t.column + y, ["bias"]),
    "bf16 bias": (lambda y, t: y + t.half_column, ["bias"]),
    "relu": (lambda y, t: F.relu(y), ["relu"]),
    "silu": (lambda y, t: F.silu(y), ["silu"]),
    "silu spelled out": (lambda y, t: torch.sigmoid(y) * y, ["silu"]),
    "gelu": (lambda y, t: F.gelu(y), ["gelu"]),
    "gelu_tanh": (lambda y, t: F.gelu(y, approximate="tanh"), ["gelu_tanh"]),
    "gelu_tanh spelled out": (lambda y, t: spelled_out_gelu(y), ["gelu_tanh"]),
    "residual": (lambda y, t: t.full + y, ["residual"]),
    "transposed residual": (lambda y, t: y + t.full.t(), ["residual"]),
    "a value a row is no bias": (lambda y, t: y + t.row, ["residual"]),
    "bias after the activation": (lambda y, t: F.relu(y) + t.column, ["relu", "residual"]),
    "bias after the residual": (lambda y, t: y + t.full + t.column, ["residual", "bias"]),
    "all, through a reshape": (
        lambda y, t: F.gelu(in_3d(y) * t.row.view(2, -1, 1) * t.column + t.column) + in_3d(t.full),
        ["row scale", "column scale", "bias", "gelu", "residual"],
    ),
}

LOOK_ALIKES = {
    "product used twice": (lambda y, t: (y + t.column, y), []),
    "added to itself": (lambda y, t: y + y, []),
    "step of the activation used twice": (lambda y, t: (y * (gate := torch.sigmoid(y)), gate), []),
    "gate of another tensor": (lambda y, t: y * torch.sigmoid(t.full), []),
    "quick gelu": (lambda y, t: y * torch.sigmoid(1.702 * y), []),
    "gelu with another constant": (lambda y, t: spelled_out_gelu(y, cubic=0.0447), []),
    "scaled addend": (lambda y, t: torch.add(y, t.full, alpha=2), []),
    "subtracted": (lambda y, t: t.full - y, []),
    "elementwise scale": (lambda y, t: y * t.full, []),
    "outer sum": (lambda y, t: y * (t.row + t.column), []),
    "integer scale": (lambda y, t: y * t.integers, []),
    "float64 bias": (lambda y, t: y + t.column.double(), []),
    "transposed first": (lambda y, t: y.t() + t.column, []),
    "columns regrouped": (lambda y, t: y.view(2 * SIZE, SIZE // 2) + t.column[: SIZE // 2], []),
    "addend for some of the rows": (lambda y, t: in_3d(y) + t.full[: SIZE // 2], []),
    "addend that enlarges": (lambda y, t: y + t.full.view(SIZE, 1, SIZE), []),
    "result takes the addend's layout": (lambda y, t: t.full.t() + y, []),
    "through integers": (lambda y, t: (y * t.one).round().int().float() + t.column, ["scale"]),
    "scale after the bias": (lambda y, t: (y + t.column) * t.row, ["bias"]),
    "scale after the activation": (lambda y, t: F.silu(y) * t.row, ["silu"]),
    "activation after the residual": (lambda y, t: F.relu(y + t.full), ["residual"]),
    "two activations": (lambda y, t: F.relu(F.silu(y)), ["silu"]),
    "two residuals": (lambda y, t: y + t.full + t.full, ["residual"]),
}


def operands(m=SIZE):
    return SimpleNamespace(
        one=torch.tensor(0.7),
        row=torch.randn(m, 1),
        column=torch.randn(SIZE),
        half_column=torch.randn(SIZE, dtype=BF16),
        integers=torch.arange(SIZE),
        full=torch.randn(m, SIZE),
    )


def check(tail, folded, m=SIZE):
    args, extras = matmul_inputs(m=m, n=SIZE), operands(m)

    def layer(args, extras):
        return tail(linear(*args), extras)

    result, report = compile_and_run(layer, args, extras)

    (call,) = report.rewrites
    assert list(call.folded) == folded
    torch.testing.assert_close(result, eager(layer, args, extras), rtol=1e-5, atol=1e-5, check_stride=m > 1)


@pytest.mark.parametrize("name", FOLDED)
def test_folded(name):
    check(*FOLDED[name])


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike(name):
    check(*LOOK_ALIKES[name])


ONE_ROW = {
    "residual": (lambda y, t: y + t.full, ["residual"]),
    "bias of the same shape": (lambda y, t: F.relu(y + t.full), ["bias", "relu"]),
    "column scale of the same shape": (lambda y, t: y * t.full, ["column scale"]),
    "gate is no column scale": (lambda y, t: y * F.silu(t.full + t.column), []),
}


@pytest.mark.parametrize("name", ONE_ROW)
def test_one_row(name):
    check(*ONE_ROW[name], m=1)


def test_through_casts_is_one_call_and_one_rounding():
    def layer(args, bias, residual, dtype):
        return F.silu(in_3d(linear(*args, dtype)) + bias) + residual

    args = matmul_inputs(m=SIZE, n=SIZE)
    bias, residual = torch.randn(SIZE, dtype=BF16), in_3d(torch.randn(SIZE, SIZE, dtype=BF16))

    result, report = compile_and_run(layer, args, bias, residual, BF16)

    assert result.dtype == BF16
    assert not any("cpp_fused" in line for line in wrapper_lines(report))
    assert_rounded_once(result, eager(layer, args, bias, residual, torch.float64))


def test_unit_scales_give_way_to_the_folded_ones():
    def layer(x, w, scale_x, scale_w):
        one = torch.ones(())
        return linear(x, w, one, one) * (scale_x * scale_w.t())

    args = matmul_inputs()
    result, report = compile_and_run(layer, *args)

    assert not any("cpp_fused" in line for line in wrapper_lines(report))
    assert_close_fp32(result, eager(linear, *args))


def test_widening_cast_is_left_to_its_reader():
    report = cutlass_ops.explain(lambda *args: linear(*args, BF16).float().sum(), *matmul_inputs())

    assert "out_dtype = torch.bfloat16" in report.after


def test_sum_of_two_matmuls():
    def layer(first, second):
        return F.relu(linear(*first)) + F.silu(linear(*second))

    args = matmul_inputs(), matmul_inputs()
    result, report = compile_and_run(layer, *args)

    assert [call.folded for call in report.rewrites] == [("silu",), ("relu", "residual")]
    assert_close_fp32(result, eager(layer, *args))


def test_residual_updated_in_place():
    def layer(args, stream):
        stream += linear(*args)

    args, stream = matmul_inputs(), torch.randn(8, 32)
    expected = stream + eager(linear, *args)
    _, report = compile_and_run(layer, args, stream)

    assert report.rewrites[0].folded == ("residual",)
    assert_close_fp32(stream, expected)


def test_emulate_precision_casts_keeps_every_rounding():
    with torch._inductor.config.patch(emulate_precision_casts=True):
        report = cutlass_ops.explain(lambda *args: F.silu(linear(*args, BF16)), *matmul_inputs())

    assert report.rewrites[0].folded == ()
    assert "activation=" not in kernel_calls(report)[0]


def test_matmul_is_not_moved_past_the_freeing_of_its_weight():
    def layer(x, w, scale_x, scale_w, bias):
        product = linear(x, w, scale_x, scale_w)
        return product + bias

    def free_weight_after_matmul(graph):
        (matmul,) = graph.find_nodes(op="call_function", target=torch.ops.aten._scaled_mm.default)
        with graph.inserting_after(matmul):
            graph.call_function(torch.ops.inductor.resize_storage_bytes_.default, (matmul.args[1].args[0], 0))

    args = (*matmul_inputs(), torch.randn(32))
    expected = eager(layer, *args)
    result, report = compile_and_run(layer, *args, options={"post_grad_custom_post_pass": free_weight_after_matmul})

    assert report.rewrites[0].folded == ()
    assert_close_fp32(result, expected)
