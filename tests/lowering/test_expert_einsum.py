"""Experts written as `einsum` on `weights[ids]`, as gpt-fast's Mixtral is, and graphs that only look like them."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_ops
from tests.lowering.expert_helpers import K, N, assert_near, exact, folded, randn, rewrite_and_run
from tests.lowering.helpers import compile_and_run, only_reason

E, TOP = 8, 2
FOLDED = [("weight gather", "gather")] * 3


def layer(x, scores, gate, up, down):
    weights, ids = scores.topk(TOP)
    hidden = F.silu(torch.einsum("tk,tenk->ten", x, gate[ids])) * torch.einsum("tk,tenk->ten", x, up[ids])
    rows = torch.einsum("ten,tekn->tek", hidden, down[ids])
    return torch.einsum("tek,te->tk", rows, weights.to(x.dtype))


def inputs(tokens=3, device="cpu"):
    weights = (randn(E, *shape, device=device) / 4 for shape in [(N, K), (N, K), (K, N)])
    return randn(tokens, K, device=device), torch.rand(tokens, E, device=device), *weights


@pytest.mark.parametrize("tokens, is_dynamic", [(1, False), (3, False), (3, True)])
def test_layer(tokens, is_dynamic):
    args = inputs(tokens)
    for each in args[:2] if is_dynamic else ():
        torch._dynamo.mark_dynamic(each, 0)

    result, report = rewrite_and_run(layer, *args)

    assert folded(report) == FOLDED and report.after.count("aten.bmm") == 1  # the weighted sum
    assert_near(result, exact(layer, *args), roundings=4)


@pytest.mark.fused_layer
@pytest.mark.parametrize("tuning", [False, True])
def test_on_an_h100_no_weight_is_gathered(tuning, default_route):
    """gpt-fast turns that tuning on, under which a `bmm` of one row comes as a product and a sum."""
    with config.patch(coordinate_descent_tuning=tuning):
        report = cutlass_ops.explain(layer, *inputs(1), target="sm90")

    assert [call.op for call in report.rewrites] == ["route_tokens", *["grouped_mm"] * 3]
    assert f"[1, {TOP}, {N}, {K}]" in report.before and f"[1, {TOP}, {N}, {K}]" not in report.after


# All sizes are 4, so that none tells the dimensions apart. By formula: the rank of `x`, and whether it is routed.
FORMULAS = {
    "tk,tenk->ten": (2, True),
    "tek,tekn->ten": (3, True),
    "tk,tenk->etn": (2, True),
    "tk,tenk->net": (2, False),  # The experts alternate along N.
    "tk,tenk->tn": (2, False),  # The experts are summed first.
    "tek,tenk->tn": (3, False),  # They are part of K.
    "ek,tenk->ten": (2, False),  # A row goes with a column of the ids.
    "tn,tenk->tnk": (2, False),
    "sk,tenk->sten": (2, False),  # Each weight meets every row.
    "tek,tenk->ten": (3, True),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_formulas(formula):
    def product(x, weights, ids):
        return torch.einsum(formula, x, weights[ids])

    rank, is_routed = FORMULAS[formula]
    args = randn(*[4] * rank), randn(4, 4, 4), torch.randint(-4, 4, (4, 4))

    result, report = rewrite_and_run(product, *args)

    assert len(folded(report)) == is_routed
    assert_near(result, exact(product, *args), roundings=1 if is_routed else 3)


@pytest.mark.parametrize("weights_first", [False, True])
def test_one_token_as_a_plain_matmul(weights_first):
    """On a GPU, Inductor makes this of a batch of one."""

    def product(x, weights, ids):
        chosen = weights[ids].view(-1, K)
        return chosen @ x.T if weights_first else x @ chosen.T

    args = randn(1, K), randn(E, N, K), torch.tensor([[5, 2]])

    result, report = rewrite_and_run(product, *args)

    assert folded(report) == FOLDED[:1]
    assert_near(result, exact(product, *args))


def test_weights_that_are_reshaped_stay():
    def product(x, weights, ids):
        return torch.einsum("tk,tenk->ten", x, weights[ids].view(3, TOP, N, K))

    _, report = rewrite_and_run(product, randn(3, K), randn(E, K, N), torch.randint(E, (3, TOP)))

    assert not report.rewrites


def test_weights_that_are_read_again_stay():
    def product(x, weights, ids):
        chosen = weights[ids]
        return torch.einsum("tk,tenk->ten", x, chosen), chosen.sum()

    _, report = rewrite_and_run(product, randn(3, K), randn(E, N, K), torch.randint(E, (3, TOP)))

    assert "something else reads the gathered weights" in only_reason(report)


@pytest.mark.parametrize("name", ["expert_einsum", "grouped_mm"])
def test_switch(name, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", name)

    _, report = rewrite_and_run(layer, *inputs())

    assert not report.rewrites and report.skipped[0].reason == f"CUTLASS_OPS_DISABLE names {name}"


@pytest.mark.gpu
@pytest.mark.fused_layer
@pytest.mark.parametrize("tokens, tuning", [(1, True), (40, False)])
def test_on_our_kernels(tokens, tuning, cuda):
    args = inputs(tokens, cuda)

    with config.patch(coordinate_descent_tuning=tuning):
        result, report = compile_and_run(layer, *args)

    assert folded(report) == FOLDED and all(call.kernel != "reference" for call in report.rewrites)
    assert_near(result, exact(layer, *args), roundings=4)
