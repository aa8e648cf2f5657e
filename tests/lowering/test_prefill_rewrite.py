"""Which calls of SDPA with many queries are routed, what they then mean, and which stay."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_ops
from cutlass_ops.kernels.runtime import dispatch
from tests.lowering import sdpa_helpers
from tests.lowering.helpers import (
    BF16,
    KERNEL_CALL,
    allocations,
    assert_rounded_once,
    compile_and_run,
    kernel_calls,
    left_padded_prompt,
    only_reason,
    routed,
    tiny_model,
    worst_row_error,
)
from tests.lowering.sdpa_helpers import (
    as_bias,
    aten,
    check_routed,
    cudnn,
    efficient,
    flash,
    in_float64,
    masked,
    random_mask,
    repeat_kv,
    sdpa,
)

check = partial(check_routed, "attention")
inputs = partial(sdpa_helpers.inputs, queries=17)
OUTPUT = "(2, 6, 17, 16)"


@pytest.mark.parametrize(("scale", "dtype"), [(None, BF16), (0.6, torch.float16)], ids=str)
def test_plain(scale, dtype):
    check(lambda *qkv: sdpa(*qkv, scale=scale, enable_gqa=True), inputs(kv_heads=2, dtype=dtype), [])


@pytest.mark.parametrize("shape", [(2, 1, 17, 21), (1, 6, 1, 21)], ids=str)
def test_neither_the_cache_nor_the_mask_is_copied(shape):
    def attend(q, k, v, mask):
        return sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3), mask.expand(2, 6, 17, 21))

    report = check(attend, (*inputs(kv_heads=2), random_mask(*shape)), ["repeat_kv", "bool mask"])

    assert report.rewrites[0].shapes["bias"] == shape
    assert allocations(report) == [OUTPUT]


def test_narrower_values():
    q, k, v = inputs(length=17)

    check(partial(cudnn, is_causal=True), (q, k, v[..., :8]), ["is_causal"], partial(sdpa, is_causal=True, scale=0.6))


@pytest.mark.parametrize("queries, head_size, value_size", [(17, 192, 128), (17, 512, 512), (1, 512, 512)])
def test_narrow_values_and_wide_heads_get_a_kernel(queries, head_size, value_size):
    q, k, v = inputs(queries=queries, head_size=head_size)
    explain = partial(cutlass_ops.explain, sdpa, q, k, v[..., :value_size], target="sm90")
    (call,) = explain().rewrites
    assert call.kernel.startswith("portable" if head_size == 512 else "sm90_attention_128x128x192x128")


def test_a_transposed_bias_is_read_where_it_is():
    report = check(sdpa, (*inputs(), torch.randn(1, 6, 21, 17, dtype=BF16).mT), ["additive mask"])

    assert allocations(report) == [OUTPUT]


GPU_FORMS = {
    "cudnn": lambda q, k, v, mask: cudnn(q, k, v, as_bias(mask, -65504.0, BF16)),
    "efficient": lambda q, k, v, mask: efficient(
        q, k, v, F.pad(as_bias(mask, -math.inf, BF16), (0, 3))[..., :21].expand(2, 6, 17, 21)
    ),
}


@pytest.mark.parametrize("form", GPU_FORMS)
def test_bool_mask_of_a_gpu_form(form):
    report = check(GPU_FORMS[form], (*inputs(), random_mask(2, 1, 17, 21)), ["bool mask"], meaning=masked)

    assert allocations(report) == [OUTPUT]


@pytest.mark.parametrize("length", [17, 21])
def test_is_causal_counts_from_the_first_key(length):
    report = check(lambda *qkv: sdpa(*qkv, is_causal=True), inputs(length=length), ["is_causal"])

    assert report.rewrites[0].shapes["k"] == (2, 6, 17, 16)
    assert allocations(report) == [OUTPUT]


@pytest.mark.parametrize("shape", [(2, 1, 17, 21), (1, 1, 17, 1)], ids=str)
def test_is_causal_together_with_a_bias(shape):
    def meaning(q, k, v, bias):
        return masked(q, k, v, bias.where(torch.ones(17, 21, dtype=torch.bool).tril(), -math.inf))

    args = (*inputs(), torch.randn(shape, dtype=BF16))
    check(lambda *args: cudnn(*args, is_causal=True), args, ["additive mask", "is_causal"], meaning=meaning)


def test_flash_counts_is_causal_from_the_last_key():
    lower_right = torch.ones(17, 21, dtype=torch.bool).tril(21 - 17)

    check(lambda *qkv: flash(*qkv, True), inputs(), ["is_causal"], meaning=lambda *qkv: masked(*qkv, lower_right))


def test_output_keeps_its_layout_with_no_copy():
    def attend(q, k, v):
        return sdpa(q.transpose(1, 2), k, v)

    q, k, v = inputs()
    q = q.transpose(1, 2).contiguous()

    result, report = compile_and_run(attend, q, k, v)

    assert result.stride() == attend(q, k, v).stride() != result.contiguous().stride()
    assert len(kernel_calls(report)) == len(allocations(report)) == 1
    assert_rounded_once(result, in_float64(attend, q, k, v))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_op_writes_tokens_first_where_a_copy_would_follow(device, dynamic):
    def attend(q, k, v):
        return cutlass_ops.attention(q, k, v, causal=True).transpose(1, 2).contiguous()

    q, k, v = (x.to(device) for x in inputs())

    result, report = compile_and_run(attend, q, k, v, dynamic=dynamic)

    assert len(kernel_calls(report)) == len(allocations(report)) == 1
    assert result.is_contiguous() and torch.equal(result, attend(q, k, v))


DYNAMIC = {
    "masked": (lambda q, k, v, mask: sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3), mask), ("repeat_kv", "bool mask")),
    "causal, with more keys": (
        lambda q, k, v, mask: sdpa(q, *(torch.cat([x, q[:, :2]], 2) for x in (k, v)), is_causal=True, enable_gqa=True),
        ("is_causal",),
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_one_graph_serves_every_batch_and_length(name):
    attend, folded = DYNAMIC[name]
    compiled = torch.compile(attend, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for batch, queries, length in [(3, 5, 21), (4, 40, 22), (2, 17, 300), (5, 2, 2)]:
            q, k, v = (x.clone() for x in inputs(batch=batch, kv_heads=2, queries=queries, length=length))
            args = (q, k, v, random_mask(batch, 1, queries, length))
            assert_rounded_once(compiled(*args), in_float64(attend, *args))

    assert report.graphs == 1
    assert routed(report) == [("attention", *folded)]


def dropped(q, k, v):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.25)[0]


def weights_as_output():
    """With equal logits and V the identity, the output is the softmax's weights."""
    q, k, _ = inputs(length=16)
    return q.zero_(), k, torch.eye(16, dtype=BF16).repeat(2, 6, 1, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=lambda mode: mode.__name__)
