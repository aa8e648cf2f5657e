"""The router and the weighted sum of a few tokens' experts on Hopper, and graphs that only look like them."""

from functools import partial

import pytest
import torch

import cutlass_ops
from cutlass_ops.lowering.rewrites import expert_topk
from tests.helpers import capture
from tests.lowering import expert_helpers as experts
from tests.lowering.helpers import compile_and_run, half, routed, run_pass, why_unfused

pytestmark = pytest.mark.fused_layer
E, TOP = 16, 4


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def scores_have_no_ties(monkeypatch):
    monkeypatch.setattr(expert_topk, "DEVICES", ("cpu", "cuda"))


def softmax_first(logits, bias):
    weights, ids = logits.softmax(-1).topk(TOP)
    return weights / weights.sum(-1, keepdim=True), ids


def softmax_last(logits, bias):
    weights, ids = logits.topk(TOP)
    return weights.softmax(1), ids


def in_groups(logits, bias, total=lambda x: x.topk(2).values.sum(-1), spread=lambda x: x.repeat_interleave(4, 1)):
    scores = logits.sigmoid()
    ranked = scores + bias
    totals = total(ranked.view(-1, 4, 4))
    kept = torch.zeros_like(totals).scatter(1, totals.topk(2, sorted=False).indices, 1)
    ids = ranked.masked_fill(~spread(kept).bool(), 0.0).topk(TOP, sorted=False).indices
    weights = scores.gather(1, ids)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20) * 2.5, ids


