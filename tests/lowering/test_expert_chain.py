"""A whole expert layer, in its sorted and its batched form, and the routing around the matmuls."""

import pytest
import torch

import cutlass_ops
from cutlass_ops.lowering.rewrites import expert_sort, expert_topk
from tests.lowering.expert_helpers import (
    G,
    K,
    N,
    assert_near,
    batched_experts,
    exact,
    folded,
    layer_inputs,
    randn,
    rewrite_and_run,
    sort_pairs,
    sorted_experts,
    with_router,
)
from tests.lowering.helpers import compile_and_run, only_reason

SORTED = [("gather", "sentinel mask", "silu gate"), ("sentinel mask", "row weight")]
BATCHED = [("weight gather", "gather", "silu gate"), ("weight gather",)]


def check(fn, *args, **options):
    result, report = rewrite_and_run(fn, *args, **options)
    assert_near(result, exact(fn, *args), roundings=4)
    return report


def has(report, op):
    return f"aten.{op}." in report.after


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(("experts", "expected"), [(sorted_experts, SORTED), (batched_experts, BATCHED)])
def test_layer(experts, expected, tokens):
    report = check(with_router(experts), *layer_inputs(tokens))

    assert (folded(report), report.skipped) == (expected, [])
    assert not any(has(report, op) for op in ("sort", "histc", "cumsum", "bmm"))
    assert report.after.count("aten.sum.") == 2  # One sorts the pairs for both matmuls, and one adds the experts up.


@pytest.mark.parametrize("experts", [sorted_experts, batched_experts])
def test_bias_for_each_expert(experts):
    report = check(with_router(experts), *layer_inputs(), randn(G, 2 * N))
    assert {"bias", "silu gate"} <= set(folded(report)[0])


@pytest.mark.parametrize("max_pairs", [0, 1024])
def test_sentinels_give_zero_and_their_nan_weights_give_nan(max_pairs, monkeypatch):
    monkeypatch.setattr(expert_sort, "MAX_PAIRS", max_pairs)
    x, gate_up, down, _ = layer_inputs(4)
    ids, weights = torch.tensor([[G, 1], [3, 0], [G + 5, G], [1, G]]), randn(4, 2)
    weights[0, 0], x[2] = torch.nan, torch.nan

    result, report = rewrite_and_run(sorted_experts, x, gate_up, down, weights, ids)

    assert folded(report) == [SORTED[0], ("sentinel mask",)]
    assert has(report, "sort") == (max_pairs == 0)
    assert result[0].isnan().all() and not result[2].any()
    assert_near(result, exact(sorted_experts, x, gate_up, down, weights, ids), roundings=4)