def test_dropout_follows_the_generator_and_differs_between_calls(mode):
    compiled = torch.compile(lambda *qkv: (dropped(*qkv), dropped(*qkv)), backend="cutlass_ops", fullgraph=True)
    with cutlass_ops.record() as report, mode():
        args = weights_as_output()
        torch.manual_seed(1)
        results = [*compiled(*args), *compiled(*args)]
        torch.manual_seed(1)
        again, _ = compiled(*args)

    assert routed(report) == [("attention", "dropout")] * 2
    assert torch.equal(again, results[0])
    assert len(torch.stack(results).unique(dim=0)) == 4
    assert torch.equal(again.unique(), torch.tensor([0, 1 / 16 / 0.75], dtype=BF16))
    assert (again == 0).float().mean() == pytest.approx(0.25, abs=0.04)


def test_dropout_stays_where_a_checkpoint_will_draw_it_again():
    reports = []

    def forward(*qkv):
        reports.append(cutlass_ops.explain(partial(sdpa, dropout_p=0.25), *qkv, target="sm90"))
        return sdpa(*qkv)

    checkpoint(forward, *(x.clone().requires_grad_() for x in inputs()), use_reentrant=True)

    assert "such as a checkpoint" in only_reason(reports[0])


def test_dropout_stays_by_default(default_route):
    report = cutlass_ops.explain(partial(sdpa, dropout_p=0.25), *inputs(), target="sm90")

    assert "a checkpoint that reused this graph" in only_reason(report)


@torch._inductor.config.patch(fallback_random=True)
def test_dropout_stays_where_eager_random_numbers_are_asked_for():
    report = cutlass_ops.explain(partial(sdpa, dropout_p=0.25), *inputs(), target="sm90")

    assert "fallback_random" in only_reason(report)


def with_dynamic_keys():
    q, k, v = (x.clone() for x in inputs())
    for x in (k, v):
        torch._dynamo.mark_dynamic(x, 2)
    return q, k, v


causal = partial(sdpa, is_causal=True)
STAYS = {
    "fewer keys than queries": lambda: (causal, *inputs(length=9)),
    "there may be fewer keys": lambda: (causal, *with_dynamic_keys()),
    "torch.float32, not bf16 or fp16": lambda: (sdpa, *inputs(dtype=torch.float32)),
    "head size is 12": lambda: (sdpa, *inputs(head_size=12)),
    "a gradient is needed": lambda: (sdpa, *(x.clone().requires_grad_() for x in inputs())),
}


