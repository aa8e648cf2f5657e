"""Attention written as matmul, softmax, matmul: which forms are routed, what they then mean, and the look-alikes."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_ops
from cutlass_ops.ops.attend import call as attention_call
from tests.lowering.helpers import (
    BF16,
    allocations,
    assert_rounded_once,
    only_reason,
    routed,
    run_pass,
    worst_row_error,
)
from tests.lowering.sdpa_helpers import in_float64, inputs, random_mask, repeat_kv

LOWEST = torch.finfo(BF16).min


@pytest.fixture(autouse=True)
def no_sdpa_patterns(request):
    """Inductor turns a few of these forms into SDPA by itself, which ones depending on its version."""
    if "with_inductors_patterns" in request.node.name:
        yield
        return
    from torch._inductor.fx_passes import joint_graph

    with mock.patch.object(joint_graph.patterns, "apply", return_value=0), mock.patch.object(joint_graph, "lazy_init"):
        yield


def operands(**sizes):
    """q, k and v, a bool mask, an additive one, and a sink for each head."""
    q, k, v = (x.clone() for x in inputs(**{"kv_heads": 2} | sizes))
    batch, heads, queries, _ = q.shape
    keep = random_mask(batch, 1, queries, k.shape[2]).to(q.device)
    bias = torch.where(keep, torch.randn_like(keep, dtype=q.dtype), torch.finfo(q.dtype).min)
    return q, k, v, keep, bias, 2 + torch.randn(heads, dtype=q.dtype, device=q.device)


def softmax(logits):
    return logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def with_sinks(logits, sinks):
    joined = torch.cat([logits, sinks.reshape(1, -1, 1, 1).expand(*logits.shape[:3], 1)], dim=-1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)


def attention(weigh):
    """`weigh(q @ k.mT, keep, bias, sinks)` gives the weights of the values."""

    def attend(q, k, v, *others):
        k, v = (repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
        return weigh(q @ k.mT, *others).to(v.dtype) @ v

    return attend


def capped(x, keep, bias, sinks):
    return softmax(torch.tanh(x * 0.6 / 3) * 3 + bias)


def sunk(x, keep, bias, sinks):
    return with_sinks(x * 0.6 + bias, sinks)[..., :-1]


FORMS = {
    "plain": (lambda x, *_: softmax(x), []),
    "times a scale": (lambda x, *_: softmax(0.6 * x), []),
    "over a negative scale": (lambda x, *_: softmax(x / -3), []),
    "a constant tensor": (lambda x, keep, bias, _: softmax(x / x.new_full((), 2.0) + bias), ["additive mask"]),
    "softcap alone": (lambda x, *_: softmax(torch.tanh(x / 4) * 2), ["softcap"]),
    "softcap": (capped, ["additive mask", "softcap"]),
    "sinks": (sunk, ["additive mask", "sinks"]),
    "mask first": (lambda x, keep, bias, _: softmax(bias + x * 0.6), ["additive mask"]),
    "filled with -inf": (lambda x, keep, *_: softmax(x.masked_fill(~keep, -math.inf)), ["bool mask"]),
    "kept": (lambda x, keep, *_: softmax(torch.where(keep, x, -math.inf)), ["bool mask"]),
    "a bias, then a fill": (
        lambda x, keep, _, slopes: softmax((x + slopes.view(-1, 1, 1) * torch.arange(21) / 16).where(keep, LOWEST)),
        ["additive mask"],
    ),
    "a fill, then a bias": (
        lambda x, keep, bias, _: softmax(x.where(keep.flip(0), LOWEST) + bias),
        ["additive mask"],
    ),
}


def check(fn, args, folded):
    result, report = run_pass(fn, *args)

    assert routed(report) == [("decode_attention", "softmax", *folded)]
    assert not report.skipped and "aten.bmm" not in report.after
    assert_rounded_once(result, in_float64(fn, *args))
    return report


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    weigh, folded = FORMS[name]
    *others, slopes = operands()

    check(attention(weigh), (*others, slopes.round()), ["repeat_kv", *folded])


@pytest.mark.parametrize(
    "sizes",
    [dict(batch=1, queries=1), dict(queries=16, kv_heads=1), dict(dtype=torch.float16), dict(batch=6, length=16)],
    ids=str,
)
def test_sizes(sizes):
    check(attention(sunk), operands(**sizes), ["repeat_kv", "additive mask", "sinks"])


def test_scaled_and_widened_operands():
    def attend(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        return (softmax((q.to(wide) * 0.5) @ (k.to(wide).mT / 3)) @ v.to(wide)).to(q.dtype)

    check(attend, inputs(), [])


def test_one_head_broadcast_by_the_matmul():
    report = check(lambda q, k, v: softmax(q @ k.mT).to(v.dtype) @ v, inputs(kv_heads=1), [])

    assert report.rewrites[0].shapes["k"] == (2, 1, 21, 16)


@pytest.mark.parametrize("fill", [False, True])
def test_finfo_min_drops_keys_only_beside_a_live_one(fill):
    q, k, v, keep, _, sinks = operands()
    keep[0, :, 1] = False
    bias = torch.where(keep, 0, LOWEST).to(BF16)
    attend = attention(lambda x, keep, bias, _: softmax(x.masked_fill(~keep, LOWEST) if fill else x + bias))

    with mock.patch.object(attention_call, "compute", wraps=attention_call.compute) as reference:
        check(attend, (q, k, v, keep, bias, sinks), ["repeat_kv", "additive mask"])

    mask = reference.call_args.args[0].mask
    assert torch.equal(mask == -math.inf, ~keep & keep.any(-1, keepdim=True))


HIDINGS = {
    "filled": lambda x, keep, bias, sinks: softmax(x.masked_fill(~keep, -math.inf)),
    "added": lambda x, keep, bias, sinks: softmax(x + bias),
    "beside a sink": sunk,
    "in a safe softmax": lambda x, keep, bias, sinks: torch.ops.aten._safe_softmax((x + bias).float(), -1),
}


@pytest.mark.parametrize("length", [21, 1500])
@pytest.mark.parametrize("name", HIDINGS)
def test_a_row_with_every_key_masked_gives_what_its_softmax_does(name, length, device):
    """A plain softmax gives NaN, by which a program may find such rows."""
    q, k, v, keep, _, sinks = operands(length=length, device=device)
    keep[0, :, 1] = keep[1] = False
    args = q, k, v, keep, torch.where(keep, 0, -math.inf).to(BF16), sinks

    result, report = run_pass(attention(HIDINGS[name]), *args)

    expected = in_float64(attention(HIDINGS[name]), *args)
    assert [call.op for call in report.rewrites] == ["decode_attention"]
    assert expected[1].isnan().all() == (name in ("filled", "added"))
    torch.testing.assert_close(result.double(), expected, rtol=2**-7, atol=2**-7, equal_nan=True)


@pytest.mark.parametrize("length", [6, 21], ids=["as many keys as heads", "more keys"])
def test_keys_that_are_permuted_from_tokens_before_heads(length):
    def attend(q, k, v):
        logits = q.transpose(1, 2) @ (k * 0.5).permute(0, 2, 3, 1)
        return softmax(logits).to(v.dtype) @ v.transpose(1, 2)

    check(attend, [x.transpose(1, 2).contiguous() for x in inputs(length=length)], [])


def test_permuted_keys_are_read_in_place_by_default(default_route):
    def attend(q, k, v):
        return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 8).softmax(-1) @ v.transpose(1, 2)

    args = [x.transpose(1, 2).contiguous() for x in inputs(queries=1, length=300, head_size=64)]

    report = cutlass_ops.explain(attend, *args, target="sm90")

    assert routed(report) == [("decode_attention", "softmax")]
    assert not any("300" in shape for shape in allocations(report))


def test_layers_share_their_mask():
    def layers(q, *others):
        return attention(capped)(attention(capped)(q, *others), *others)

    _, report = run_pass(layers, *operands())

    assert len(report.rewrites) == 2 and report.after.count("aten.amax.") == 1


def test_compiled_graph_serves_every_batch_and_length_and_copies_no_cache(device):
    attend = attention(lambda x, keep, bias, sinks: with_sinks(torch.tanh(x / 5) * 3 + bias, sinks)[..., :-1])
    compiled = torch.compile(attend, backend="cutlass_ops", fullgraph=True)
    with cutlass_ops.record() as report:
        for batch, length in [(3, 21), (4, 300)]:
            args = operands(batch=batch, length=length, queries=1, head_size=64, device=device)
            for tensor, dims in zip(args, [(0,), (0, 2), (0, 2), (), (0, 3), ()], strict=True):
                for dim in dims:
                    torch._dynamo.mark_dynamic(tensor, dim)
            assert worst_row_error(compiled(*args), in_float64(attend, *args)) < torch.finfo(BF16).eps

    assert routed(report) == [("decode_attention", "softmax", "repeat_kv", "additive mask", "softcap", "sinks")]
    assert [shape.endswith(" 6, 1, 64)") for shape in allocations(report) if shape.endswith(" 64)")] == [True]


@pytest.mark.parametrize("tuning", [False, True], ids=["bmm", "sum of products"])
@pytest.mark.parametrize("name", ["times a scale", "softcap alone", "softcap", "sinks"])
def test_on_an_h100_with_inductors_patterns(name, tuning, default_route):
    weigh, folded = FORMS[name]

    with config.patch(coordinate_descent_tuning=tuning):
        report = cutlass_ops.explain(attention(weigh), *operands(queries=1), target="sm90")

    (call,) = report.rewrites
    assert call.op == "decode_attention" and {"repeat_kv", *folded} <= set(call.folded)
    assert not report.skipped


def by_row(x):
    return x.sum(-1, keepdim=True)


LOOK_ALIKES = {
    "softmax over the queries": lambda x, *_: x.softmax(-2),
    "normalized by another sum": lambda x, keep, bias, _: (x / 8).exp() / by_row((x / 9).exp()),
    "shifted by each column's peak": lambda x, *_: softmax(x - x.amax(-2, keepdim=True)),
    "a scaled mask": lambda x, keep, bias, _: softmax((x + bias) * 0.5),
    "a mask added twice over": lambda x, keep, bias, _: softmax(torch.add(x, bias.clamp(-1), alpha=2)),
    "a mask under the softcap": lambda x, keep, bias, _: softmax(torch.tanh((x + bias) / 3) * 3),
    "a negative softcap": lambda x, *_: softmax(torch.tanh(x) * -3),
    "a scale for each head": lambda x, keep, bias, sinks: softmax(x * sinks.view(-1, 1, 1)),
    "a fill that logits can reach": lambda x, keep, *_: softmax(x.masked_fill(keep, -2.0)),
    "two scales, chosen by key": lambda x, keep, *_: softmax(torch.where(keep, x, x * 2)),
    "a bias made of the logits": lambda x, *_: softmax(x + x.abs()),
    "the first column cut": lambda x, keep, bias, sinks: with_sinks(x, sinks)[..., 1:],
    "scaled sinks": lambda x, keep, bias, sinks: softmax(
        torch.cat([x, sinks.view(1, 6, 1, 1).expand(2, 6, 3, 1)], -1) * 2
    )[..., :-1],
    "sinks by query": lambda x, keep, bias, sinks: softmax(torch.cat([x, sinks[:3, None].expand(2, 6, 3, 1)], -1))[
        ..., :-1
    ],
    "heads mixed": lambda x, *_: softmax(x.flip(1)),
    "heads and queries regrouped": lambda x, *_: softmax(x).transpose(1, 2).reshape(x.shape),
    "masked after the softmax": lambda x, keep, *_: softmax(x) * keep,
    "dropout": lambda x, *_: F.dropout(softmax(x), 0.5),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_stays(name):
    _, report = run_pass(attention(LOOK_ALIKES[name]), *operands())

    assert not report.rewrites and report.before == report.after


def plain(q, k, v, also=lambda logits, weights: ()):
    logits = q @ k.mT
    weights = logits.softmax(-1)
    return weights @ v, also(logits, weights)


STAYS = {
    "something else reads": lambda: (partial(plain, also=lambda logits, weights: weights), *inputs()),
    "reads the attention's logits": lambda: (partial(plain, also=lambda logits, weights: logits.amax()), *inputs()),
    "a gradient is needed": lambda: (plain, *(x.clone().requires_grad_() for x in inputs())),
    "at most 16 query tokens": lambda: (plain, *inputs(queries=17)),
    "no queries": lambda: (plain, *inputs(queries=0)),
    "not bf16 or fp16": lambda: (plain, *inputs(dtype=torch.float32)),
    "head size is 12": lambda: (plain, *inputs(head_size=12)),
    "differ in shape": lambda: (lambda q, k, v: plain(q, k, v[..., :8]), *inputs()),
    "read in torch.float32": lambda: (lambda *qkv: plain(*(x.float() for x in qkv)), *inputs()),
    "not one of q @ k.mT": lambda: (lambda q, k, v: plain(q, k[:1], v[:1]), *inputs()),
    "[batch, heads, tokens, head size]": lambda: (plain, *(x[0] for x in inputs())),
}


@pytest.mark.parametrize("reason", STAYS)
def test_stays(reason):
    _, report = run_pass(*STAYS[reason]())

    assert reason in only_reason(report)


def test_stays_where_every_rounding_is_wanted():
    with config.patch(emulate_precision_casts=True):
        assert "emulate_precision_casts" in only_reason(run_pass(plain, *inputs())[1])


def test_transposed_cache_is_not_copied_by_default(default_route):
    q, k, v = inputs()

    report = cutlass_ops.explain(plain, q, k.mT.contiguous().mT, v, target="sm90")

    assert "would be copied" in only_reason(report)