# Each takes the product, the sorted ids and the unsorted ones.
MASKS = {
    "greater": (lambda x, ids, raw: x.masked_fill((ids > G - 1)[:, None], 0), True),
    "hides a real expert": (lambda x, ids, raw: x.masked_fill((ids >= G - 1)[:, None], 0), False),
    "fills with one": (lambda x, ids, raw: x.masked_fill((ids >= G)[:, None], 1), False),
    "unsorted ids": (lambda x, ids, raw: x.masked_fill((raw >= G)[:, None], 0), False),
    "by column": (lambda x, ids, raw: x.masked_fill((ids >= G)[None], 0), False),
    "the other way round": (lambda x, ids, raw: torch.where((ids >= G)[:, None], x, 0), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_of_the_rows_past_the_last_offset_is_dropped(name):
    mask, is_dropped = MASKS[name]

    def layer(x, w, ids):
        sorted_ids, _, offs = sort_pairs(ids, G)
        return mask(torch._grouped_mm(x, w, offs), sorted_ids, ids)

    args = randn(8, K), randn(G, 8, K).mT, torch.tensor([G, 3, 0, 3, G, 1, 0, 2])
    result, report = rewrite_and_run(layer, *args)

    assert folded(report) == [("sentinel mask",) * is_dropped]
    assert_near(result, exact(layer, *args).nan_to_num())


OFFSETS = {
    "other range": lambda ids: torch.histc(ids.sort().values.float(), G, 0, 2 * G),
    "other ids": lambda ids: torch.histc((ids // 2).sort().values.float(), G, 0, G - 1),
    "rounded ids": lambda ids: torch.histc(ids.sort().values.bfloat16().float(), G, 0, G - 1),
}


@pytest.mark.parametrize("name", OFFSETS)
def test_mask_stays_beside_offsets_that_count_something_else(name):
    def layer(x, w, ids):
        product = torch._grouped_mm(x, w, OFFSETS[name](ids).cumsum(0, dtype=torch.int32))
        return product.masked_fill((ids.sort().values >= G)[:, None], 0)

    report = check(layer, randn(6, K), randn(G, N, K).mT, torch.tensor([G, 3, 0, G + 1, 1, 0]))
    assert folded(report) == [()]


def test_bias_stays_where_an_id_may_be_negative():
    x, gate_up, down, _ = layer_inputs()
    report = check(sorted_experts, x, gate_up, down, randn(3, 2), torch.randint(G + 1, (3, 2)), randn(G, 2 * N))
    assert folded(report)[0] == ("gather", "sentinel mask")


@pytest.mark.parametrize("pairs", [1, 50])
def test_counting_gives_what_a_stable_sort_does(pairs):
    def layer(x, w, ids, vector):
        sorted_ids, order = ids.sort(stable=True)
        offs = torch.histc(sorted_ids.float(), G, 0, G - 1).cumsum(0, dtype=torch.int32)
        unsorted, added = torch.empty_like(x).index_copy_(0, order, x), vector.index_put((order,), vector, True)
        return torch._grouped_mm(x, w, offs), sorted_ids, order, offs, order // 3, vector[order], unsorted, added

    args = randn(pairs, K), randn(G, N, K).mT, torch.randint(-2, G + 2, (pairs,)), torch.randn(pairs)
    results, report = rewrite_and_run(layer, *args)

    assert not has(report, "sort")
    torch.testing.assert_close(results[1:], layer(*args)[1:], rtol=0, atol=0)


def test_routing_stays_with_its_matmuls(default_route):
    _, report = rewrite_and_run(with_router(sorted_experts), *layer_inputs())

    assert [call.op for call in report.skipped] == ["aten._grouped_mm"] * 2
    assert report.after == report.before


def test_topk_becomes_a_sort_only_for_a_router(monkeypatch):
    monkeypatch.setattr(expert_topk, "DEVICES", ("cpu",))
    for experts, expected in [(sorted_experts, SORTED), (batched_experts, BATCHED)]:
        report = check(with_router(experts), *layer_inputs())
        assert folded(report) == expected and not has(report, "topk")

    assert has(rewrite_and_run(lambda scores: scores.topk(2).indices.flatten().sort(), randn(3, G))[1], "topk")


@pytest.mark.parametrize("experts", [sorted_experts, batched_experts])
def test_sum_over_eight_experts_is_written_out(experts):
    report = check(with_router(experts, top=8), *layer_inputs(experts=12))
    assert report.after.count("aten.sum.") == 1


def product(a, b):
    """Inductor's spelling of a `bmm` under `coordinate_descent_tuning`, less its sum."""
    return a.float().unsqueeze(-1) * b.float().unsqueeze(1)


BMMS = {
    "a sum, weights first": lambda x, w, ids: product(w[ids], x[..., None]).sum(2).to(x.dtype),
    "a sum, rows first": lambda x, w, ids: product(x[:, None], w[ids].mT).sum(2).to(x.dtype),
    "rows first": lambda x, w, ids: torch.bmm(x[:, None], w.mT.contiguous()[ids]),
    "transposed after the gather": lambda x, w, ids: x[:, None] @ w[ids].mT,
    "einsum": lambda x, w, ids: torch.einsum("snk,sk->sn", w[ids], x),
    "gathered rows": lambda x, w, ids: torch.bmm(w[ids], x[ids + 1][..., None]),
    "rows gathered as columns": lambda x, w, ids: torch.bmm(w[ids], x[..., None][ids + 1]),
    "tiled rows": lambda x, w, ids: torch.bmm(w[ids], x[:3].repeat(2, 1)[..., None]),
}


@pytest.mark.parametrize("name", BMMS)
def test_batched_spellings_with_negative_ids(name):
    report = check(BMMS[name], randn(6, K), randn(G, N, K), torch.tensor([3, -1, 0, -G, 2, 0]))
    assert len(folded(report)) == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda p: p.sum(1).bfloat16(),
        lambda p: p.sum(2),
        lambda p: p.sum(2).half(),
        lambda p: (p.sum(2).bfloat16(), p),
    ],
    ids=["another dimension", "in float32", "another dtype", "the product is read"],
)
def test_sums_that_are_no_batched_matmul(finish):
    args = randn(6, K, 1), randn(G, N, K), torch.randint(G, (6,))
    _, report = rewrite_and_run(lambda x, w, ids: finish(product(w[ids], x)), *args)
    assert not report.rewrites


def test_batched_matmuls_with_other_ids_are_sorted_apart():
    def layer(x, first, second, ids, others):
        return torch.bmm(second[others], torch.bmm(first[ids], x[..., None]))

    report = check(layer, randn(9, K), randn(G, N, K), randn(G, K, N), *torch.randint(G, (2, 9)))
    assert folded(report) == [("weight gather", "gather")] * 2


def reads_weights_again(x, w, ids):
    gathered = w[ids]
    return torch.bmm(gathered, x), gathered


@pytest.mark.parametrize(
    ("fn", "shape", "dtype", "reason"),
    [
        (None, (6, K, 1), torch.float32, "not bf16 or fp16"),
        (None, (6, K, 2), torch.bfloat16, "more than one row"),
        (None, (9000, K, 1), torch.bfloat16, "rows and experts to sort"),
        (reads_weights_again, (6, K, 1), torch.bfloat16, "reads the gathered weights"),
    ],
    ids=["fp32", "two rows", "too many", "read twice"],
)
def test_batched_matmuls_that_stay(fn, shape, dtype, reason):
    args = randn(*shape, dtype=dtype), randn(G, 2, K, dtype=dtype), torch.randint(G, shape[:1])
    _, report = rewrite_and_run(fn or (lambda x, w, ids: torch.bmm(w[ids], x)), *args)
    assert reason in only_reason(report)


def test_a_dynamic_number_of_tokens_keeps_its_sort():
    x, gate_up, down, scores = layer_inputs()
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(scores, 0)

    report = check(with_router(sorted_experts), x, gate_up, down, scores)

    assert folded(report) == SORTED and has(report, "sort")


def test_one_batched_graph_serves_every_number_of_tokens():
    layer, (_, gate_up, down, _) = with_router(batched_experts), layer_inputs()

    def inputs(tokens):
        x, _, _, scores = layer_inputs(tokens)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(scores, 0)
        return x, gate_up, down, scores

    _, report = compile_and_run(layer, *inputs(3))
    with torch.compiler.set_stance("fail_on_recompile"):
        args = inputs(37)
        result = torch.compile(layer, backend="cutlass_ops", fullgraph=True)(*args)

    assert folded(report) == BATCHED
    assert_near(result, exact(layer, *args), roundings=4)


def test_gradients_of_a_layer():
    def gradients(fn, *args):
        args = [x.detach().requires_grad_() for x in args]
        return torch.autograd.grad(fn(*args).float().square().sum(), args)

    layer, args = with_router(sorted_experts), layer_inputs(8)
    with cutlass_ops.record() as report:
        results = gradients(lambda *args: rewrite_and_run(layer, *args)[0], *args)

    assert (len(folded(report)), report.skipped) == (6, [])
    for result, expected in zip(results, exact(lambda *args: gradients(layer, *args), *args), strict=True):
        assert_near(result, expected, roundings=8)
