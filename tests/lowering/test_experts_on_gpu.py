"""Expert layers on the real kernels, in CUDA graphs that are replayed with other routing."""

import pytest
import torch
from torch._dynamo.utils import counters

import cutlass_ops
from tests.lowering.expert_helpers import (
    GPT_OSS_GATE,
    G,
    GptOssLayer,
    assert_near,
    batched_experts,
    exact,
    folded,
    layer_inputs,
    matmul,
    operands,
    randn,
    sorted_experts,
    tiny_moe,
)
from tests.lowering.helpers import BF16, E4M3, worst_row_error

pytestmark = pytest.mark.gpu


def replay(fn, make_inputs, check):
    """Warms up, captures and replays twice, each time on new inputs."""
    counters.clear()
    compiled = torch.compile(fn, backend="cutlass_ops", mode="reduce-overhead", fullgraph=True)
    with cutlass_ops.record() as report:
        for _ in range(4):
            args = make_inputs()
            torch.compiler.cudagraph_mark_step_begin()
            check(compiled(*args), *args)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert all(call.kernel != "reference" for call in report.rewrites if call.op == "grouped_mm")
    return report


@pytest.mark.hopper  # It follows the routing rules of those kernels.
def test_model(cuda, monkeypatch):
    monkeypatch.delenv("CUTLASS_OPS_ROUTE")  # Keeps the small projections on stock, which saves their compiles.
    model = tiny_moe("Qwen3Moe", "grouped_mm", device=cuda)

    def logits(tokens):
        return model(tokens, use_cache=False).logits

    def check(result, tokens):
        assert worst_row_error(result, logits(tokens)) < 3 * torch.finfo(BF16).eps

    report = replay(logits, lambda: [torch.randint(1, 128, (5, 1), device=cuda)], check)
    assert len(folded(report)) == 2


def test_batched_layer_with_tied_and_nan_scores(cuda):
    def layer(x, gate_up, down, scores):
        weights, ids = scores.topk(8)
        return batched_experts(x, gate_up, down, weights.to(x.dtype), ids), ids.sort().values

    def inputs():
        *others, scores = layer_inputs(tokens=5, experts=24, device=cuda)
        scores = (scores * 4).round() / 4
        scores[0, 7] = torch.nan
        return *others, scores

    def check(results, *args):
        assert torch.equal(results[1], layer(*args)[1])
        assert_near(results[0], exact(layer, *args)[0], roundings=4)

    report = replay(layer, inputs, check)
    assert len(folded(report)) == 2 and "aten.topk." not in report.after


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_gpt_oss(cuda, implementation):
    layer = GptOssLayer(implementation, cuda)

    def check(result, *args):
        assert_near(result, layer.in_float64(*args), roundings=4)

    gate_up, down = folded(replay(layer, lambda: layer.inputs(3), check))
    assert {"bias", *GPT_OSS_GATE} <= set(gate_up) and "bias" in down


def test_sentinels(cuda):
    def inputs():
        x, gate_up, down, _ = layer_inputs(tokens=9, device=cuda)
        return x, gate_up, down, randn(9, 2, device=cuda), torch.randint(G + 2, (9, 2), device=cuda)

    def check(result, *args):
        assert_near(result, exact(sorted_experts, *args), roundings=4)

    assert all("sentinel mask" in call for call in folded(replay(sorted_experts, inputs, check)))


def test_fp8_with_scales_after_it(cuda):
    def layer(args, row, column):
        return matmul(*args) * row * column

    def inputs():
        *args, offs = operands(dtype=E4M3, m=70, n=64, device=cuda)
        offs[:-1] = torch.randint(70, (G - 1,)).sort().values
        return (*args, offs), randn(70, 1, device=cuda), randn(64, device=cuda)

    report = replay(layer, inputs, lambda result, *args: assert_near(result, exact(layer, *args), roundings=2))
    assert folded(report) == [("row scale", "column scale")]
