"""Matmuls that share an input, or that each compute the same one."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    E4M3,
    allocations,
    assert_rounded_once,
    compile_and_run,
    eager,
    half,
    in_float64,
    kernel_calls,
    linear,
    matmul_inputs,
    quantize_rows,
    routed,
    run_pass,
    why_unfused,
)

F16 = torch.float16


def half_projections(x, ws, bias):
    return [-F.linear(x, w, bias if len(w) == len(bias) else None) for w in ws]


def test_half_with_one_bias_and_any_number_of_rows():
    x, ws, bias = half(2, 3, 64), [half(n, 64) for n in (32, 8, 16)], half(8)
    torch._dynamo.mark_dynamic(x, 1)

    _, report = compile_and_run(half_projections, x, ws, bias)
    x = half(2, 5, 64)
    results, later = compile_and_run(half_projections, x, ws, bias)

    assert (routed(report), later.graphs) == ([("merged_mm", "3 matmuls", "bias")], 0)
    assert [report.rewrites[0].shapes[f"bs.{index}"] for index in range(3)] == [(64, 32), (64, 8), (64, 16)]
    assert kernel_calls(report)[0].count("reinterpret_tensor(arg") == 4
    assert len(allocations(report)) == 4
    for result, exact in zip(results, in_float64(half_projections, x, ws, bias), strict=True):
        assert result.is_contiguous()
        assert_rounded_once(result, exact)


def test_fp8_with_scales_of_both_kinds():
    def layer(x, w, scale_x, scale_w, bias):
        one = scale_w[:1].expand(16, 1).contiguous()
        return linear(x, w, scale_x, scale_w, BF16).neg(), linear(x, w[:16], scale_x, one, BF16, bias=bias).abs()

    args = (*matmul_inputs(), half(16))
    results, report = compile_and_run(layer, *args)

    assert routed(report) == [("merged_mm", "2 matmuls", "bias")]
    for result, exact in zip(results, in_float64(layer, *args), strict=True):
        assert_rounded_once(result, exact)


# Of an input and three square weights, with why they stay apart.
APART = {
    "outputs": (lambda x, u, v, w: (x @ u, (x @ v).t()), "output of the graph"),
    "weight from a sibling": (lambda x, u, v, w: -(x @ (x @ u).t().contiguous()), "computed after"),
    "bias from a sibling": (lambda x, u, v, w: F.linear(x, v.t(), (x @ u)[0]).flip(0), "computed after"),
    "strides are read": (lambda x, u, v, w: (x @ u).as_strided((16, 16), (1, 16)) * (x @ v), "strides"),
    "layouts differ": (lambda x, u, v, w: (x @ u) * (x @ v.t()), "layout"),
    "odd width": (lambda x, u, v, w: (x @ u[:, :5]) * (x @ v[:, :5]), "multiple of 16 bytes"),
    "far apart": (lambda x, u, v, w: ((x @ u).sin() @ w).sin() * (x @ v), "other kernels run between"),
    "another input": (lambda x, u, v, w: (x @ u) * (x.t() @ v), ""),
    "input written between": (lambda x, u, v, w: (x @ u) * (x.mul_(2) @ v), ""),
}


@pytest.mark.parametrize("name", APART)
def test_apart(name):
    (layer, reason), args = APART[name], [half(16, 16, dtype=F16) for _ in range(4)]
    expected = layer(*(x.clone() for x in args))

    result, report = run_pass(layer, *args)

    assert {call.op for call in report.rewrites} == {"mm"}
    assert reason in why_unfused(report, "merged_mm")
    torch.testing.assert_close(result, expected, rtol=4e-3, atol=4e-3, check_stride=True)


def test_the_others_merge_without_the_one_that_is_returned():
    def layer(x, u, v, w):
        return (x @ u) * (x @ v), x @ w

    args = [half(16, 16) for _ in range(4)]
    results, report = run_pass(layer, *args)

    assert routed(report) == [("merged_mm", "2 matmuls"), ("mm",)]
    torch.testing.assert_close(results, layer(*args), check_stride=True)


def test_large_output_stays():
    with torch.device("meta"):
        report = cutlass_ops.explain(
            half_projections, half(4096, 64), [half(4096, 64) for _ in range(2)], half(1), target="sm90"
        )

    assert "MiB" in why_unfused(report, "merged_mm")


def test_weight_that_is_freed_is_not_read_later():
    def free_first_weight(graph):
        first = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)[0]
        with graph.inserting_after(first):
            graph.call_function(torch.ops.inductor.resize_storage_bytes_.default, (first.args[1], 0))

    def layer(x, u, v):
        return F.silu(x @ u) * (x @ v)

    args = [half(16, 16, dtype=F16) for _ in range(3)]
    expected = layer(*args)
    with torch._inductor.config.patch(post_grad_custom_post_pass=free_first_weight):
        result, report = run_pass(layer, *args)

    assert "is written" in why_unfused(report, "dual_mm")
    torch.testing.assert_close(result, expected, rtol=4e-3, atol=4e-3)


# How each of two matmuls comes by its input, with whether they may share it.
INPUTS = {
    "the same": (lambda x, index: quantize_rows(x * 2), True),
    "another constant": (lambda x, index: quantize_rows(x * (2 + index)), False),
    "another dimension": (lambda x, index: quantize_rows(x - x.amax(index, keepdim=True) / 2), False),
    "another format": (lambda x, index: quantize_rows(x * 2, (E4M3, torch.float8_e5m2)[index]), False),
    "random": (lambda x, index: quantize_rows(x + torch.rand_like(x) * 1e-20), False),
}


@pytest.mark.parametrize("name", INPUTS)
def test_shared_input(name):
    make_input, is_shared = INPUTS[name]

    def layer(x, w, scale_w):
        inputs = (make_input(x, index) for index in range(2))
        first, second = (linear(q, w, scale, scale_w) for q, scale in inputs)
        return first * second

    _, w, _, scale_w = matmul_inputs()
    x = torch.randn(8, 64)
    result, report = run_pass(layer, x, w, scale_w)

    assert (routed(report) == [("merged_mm", "2 matmuls", "shared input")]) == is_shared
    assert report.after.count("aten.abs.default") == (1 if is_shared else 2)
    torch.testing.assert_close(result, eager(layer, x, w, scale_w), rtol=1e-4, atol=1e-3)


def test_outputs_that_are_equal_stay_two_tensors():
    def layer(x, u, v):
        first, second = x * 2, x * 2
        return (first @ u) * (second @ v), first, second

    (_, first, second), report = run_pass(layer, *(half(16, 16) for _ in range(3)))

    assert routed(report) == [("merged_mm", "2 matmuls", "shared input")]
    assert first.data_ptr() != second.data_ptr()