def in_one_group(logits, bias, groups=1):
    """Inductor turns the scatter of one index into a comparison."""
    scores = logits.sigmoid()
    ranked = scores + bias
    totals = ranked.view(-1, groups, 16 // groups).topk(2).values.sum(-1)
    kept = torch.zeros_like(totals).scatter(1, totals.topk(1, sorted=False).indices, 1)
    mask = kept[..., None].expand(-1, groups, 16 // groups).reshape(-1, 16)
    ids = ranked.masked_fill(~mask.bool(), -torch.inf).topk(TOP, sorted=False).indices
    return scores.gather(1, ids), ids


def over_the_tokens(logits, bias):
    weights, ids = logits.softmax(0).topk(TOP)
    return weights / weights.sum(0, keepdim=True), ids


def weighted_by_others(logits, bias):
    ids = logits.topk(TOP).indices
    return (logits * bias).gather(1, ids), ids


def block(route, implementation, x, gate_up, down, logits, bias):
    weights, ids = route(logits, bias)
    return x + implementation(x, gate_up, down, weights.to(x.dtype), ids)


def block_inputs(tokens, device):
    x, gate_up, down, logits = experts.layer_inputs(tokens, E, device)
    return x, gate_up, down, logits * 4, torch.rand(E, device=device) / 4


def compare(function, device="cpu", tokens=3):
    inputs = block_inputs(tokens, device)
    with torch.no_grad():
        result, report = (run_pass if device == "cpu" else compile_and_run)(function, *inputs)
    experts.assert_near(result, experts.exact(function, *inputs), roundings=4)
    return report


ROUTERS = {
    "softmax first": (softmax_first, ("softmax", "top-k", "normalization")),
    "softmax last": (softmax_last, ("top-k", "normalization")),
    "groups": (in_groups, ("sigmoid", "bias", "groups", "top-k", "normalization")),
    "groups by their best": (
        partial(in_groups, total=lambda x: x.amax(-1)),
        ("sigmoid", "bias", "groups", "top-k", "normalization"),
    ),
    "the only group": (in_one_group, ("sigmoid", "bias", "top-k")),
    "the best group": (partial(in_one_group, groups=2), ("sigmoid", "bias", "groups", "top-k")),
    # Of these only the choice is taken.
    "over the tokens": (over_the_tokens, ("top-k",)),
}


@pytest.mark.parametrize("implementation", [experts.sorted_experts, experts.batched_experts])
@pytest.mark.parametrize("name", ROUTERS)
def test_a_block_is_three_calls(device, name, implementation):
    route, folded = ROUTERS[name]
    router, _, last = routed(compare(partial(block, route, implementation), device))
    assert router == ("route_tokens", *folded, "sort")
    assert last[0] == "fused_grouped_mm" and last[-2:] == ("weighted sum", "residual")


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_gpt_oss(device, implementation):
    layer = experts.GptOssLayer(implementation, device)
    inputs = layer.inputs(2)
    with torch.no_grad():
        result, report = (run_pass if device == "cpu" else compile_and_run)(layer, *inputs)
    experts.assert_near(result, layer.in_float64(*inputs), roundings=4)
    assert [call.op for call in report.rewrites] == ["route_tokens", "grouped_mm", "fused_grouped_mm"]
    assert "bias" in report.rewrites[2].folded


@pytest.mark.parametrize(
    "route",
    [
        weighted_by_others,
        partial(in_groups, spread=lambda x: x.repeat(1, 4)),
        partial(in_groups, total=lambda x: x.sum(-1)),
        partial(in_groups, total=lambda x: x.topk(2, largest=False).values.sum(-1)),
    ],
    ids=["other weights", "interleaved groups", "all of a group", "the worst of a group"],
)
def test_look_alikes_keep_their_topk(route):
    report = compare(partial(block, route, experts.sorted_experts))
    assert [call.op for call in report.rewrites] == ["grouped_mm"] * 2


def test_many_tokens_keep_their_topk():
    assert len(compare(partial(block, softmax_first, experts.sorted_experts), tokens=40).rewrites) == 2


def test_a_sum_over_the_tokens_is_not_taken():
    def function(x, gate_up, down, logits, bias):
        weights, ids = softmax_last(logits, bias)
        _, order, offs = experts.sort_pairs(ids, E)
        rows = torch._grouped_mm(x[order // TOP], gate_up.mT, offs)
        rows = torch.empty_like(rows).index_put((order,), rows)
        return (rows.view(TOP, TOP, -1) * weights.to(x.dtype)[..., None]).sum(0)

    assert [call.op for call in compare(function, tokens=TOP).rewrites] == ["route_tokens", "grouped_mm"]


def test_each_fusion_has_a_switch(monkeypatch):
    function = partial(block, softmax_first, experts.sorted_experts)
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "expert_combine")
    report = compare(function)
    assert [call.op for call in report.rewrites] == ["route_tokens", "grouped_mm", "grouped_mm"]
    assert "expert_combine" in why_unfused(report, "expert_combine")
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "router")
    assert [call.op for call in compare(function).rewrites] == ["grouped_mm"] * 2


def test_the_check_mode_covers_the_fused_calls(device):
    report = cutlass_ops.check(partial(block, softmax_first, experts.batched_experts), *block_inputs(3, device))
    checked = " ".join(check.op for check in report.checked if check.runs)
    assert "route_tokens" in checked and "fused_grouped_mm" in checked


@pytest.mark.gpu
@pytest.mark.hopper
def test_ten_thousand_replays_give_the_same_bits(cuda):
    """Two choices take turns, so offsets that the last matmul read too early would be stale."""
    x, _, _, logits, bias = block_inputs(3, cuda)
    x, gate_up, down = half(3, 1024).cuda(), half(E, 1024, 1024).cuda() / 4, half(E, 1024, 512).cuda() / 4
    step = torch.compile(partial(block, softmax_first, experts.sorted_experts), backend="cutlass_ops")
    calls = [partial(step, x, gate_up, down, each, bias) for each in (logits, -logits)]
    expected = torch.stack([call().cpu() for call in calls]).cuda()
    wrong = torch.zeros((), dtype=torch.int64, device=cuda)
    graph, _ = capture(lambda: wrong.add_((torch.stack([call() for call in calls]) != expected).sum()))
    for _ in range(10_000):
        graph.replay()
    assert wrong.item() == 0 and not torch.equal(*expected)
