"""`attention` with `cu_seqlens`, and `flash_attn_varlen_func`, against float64 a sequence at a time."""

import inspect
import itertools
import math
import random

import pytest
import torch

import cutlass_ops
from cutlass_ops.compat import flash_attn_varlen_func
from cutlass_ops.ops.attend import packed
from tests.helpers import (
    BF16,
    INT32,
    Expected,
    assert_matches,
    assert_refused,
    assert_replays_follow,
    attention_oracle,
    case_name,
    same_bits,
    to_device,
)
from tests.portable.interpreter import interpreted

HEADS, KV_HEADS, D, CAPACITY = 4, 2, 64, 384
# Queries and keys: a decode, every size of tile after a prefix, none, a whole prompt, and more queries than keys.
MIXED = ((1, 70), (147, 300), (0, 9), (33, 33), (20, 6))


def offsets(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=INT32)


def make(device, sequences=MIXED, page=16, padding=3, seed=0):
    """`attention`'s arguments. Every slot that holds no token is NaN."""
    rng, pages = torch.Generator().manual_seed(seed), CAPACITY // page
    queries, keys = zip(*sequences, strict=True)
    q = torch.randn(1, sum(queries) + padding, HEADS, D, generator=rng).to(BF16).transpose(1, 2)
    table = torch.randperm(len(keys) * pages, generator=rng).view(len(keys), pages)
    k, v = torch.full((2, table.numel(), page, KV_HEADS, D), math.nan, dtype=BF16)
    for row, length in zip(table, keys, strict=True):
        slot = torch.arange(length)
        for cache in (k, v):
            cache[row[slot // page], slot % page] = torch.randn(length, KV_HEADS, D, generator=rng).to(BF16)
    inputs = dict(q=q, k=k.transpose(1, 2), v=v.transpose(1, 2), page_table=table.int(), cu_seqlens=offsets(queries))
    return to_device(inputs | {"seqlens": torch.tensor(keys, dtype=INT32)}, device)


def oracle(q, k, v, page_table, cu_seqlens, seqlens, causal=False, mask=lambda *_: None, **options):
    out = Expected(*torch.zeros(2, *q.shape, dtype=torch.float64, device=q.device))
    lse = Expected(out.value[..., 0] - math.inf, out.slack[..., 0].clone())
    bounds = itertools.accumulate((min(max(x, 0), q.shape[2]) for x in cu_seqlens.tolist()), max)
    for i, (start, end) in enumerate(itertools.pairwise(bounds)):
        own = dict(seqlens=seqlens[i, None], page_table=page_table[i, None], mask=mask(i, end - start))
        parts = attention_oracle(q[:, :, start:end], k, v, causal=causal, **own, **options)
        for whole, part in zip((out, lse), parts, strict=True):
            whole.value[:, :, start:end], whole.slack[:, :, start:end] = part.value, part.slack
    return out, lse


def check(inputs):
    for actual, expected in zip(cutlass_ops.attention(**inputs, return_lse=True), oracle(**inputs), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("options", [{}, dict(causal=True), dict(causal=True, window=40, scale=0.2)], ids=case_name)
def test_each_sequence_attends_to_its_own_pages(device, options):
    check(make(device) | options)


@pytest.mark.parametrize("seed", range(8))
def test_random_lengths(device, seed):
    draw = random.Random(seed)
    sizes = (0, 1, 1, 2, 15, 16, 17, 127, 128, 143, 256)[: 4 if seed < 2 else None]
    sequences = [(count, count + draw.choice((0, 1, 100))) for count in draw.choices(sizes, k=draw.randint(1, 5))]
    check(make(device, sequences, draw.choice((1, 16, 128)), draw.choice((0, 5)), seed) | {"causal": True})


def test_the_most_tiles_that_there_can_be(device):
    check(make(device, [(127, 127), (127, 130)], padding=0) | {"causal": True})


@pytest.mark.parametrize("tokens", [7, 160])
def test_bad_offsets_lengths_and_pages_read_nothing_out_of_bounds(device, tokens):
    inputs = make(device, [(tokens, CAPACITY)] + [(0, CAPACITY)] * 4, padding=0) | {"causal": True}
    inputs["page_table"][:, 1::3] = torch.tensor([-1, 2**31 - 1, -(2**31), 120, 121], device=device)[:, None]
    inputs["seqlens"] = torch.tensor([2**40, -5, 100, 385, 17], device=device)
    for bad in ([-9, 2, 1, 5, 2**40, 6], [3, 4, -(2**40), 6, 6, 5], [2**40] * 6):
        check(inputs | {"cu_seqlens": torch.tensor(bad, device=device)})


def test_no_sequences_and_no_tokens(device):
    inputs = make(device, [(4, 4)], padding=0)
    none = {name: inputs[name][:0] for name in ("seqlens", "page_table")} | {"cu_seqlens": inputs["cu_seqlens"][:1]}
    check(inputs | none)
    check(inputs | {"q": inputs["q"][:, :, :0]})


def test_more_tiles_than_one_call_takes(device, monkeypatch):
    monkeypatch.setattr(packed, "MAX_COUNT", 3 * HEADS * CAPACITY // 64)
    check(make(device) | {"causal": True})
    check(make(device, [(1, 9)] * 7) | {"causal": True})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cu_seqlens", [0, 4], TypeError),
        ("cu_seqlens", torch.zeros(2), TypeError),
        ("cu_seqlens", torch.zeros(0, dtype=INT32), ValueError),
        ("q", torch.zeros(2, HEADS, 4, D, dtype=BF16), ValueError),
        ("seqlens", torch.zeros(2, dtype=INT32), ValueError),
        ("seqlens", None, ValueError),
        ("page_table", None, ValueError),
        ("bias", torch.zeros(1), ValueError),
        ("dropout_p", 0.1, ValueError),
        ("window", 3, ValueError),
        ("causal", 1, TypeError),
    ],
    ids=case_name,
)
def test_attention_refuses(name, value, error):
    assert_refused(cutlass_ops.attention, make("cpu", [(4, 4)]) | {name: value}, name, error)


def as_varlen(inputs, paged):
    """FlashAttention's arguments for the same problem."""
    k, v, keys = inputs["k"].transpose(1, 2), inputs["v"].transpose(1, 2), inputs["seqlens"].tolist()
    if not paged:
        rows = list(zip(inputs["page_table"], keys, strict=True))
        k, v = (torch.cat([cache[row].flatten(0, 1)[:length] for row, length in rows]) for cache in (k, v))
    return dict(
        q=inputs["q"][0].transpose(0, 1), k=k, v=v, cu_seqlens_q=inputs["cu_seqlens"],
        cu_seqlens_k=offsets(keys).to(k.device), max_seqlen_q=147, max_seqlen_k=300,
        block_table=inputs["page_table"] if paged else None,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("page", "options"),
    [
        (None, {}),
        (None, dict(causal=True, softmax_scale=0.2)),
        (None, dict(causal=True, window_size=(30, 5), softcap=1.5)),
        (None, dict(window_size=(30, 5))),
        (None, dict(window_size=(-1, 0), max_seqlen_q=1)),
        (None, dict(window_size=(9, -1), alibi_slopes=(HEADS,))),
        (16, dict(causal=True, alibi_slopes=(len(MIXED), HEADS))),
        (48, dict(causal=True)),
    ],
    ids=case_name,
)
def test_varlen(device, page, options):
    inputs, options = make(device, page=page or 16), dict(options)
    left, right = options.get("window_size", (-1, -1))
    right, slopes = 0 if options.get("causal") else right, None
    if "alibi_slopes" in options:
        options["alibi_slopes"] = (
            torch.rand(options["alibi_slopes"], generator=torch.Generator().manual_seed(0)).to(device) / 8
        )
        slopes = options["alibi_slopes"].expand(len(MIXED), HEADS)[..., None, None].double()

    def mask(i, queries):
        key = torch.arange(CAPACITY, device=device)
        ahead = key - torch.arange(MIXED[i][1] - queries, MIXED[i][1], device=device)[:, None]
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        if slopes is None:
            return seen
        return (slopes[i] * (key if right == 0 and left < 0 else -ahead.abs())).where(seen, -math.inf)

    out, lse, probabilities = flash_attn_varlen_func(**as_varlen(inputs, page) | options, return_attn_probs=True)
    expected = oracle(**inputs, mask=mask, scale=options.get("softmax_scale"), softcap=options.get("softcap"))
    assert out.is_contiguous() and lse.is_contiguous() and probabilities.numel() == 0
    assert_matches(out.transpose(0, 1)[None], expected[0])
    expected[1].value[expected[1].value == -math.inf] = math.inf
    assert_matches(lse[None], expected[1], "log-sum-exp")


def _on_triton():
    inputs = make("cpu", [(1, 70), (146, 150), (0, 9)], padding=1) | {"causal": True, "window": 90}
    inputs |= {"q": inputs["q"][:, :1], "k": inputs["k"][:, :1], "v": inputs["v"][:, :1]}
    check(inputs)
    out = flash_attn_varlen_func(**as_varlen(inputs, paged=False), causal=True, window_size=(89, 0))
    assert_matches(out.transpose(0, 1)[None], oracle(**inputs)[0])


def test_both_on_the_triton_kernels_in_the_interpreter():
    interpreted(_on_triton)


def test_varlen_clamps_bad_offsets(device):
    inputs = as_varlen(make(device), paged=False)
    keys = len(inputs["k"])
    bad, good = ([-4, 70, 3, 370, 2**31 - 1, 5], [0, 70, 70, 370, keys, keys])
    results = [flash_attn_varlen_func(**inputs | {"cu_seqlens_k": torch.tensor(x, device=device)}) for x in (bad, good)]
    assert same_bits(*results) and results[0].isfinite().all()


def test_varlens_signature_is_flash_attentions():
    names = (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size softcap "
        "alibi_slopes deterministic return_attn_probs block_table"
    )
    assert list(inspect.signature(flash_attn_varlen_func).parameters) == names.split()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", torch.zeros(4, HEADS, D), TypeError),
        ("q", torch.zeros(1, 4, HEADS, D, dtype=BF16), ValueError),
        ("k", torch.zeros(4, 3, D, dtype=BF16), ValueError),
        ("v", torch.zeros(5, KV_HEADS, D, dtype=BF16), ValueError),
        ("cu_seqlens_q", None, TypeError),
        ("cu_seqlens_k", torch.zeros(3, dtype=INT32), ValueError),
        ("max_seqlen_k", -1, ValueError),
        ("dropout_p", 0.1, ValueError),
        ("alibi_slopes", torch.zeros(2, HEADS), ValueError),
    ],
    ids=case_name,
)
def test_varlen_refuses(name, value, error):
    assert_refused(flash_attn_varlen_func, as_varlen(make("cpu", [(4, 4)]), False) | {name: value}, name, error)


def both_calls(device, sequences=MIXED):
    inputs = make(device, sequences) | {"causal": True}
    return [(cutlass_ops.attention, inputs), (flash_attn_varlen_func, as_varlen(inputs, paged=False))]


def test_a_gradient_is_refused(device):
    for function, inputs in both_calls(device):
        out = function(**inputs | {"k": inputs["k"].clone().requires_grad_()})
        with pytest.raises(RuntimeError, match="has no backward"):
            out.sum().backward()


def test_they_trace_whole(device):
    for function, inputs in both_calls(device):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert same_bits(compiled(**inputs), function(**inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("which", [0, 1])
def test_a_graph_follows_other_lengths(cuda, which):
    calls = [both_calls(cuda, sequences)[which] for sequences in (MIXED, MIXED[::-1])]
    assert_replays_follow(calls[0][0], lambda index: calls[index][1])
