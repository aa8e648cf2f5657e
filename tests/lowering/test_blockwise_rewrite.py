"""FP8 matmuls with scales for each 1x128 of the activations and each 128x128 of the weight."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    E4M3,
    assert_rounded_once,
    fp8,
    kernel_calls,
    linear,
    only_reason,
    routed,
    run_pass,
    why_unfused,
    worst_row_error,
)
from tests.lowering.quantized_helpers import (
    BF16_EPS,
    ONE_BY_128,
    SQUARE_128,
    GatedMLP,
    block_inputs,
    exact_block_linear,
    quantized,
    relu_layer,
    scales,
)


def linear_v2(x, w, scale_x, scale_w, recipes=(ONE_BY_128, SQUARE_128)):
    return torch.ops.aten._scaled_mm_v2(x, w.t(), [scale_x], recipes[:1], [], [scale_w], recipes[1:], [], None, BF16)


@pytest.mark.parametrize("sizes", [(5, 384, 256), (1, 256, 256), (3, 144, 272), (4, 256, 128), (4, 128, 256)], ids=str)
def test_matmul_is_routed(sizes):
    args, bias, residual = block_inputs(*sizes), torch.randn(sizes[1]), torch.randn(sizes[:2])

    result, report = run_pass(lambda *args: F.silu(linear(*args) + bias) + residual, *args)

    assert routed(report) == [("scaled_mm", "bias", "silu", "residual")]
    assert_rounded_once(result, F.silu(exact_block_linear(*args) + bias) + residual)


@pytest.mark.parametrize("k", [256, 512, 640])
def test_v2_is_routed_without_its_padding(k):
    x, w, scale_x, scale_w = block_inputs(k=k)
    padded = F.pad(scale_w, (0, -scale_w.shape[1] % 4), value=torch.nan).t()

    result, report = run_pass(linear_v2, x, w, scale_x, padded)

    assert [(call.op, call.replaces) for call in report.rewrites] == [("scaled_mm", "aten._scaled_mm_v2")]
    assert_rounded_once(result, exact_block_linear(x, w, scale_x, scale_w))


@pytest.mark.parametrize("shape", [(5, 1), (384,), ()], ids=str)
def test_further_scale_is_not_folded(shape):
    args, scale = block_inputs(), scales(*shape, size=1)

    result, report = run_pass(lambda *args: linear(*args) * scale, *args)

    assert routed(report) == [("scaled_mm",)]
    assert_rounded_once(result, exact_block_linear(*args) * scale)


def test_kernel_is_the_blockwise_one_and_nothing_is_copied(default_route):
    report = cutlass_ops.explain(linear, *block_inputs(), BF16, use_fast_accum=True, target="sm90")

    assert report.rewrites[0].kernel.endswith("_blockwise")
    assert "fast_accum=True" not in kernel_calls(report)[0]
    assert "triton_" not in report.code


@pytest.mark.parametrize("recipes", [(ONE_BY_128, ONE_BY_128), (SQUARE_128, ONE_BY_128)], ids=str)
@pytest.mark.parametrize("version", [1, 2])
def test_other_recipes_stay(version, recipes):
    x, w = fp8(512, 512, device="meta"), fp8(256, 512, device="meta")
    scale_x = torch.ones(4, 512 if recipes[0] == ONE_BY_128 else 4, device="meta").t()
    scale_w = torch.ones(4, 256, device="meta").t()
    layer = linear if version == 1 else lambda *args: linear_v2(*args, recipes)

    report = cutlass_ops.explain(layer, x, w, scale_x, scale_w, target="sm90")

    assert "blocks of 1x128 and 128x128" in only_reason(report)


def test_one_graph_serves_every_size():
    compiled = torch.compile(lambda *args: linear(*args).relu(), backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for sizes in [(5, 384, 256), (40, 640, 512)]:
            args = block_inputs(*sizes)
            assert_rounded_once(compiled(*args), exact_block_linear(*args).relu())

    assert report.graphs == 1
    assert routed(report) == [("scaled_mm", "relu")]


def test_gate_and_up_are_one_call():
    def mlp(project, x, gate, scale_x, scale_gate, up, scale_up):
        return F.silu(project(x, gate, scale_x, scale_gate)) * project(x, up, scale_x, scale_up)

    args = (*block_inputs(), *block_inputs()[1::2])

    result, report = run_pass(mlp, linear, *args)

    assert routed(report) == [("dual_mm", "silu", "gate")]
    assert worst_row_error(result, mlp(exact_block_linear, *args)) < 1e-6


@pytest.mark.parametrize(("n", "k"), [(512, 256), (256, 256), (256, 128), (384, 256)])
def test_halves_of_one_weight(n, k):
    def gated(product):
        gate, up = product.chunk(2, -1)
        return F.silu(gate) * up

    args = block_inputs(n=n, k=k)

    result, report = run_pass(lambda *args: gated(linear(*args)), *args)

    if n % 256:
        assert routed(report) == [("scaled_mm",)] and "inside a block" in why_unfused(report, "dual_mm")
    else:
        assert routed(report) == [("dual_mm", "silu", "gate", "split")]
    assert worst_row_error(result, gated(exact_block_linear(*args))) < 1e-6


def test_blockwise_and_rowwise_are_no_pair():
    """With one block of K, the two kinds have the same scale of `x`."""

    def mlp(x, gate, scale_x, scale_gate, by_row):
        return F.silu(linear(x, gate, scale_x, scale_gate)) * linear(x, gate, scale_x, by_row)

    _, report = run_pass(mlp, *block_inputs(k=128), scales(384, 1))

    assert [call.op for call in report.rewrites] == ["scaled_mm"] * 2


def test_siblings_are_not_merged():
    def both(project, x, w, scale_x, scale_w, other, scale_other):
        return project(x, w, scale_x, scale_w).sin() + project(x, other, scale_x, scale_other).cos()

    args = (*block_inputs(), *block_inputs()[1::2])

    result, report = run_pass(both, linear, *args)

    assert routed(report) == [("scaled_mm",)] * 2 and "blockwise" in why_unfused(report, "merged_mm")
    assert worst_row_error(result, both(exact_block_linear, *args)) < 1e-5


@pytest.fixture(scope="module")
def torchao_matmul():
    """torchao defines its op only where Triton has a GPU. On a CPU it is given the exact product."""
    from torchao.kernel import blockwise_quantization

    with mock.patch("torch.utils._triton.has_triton", return_value=True):
        kernels = blockwise_quantization._build_triton_impls()

    @kernels.gemm.register_kernel("cpu")
    def exact(a, a_s, b, b_s, block_size=128):
        return exact_block_linear(a, b, a_s.view(len(a), -1), b_s).to(BF16)

    with mock.patch.object(blockwise_quantization, "_triton_impls", kernels):
        yield kernels.gemm


@pytest.mark.parametrize(("tokens", "dynamic"), [(1, False), (3, True)])
def test_torchao(torchao_matmul, tokens, dynamic):
    layer, x = quantized(relu_layer(n=384), "blockwise"), torch.randn(tokens, 1, 256, dtype=BF16)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)

    result, report = run_pass(layer, x, dynamic=None)

    assert routed(report) == [("quantize",), ("scaled_mm", "bias", "relu")]
    assert report.rewrites[1].replaces == "ao.blockwise_fp8_gemm"
    assert worst_row_error(result, layer(x)) < torch.finfo(E4M3).eps / 2  # Our scale is not rounded to bf16.


def test_torchao_mlp(torchao_matmul, monkeypatch):
    mlp, x = quantized(GatedMLP(256, 384), "blockwise"), torch.randn(2, 3, 256, dtype=BF16)
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "quantize")

    result, report = run_pass(mlp, x)

    assert routed(report) == [("dual_mm", "shared input", "silu", "gate"), ("scaled_mm", "residual")]
    assert worst_row_error(result, mlp(x)) < BF16_EPS


def test_torchao_with_other_blocks_stays(torchao_matmul):
    args = [x.to("meta") for x in (fp8(4, 256), scales(4, 4), fp8(128, 256), scales(2, 4))]

    report = cutlass_ops.explain(lambda *args: torchao_matmul(*args, 64), *args, target="sm90")

    assert "blocks of 1x128 and 128x128" in only_reason(report)
