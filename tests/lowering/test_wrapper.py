"""The code that Inductor generates for our ops, routed or called by hand."""

import re

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    E4M3,
    KERNEL_CALL,
    allocations,
    assert_close_fp32,
    compile_and_run,
    eager,
    fp8,
    half,
    kernel_calls,
    linear,
    matmul_inputs,
    wrapper_lines,
)


def strides_of(name, call):
    return re.search(rf"\b{name}=reinterpret_tensor\(\w+, \(.*?\), (\(.*?\))", call)[1]


def test_weight_is_read_where_it_is_and_the_output_is_planned():
    _, report = compile_and_run(linear, *matmul_inputs())

    (call,) = kernel_calls(report)
    assert re.search(r"b=reinterpret_tensor\(arg\d+_1, \(64, 32\), \(1, 64\), 0\)", call)
    assert call.endswith("out=buf0)")
    assert allocations(report) == ["(8, 32)"]


def test_slices_in_the_fast_layout_are_not_copied():
    def layer(x, w, scale_x, scale_w):
        return linear(x[:, 16:48], w[16:, 32:], scale_x, scale_w[16:])

    args = matmul_inputs()
    result, report = compile_and_run(layer, *args)

    assert allocations(report) == ["(8, 16)"]
    assert_close_fp32(result, eager(layer, *args))


def test_computed_operands_arrive_in_the_fast_layout():
    def layer(x, w, scale):
        a, b = x.t().to(E4M3).contiguous(), w.to(E4M3).t().contiguous().t()
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)

    args = torch.randn(64, 16), torch.randn(64, 32), torch.tensor(0.5)
    result, report = compile_and_run(layer, *args)

    (call,) = kernel_calls(report)
    assert strides_of("b", call) == "(1, 64)"
    assert any(re.search(r"\(\(16, 64\), \(64, 1\), torch.float8", line) for line in wrapper_lines(report))
    assert_close_fp32(result, eager(layer, *args))


def test_buffers_are_reused():
    def layers(args, stream):
        for activation in (F.relu, F.silu, F.gelu, torch.positive):
            stream = stream + activation(linear(*args))
        return stream

    args = matmul_inputs(), torch.randn(8, 32)
    result, report = compile_and_run(layers, *args)

    assert (len(kernel_calls(report)), len(allocations(report))) == (4, 2)
    assert_close_fp32(result, eager(layers, *args))


def test_scaled_mm_by_hand():
    def layer(x, w, scale_x, scale_w, bias, residual, out_scale):
        return cutlass_ops.scaled_mm(
            x, w.t(), scale_x, scale_w.t(), bias=bias, activation="gelu", residual=residual, out_dtype=E4M3,
            out_scale=out_scale, fast_accum=True,
        )  # fmt: skip

    args = (*matmul_inputs(), torch.randn(32), torch.randn(8, 32), torch.tensor(0.1))
    result, report = compile_and_run(layer, *args)

    (call,) = report.rewrites
    assert (call.op, call.replaces, call.kernel) == ("scaled_mm", None, "reference")
    assert "fast_accum=True" in kernel_calls(report)[0]
    assert torch.equal(result.float(), layer(*args).float())


@pytest.mark.parametrize("return_lse", [False, True])
def test_decode_attention_by_hand(return_lse):
    def attend(q, k, v, seqlens, page_table, sinks, window):
        return cutlass_ops.decode_attention(
            q, k, v, seqlens=seqlens, page_table=page_table, scale=0.3, window=window, softcap=5.0, sinks=sinks,
            k_scale=sinks[:2].abs(), num_splits=2, return_lse=return_lse,
        )  # fmt: skip

    q, k, v = torch.randn(2, 4, 1, 16, dtype=BF16), fp8(6, 2, 8, 16), fp8(6, 2, 8, 16)
    args = (q, k, v, torch.tensor([20, 9]), torch.randperm(6).view(2, 3), torch.randn(4))
    compiled = torch.compile(attend, backend="cutlass_ops", fullgraph=True)

    with cutlass_ops.record() as report:
        for window in (3, 5, 11):  # From the second on, it is a symbol.
            torch.testing.assert_close(compiled(*args, window), attend(*args, window), rtol=0, atol=0)

    assert report.graphs == len(report.rewrites) == 2
    assert KERNEL_CALL in report.code and ("more_outs" in report.code) == return_lse


def test_layer_ops_by_hand():
    def layer(x, weight, w, batched, bias):
        normed = cutlass_ops.rms_norm(x, weight)
        q, scale = cutlass_ops.quantize(x, torch.int8, granularity="block", norm_weight=weight, eps=0.1)
        product = cutlass_ops.mm(normed, w.t(), bias=bias, activation="relu")
        siblings = cutlass_ops.merged_mm(normed, [w.t(), w[:8].t()], biases=[None, bias[:8]])
        gated = cutlass_ops.dual_mm(normed, batched, w.t(), bias1=bias, activation="gelu")
        return q, scale, product, siblings, gated

    args = half(4, 32), half(32), half(16, 32), half(3, 32, 16), half(16)
    results, report = compile_and_run(layer, *args)

    assert {(call.op, call.replaces) for call in report.rewrites} == {
        (op, None) for op in ("rms_norm", "quantize", "mm", "merged_mm", "dual_mm")
    }
    assert (len(kernel_calls(report)), len(allocations(report))) == (5, 6)  # `quantize` has two results.
    torch.testing.assert_close(results, layer(*args), rtol=0, atol=0)


def test_int8_scaled_mm_by_hand_keeps_its_zero_point():
    def layer(x, w, scale, azp, azp_adj):
        return cutlass_ops.scaled_mm(x, w.t(), scale, scale, azp=azp, azp_adj=azp_adj)

    x, w = torch.randint(-128, 128, (2, 16, 32), dtype=torch.int8)
    args = x, w, torch.tensor(0.01), torch.randint(1, 9, (16, 1), dtype=torch.int32), w.sum(1)[None].int()

    assert torch.equal(compile_and_run(layer, *args)[0], layer(*args))


def test_a_single_row_has_the_stride_of_a_row():
    report = cutlass_ops.explain(lambda x, w: F.linear(x.sin(), w), half(1, 1, 32), half(16, 32), target="sm90")

    assert strides_of("a", kernel_calls(report)[0]) == "(32, 1)"


def test_cuda_graph_partition_holds_our_calls():
    def layer(args, q, k):
        return linear(*args, BF16).abs(), F.scaled_dot_product_attention(q, k, k)

    q, k = torch.randn(2, 4, 1, 64, dtype=BF16), torch.randn(2, 4, 512, 64, dtype=BF16)
    with torch._inductor.config.patch({"triton.cudagraphs": True, "graph_partition": True}):
        report = cutlass_ops.explain(layer, matmul_inputs(), q, k, target="sm90")

    (partition,) = re.findall(r"^def partition_\d+\(.*?^    return ", report.code, re.S | re.M)
    assert partition.count(KERNEL_CALL) == 2
