"""Which FP8 matmuls are routed, and which stay."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    E4M3,
    assert_close_fp32,
    assert_rounded_once,
    compile_and_run,
    eager,
    fp8,
    kernel_calls,
    linear,
    matmul_inputs,
    only_reason,
)

TENSORWISE, ROWWISE = 0, 1


def linear_v2(x, w, scale_x, scale_w, recipe, bias=None):
    return torch.ops.aten._scaled_mm_v2(x, w.t(), [scale_x], [recipe], [], [scale_w], [recipe], [], bias, BF16)


@pytest.mark.parametrize("out_dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scales", ["rowwise", "tensorwise"])
def test_matmul_is_routed(scales, out_dtype):
    x, w, scale_x, scale_w = matmul_inputs(m=32, n=32)  # Square, so that swapped scales would still fit.
    if scales == "tensorwise":
        scale_x, scale_w = torch.tensor(0.5), torch.tensor(0.3)

    result, report = compile_and_run(lambda *args: linear(*args, out_dtype), x, w, scale_x, scale_w)

    (call,) = report.rewrites
    assert (call.op, call.replaces, call.folded) == ("scaled_mm", "aten._scaled_mm", ())
    assert "aten._scaled_mm" in report.before and "aten._scaled_mm" not in report.after
    assert result.dtype == out_dtype
    assert_rounded_once(result, eager(linear, x, w, scale_x, scale_w, torch.float64))


def test_own_bias_and_mixed_formats():
    x, w, scale_x, scale_w = matmul_inputs()
    args = (x.float().to(torch.float8_e5m2), w, scale_x, scale_w)
    bias = torch.randn(32, dtype=BF16)

    result, report = compile_and_run(lambda *args: linear(*args, BF16, bias=bias), *args)

    assert report.rewrites[0].folded == ("bias",)
    assert_rounded_once(result, eager(linear, *args, torch.float64, bias=bias))


@pytest.mark.parametrize("fast", [False, True])
def test_accumulation_mode_is_kept(fast):
    report = cutlass_ops.explain(linear, *matmul_inputs(), use_fast_accum=fast)

    assert ("fast_accum=True" in kernel_calls(report)[0]) == fast


@pytest.mark.parametrize("recipe", [TENSORWISE, ROWWISE], ids=["tensorwise", "rowwise"])
def test_v2_is_routed(recipe):
    x, w, scale_x, scale_w = matmul_inputs()
    if recipe == TENSORWISE:
        scale_x, scale_w = torch.tensor(0.5), torch.tensor(0.3)
    bias = torch.randn(32, dtype=BF16)

    result, report = compile_and_run(lambda *args: F.relu(linear_v2(*args)), x, w, scale_x, scale_w.t(), recipe, bias)

    (call,) = report.rewrites
    assert (call.replaces, call.folded) == ("aten._scaled_mm_v2", ("bias", "relu"))
    assert_rounded_once(result, eager(linear, x, w, scale_x, scale_w, torch.float64, bias=bias).relu())


def test_no_rows():
    result, report = compile_and_run(linear, *matmul_inputs(m=0))

    assert result.shape == (0, 32)
    assert not report.skipped


def test_scale_result_stays():
    x, w, _, _ = matmul_inputs()
    one, half = torch.tensor(1.0), torch.tensor(0.5)

    report = cutlass_ops.explain(linear, x, w, one, one, E4M3, scale_result=half)

    assert "scale_result" in only_reason(report)
    assert report.before == report.after


def test_fp8_output_stays():
    x, w, _, _ = matmul_inputs()
    one = torch.tensor(1.0)

    assert "overflow" in only_reason(cutlass_ops.explain(linear, x, w, one, one, E4M3))


def test_other_fp8_formats_stay():
    x, w = (fp8(32, 64, dtype=torch.float8_e4m3fnuz, device="meta") for _ in range(2))
    one = torch.ones((), device="meta")

    assert "not e4m3 or e5m2" in only_reason(cutlass_ops.explain(linear, x, w, one, one, target="sm90"))


def test_other_block_scales_stay():
    x, w = fp8(256, 512, device="meta"), fp8(256, 512, device="meta")
    scale_x, scale_w = torch.ones(4, 256, device="meta").t(), torch.ones(4, 256, device="meta").t()

    report = cutlass_ops.explain(linear, x, w, scale_x, scale_w, BF16, target="sm90")

    assert "scales" in only_reason(report)


def test_size_from_data_stays():
    def kept_rows(x, w, keep):
        one = torch.ones(())
        return linear(x[keep].to(E4M3), w, one, one)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = cutlass_ops.explain(kept_rows, torch.randn(8, 64), fp8(32, 64), torch.arange(8) > 2)

    assert "depends on the data" in only_reason(report)


def test_one_graph_serves_every_size():
    def layer(x, w, scale_x, scale_w, bias, residual):
        product = linear(x.flatten(0, 1), w, scale_x.flatten(0, 1), scale_w)
        return F.silu(product.view(residual.shape) + bias) + residual

    compiled = torch.compile(layer, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for batch, tokens, n in [(2, 3, 32), (5, 7, 48), (3, 400, 32)]:
            x, w, scale_x, scale_w = matmul_inputs(m=batch * tokens, n=n)
            x, scale_x = (each.unflatten(0, (batch, tokens)).clone() for each in (x, scale_x))
            args = (x, w, scale_x, scale_w, torch.randn(n), torch.randn(batch, tokens, n))
            assert_close_fp32(compiled(*args), eager(layer, *args))

    assert report.graphs == 1
    (call,) = report.rewrites
    assert call.folded == ("bias", "silu", "residual")
    assert isinstance(call.shapes["a"][0], str)


def test_matmul_inside_a_branch():
    def branches(choice, *args):
        return torch.cond(choice, lambda *args: linear(*args).relu(), lambda *args: -linear(*args), args)

    args = matmul_inputs()
    result, report = compile_and_run(branches, torch.tensor(True), *args)

    assert sorted(call.folded for call in report.rewrites) == [(), ("relu",)]
    assert_close_fp32(result, eager(linear, *args).relu())