@pytest.mark.parametrize("reason", STAYS)
def test_stays(reason):
    report = cutlass_ops.explain(*STAYS[reason]())

    assert reason in only_reason(report)
    assert report.before == report.after


def test_the_switch_leaves_decode_alone(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "attention")

    report = cutlass_ops.explain(lambda q, k, v: (sdpa(q, k, v), sdpa(q[:, :, :16], k, v)), *inputs())

    assert routed(report) == [("decode_attention",)]
    assert [call.reason for call in report.skipped] == ["CUTLASS_OPS_DISABLE names attention"]


def test_the_kernel_is_asked_whether_stock_is_faster(default_route, monkeypatch):
    asked = []
    kernel = SimpleNamespace(loses_to_stock=lambda target, **problem: asked.append(problem) or "stock is faster")
    monkeypatch.setattr(dispatch, "kernel_module", lambda op, target: kernel)

    def attend(q, k, v, mask):
        return sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3), mask)

    report = cutlass_ops.explain(attend, *inputs(kv_heads=2), random_mask(17, 21), target="sm90")

    assert only_reason(report) == "stock is faster"
    sizes = dict(batch=2, heads=6, kv_heads=2, queries=17, length=21, head_size=16)
    assert asked == [sizes | dict(bias=torch.bool, causal=False, dropout=False, saves_copy=True)]


def test_explain_names_the_kernel_for_an_h100():
    from cutlass_ops.kernels.runtime.target import named_target

    args = (*inputs(head_size=64), random_mask(17, 21))
    (call,) = cutlass_ops.explain(partial(sdpa, dropout_p=0.1), *args, target="sm90").rewrites

    target = named_target("sm90")
    assert call.kernel == dispatch.kernel_module("attention", target).describe(target, 64, torch.bool)
    assert (call.replaces, call.folded) == ("aten._scaled_dot_product_cudnn_attention", ("bool mask", "dropout"))


@pytest.mark.parametrize("return_lse", [False, True])
def test_by_hand(return_lse):
    def attend(q, k, v, bias, seqlens, page_table, window):
        options = dict(bias=bias, seqlens=seqlens, page_table=page_table, window=window, return_lse=return_lse)
        return cutlass_ops.attention(q, k, v, scale=0.3, causal=True, **options)

    q, (k, v) = inputs()[0], torch.randn(2, 6, 2, 8, 16, dtype=BF16)
    args = (q, k, v, torch.randn(17, 24), torch.tensor([20, 9]), torch.randperm(6).view(2, 3))
    compiled = torch.compile(attend, backend="cutlass_ops", fullgraph=True)

    with cutlass_ops.record() as report:
        for window in (3, 5, 11):  # From the second on, it is a symbol.
            torch.testing.assert_close(compiled(*args, window), attend(*args, window), rtol=0, atol=0)

    assert report.graphs == len(report.rewrites) == 2
    assert KERNEL_CALL in report.code and ("more_outs" in report.code) == return_lse


def test_dropout_by_hand_draws_a_seed_for_each_call():
    def twice(*qkv):
        return torch.stack([cutlass_ops.attention(*qkv, dropout_p=0.25) for _ in range(2)])

    compiled, args = torch.compile(twice, backend="cutlass_ops", fullgraph=True), weights_as_output()

    assert len(torch.cat([compiled(*args), compiled(*args)]).unique(dim=0)) == 4


@torch.no_grad()
def test_a_left_padded_prefill_into_a_static_cache(device):
    from transformers import StaticCache

    model = tiny_model(device=device)
    prompt, mask = left_padded_prompt([70, 23], device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    def logits(model, step):
        cache = StaticCache(model.config, max_cache_len=200)
        cache.early_initialization(2, 2, 64, model.dtype, torch.device(device))
        return step(prompt, attention_mask=mask, position_ids=positions, past_key_values=cache).logits[mask.bool()]

    precise = copy.deepcopy(model).float()
    exact, stock = logits(precise, precise), logits(model, model)
    with cutlass_ops.record() as report:
        ours = logits(model, torch.compile(model, backend="cutlass_ops", fullgraph=True))

    assert ("attention", "repeat_kv", "bool mask") in routed(report)
    assert not [shape for shape in allocations(report) if shape.endswith("200, 64)")]
    assert worst_row_error(ours, exact) < 1.5 * worst_row_error(stock, exact)
