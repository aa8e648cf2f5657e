"""Llama 4's experts, which all take every token, and graphs that only look like them."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_ops
from tests.lowering.expert_helpers import K, N, assert_near, exact, folded, gate, randn, rewrite_and_run
from tests.lowering.helpers import BF16, compile_and_run, run_pass, without_codegen, worst_row_error

E = 8
FOLDED = [("unchosen experts", "silu gate")] * 2


def sigmoid_scores(logits, top=2, fill=-torch.inf):
    best, ids = logits.topk(top)
    return torch.full_like(logits, fill).scatter(1, ids, best).sigmoid()


def softmax_scores(logits):
    best, ids = logits.topk(3)
    return torch.zeros_like(logits).scatter(1, ids, best.softmax(1))


def repeated(x, scores):
    return (x.repeat(E, 1) * scores.T.reshape(-1, 1)).view(E, -1, K)


def layer(x, logits, gate_up, down, score=sigmoid_scores, spread=repeated, hidden=gate, total=lambda y: y.sum(0)):
    return total(torch.bmm(hidden(torch.bmm(spread(x, score(logits)), gate_up)), down))


def inputs(tokens=3, device="cpu"):
    """No two logits of a token are equal."""
    logits = (torch.rand(tokens, E, device=device).argsort() / 4 - 1).to(BF16)
    return randn(tokens, K, device=device), logits, *(randn(E, *x, device=device) / 4 for x in [(K, 2 * N), (N, K)])


def llama4(device, top):
    """The router reads the first columns as they are, so that rounding cannot change its choice."""
    from transformers.models.llama4.modeling_llama4 import Llama4TextConfig, Llama4TextMoe

    sizes = Llama4TextConfig(hidden_size=K, intermediate_size=N, num_local_experts=E, num_experts_per_tok=top)
    block = Llama4TextMoe(sizes).to(device, BF16).requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(std=0.25)
    block.router.weight.copy_(torch.eye(E, K))
    return block


def llama4_tokens(tokens, device):
    x, logits, *_ = inputs(tokens, device)
    return torch.cat([logits, x[:, E:]], 1)[None]


@pytest.mark.parametrize("tokens, top, tuning", [(1, 1, False), (1, 2, True), (5, 1, False)])
def test_transformers_block(tokens, top, tuning):
    """Under that tuning, a `bmm` of one row comes as a product and a sum."""
    block, x = llama4("cpu", top), llama4_tokens(tokens, "cpu")

    with config.patch(coordinate_descent_tuning=tuning):
        (result, _), report = run_pass(block, x)
        on_a_card = cutlass_ops.explain(block, x, target="sm90") if tuning else report

    assert folded(report) == folded(on_a_card) == FOLDED and "aten.bmm" not in report.after
    assert_near(result, copy.deepcopy(block).double()(x.double())[0], roundings=4)


@pytest.mark.parametrize("changes", [{"score": softmax_scores}, {"spread": lambda x, scores: scores.T[..., None] * x}])
def test_other_spellings(changes):
    fn, args = partial(layer, **changes), inputs()

    result, report = rewrite_and_run(fn, *args)

    assert folded(report) == FOLDED
    assert_near(result, exact(fn, *args), roundings=4)


def test_any_number_of_tokens_under_the_check():
    args = inputs()
    for each in args[:2]:
        torch._dynamo.mark_dynamic(each, 0)
    compiled = torch.compile(layer, backend="cutlass_ops", fullgraph=True)

    with cutlass_ops.record(check=True) as report, without_codegen():
        for given in (args, inputs(11)):
            assert_near(compiled(*given), exact(layer, *given), roundings=4)

    assert folded(report) == FOLDED and report.graphs == 1 and report.checked[0].runs == 2


@pytest.mark.fused_layer
@pytest.mark.parametrize("disabled, router", [("", ["route_tokens"]), ("router", [])])
def test_on_an_h100_the_router_sorts(disabled, router, default_route, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", disabled)

    report = cutlass_ops.explain(layer, *inputs(), target="sm90")

    assert [call.op for call in report.rewrites] == [*router, "grouped_mm", "grouped_mm"]
    assert "aten.topk" not in report.after and "aten.scatter" not in report.after


def with_equal_ids(logits):
    return torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True).repeat(1, 2), logits[:, :1].repeat(1, 2))


def by_experts_choice(logits):
    best, ids = logits.topk(2, dim=0)
    return torch.zeros_like(logits).scatter(0, ids, best)


LOOK_ALIKES = {
    "every expert has a score": {"score": torch.sigmoid},
    "the others' score is a half": {"score": partial(sigmoid_scores, fill=0.0)},
    "a second sigmoid": {"score": lambda logits: sigmoid_scores(logits).sigmoid()},
    "an id may come twice": {"score": with_equal_ids},
    "experts choose tokens": {"score": by_experts_choice},
    "scores are not transposed": {"spread": lambda x, s: (x.repeat(E, 1) * s.reshape(-1, 1)).view(E, -1, K)},
    "tokens are interleaved": {"spread": lambda x, s: x.repeat_interleave(E, 0).view(E, -1, K) * s.T[..., None]},
    "a bias": {"hidden": lambda both: gate(both + 1)},
    "zero does not stay zero": {"hidden": lambda both: F.softplus(both[..., :N]) + both[..., N:]},
    "the sum is over tokens": {"total": lambda rows: rows.sum(1)},
    "the rows are read twice": {"total": lambda rows: rows.sum(0) + rows[0]},
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay(name):
    _, report = rewrite_and_run(partial(layer, **LOOK_ALIKES[name]), *inputs(E))

    assert not report.rewrites and report.after.count("aten.bmm") == 2


@pytest.mark.parametrize("name", ["dense_experts", "grouped_mm"])
def test_switch(name, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", name)

    _, report = rewrite_and_run(layer, *inputs())

    assert not report.rewrites and report.skipped[0].reason == f"CUTLASS_OPS_DISABLE names {name}"


def test_training_stays():
    x, *others = inputs()

    _, report = rewrite_and_run(layer, x.requires_grad_(), *others)

    assert not report.rewrites


@pytest.mark.gpu
@pytest.mark.fused_layer
@pytest.mark.parametrize("tokens, top", [(1, 1), (40, 2)])
def test_on_our_kernels(tokens, top, cuda, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "mm,dual_mm,merged_mm")  # which saves their compiles
    block, x = llama4(cuda, top), llama4_tokens(tokens, cuda)

    (result, _), report = compile_and_run(block, x)

    assert folded(report) == FOLDED and all(call.kernel != "reference" for call in report.rewrites)
    assert worst_row_error(result, block.double()(x.double())[0]) < 2 * torch.finfo(BF16).eps
