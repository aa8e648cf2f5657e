"""The fusions that make a decode layer a few launches on Hopper, and graphs that only look like theirs."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from cutlass_ops.bench.plain_decoder import Decoder, Sizes, rotate
from tests.helpers import capture, kernels_launched, same_bits
from tests.lowering.helpers import (
    BF16,
    compile_and_run,
    decode,
    eager,
    half,
    kernel_calls,
    left_padded_prompt,
    quantize_rows,
    quantize_to_fp8,
    rms_norm,
    routed,
    run_pass,
    tiny_model,
    why_unfused,
    without_codegen,
    worst_row_error,
    wrapper_lines,
)

pytestmark = pytest.mark.fused_layer
on_hopper = [pytest.mark.gpu, pytest.mark.hopper]
B, H, S, D = 2, 2, 48, 64


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_hopper)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def compare(function, *args, device="cpu", dynamic=False, bound=0.02):
    """The report, once the result and every argument agree with eager's."""
    ours, theirs = ([x.to(device, copy=True) for x in args] for _ in range(2))
    for x in ours if dynamic else ():
        torch._dynamo.mark_dynamic(x, 0) if len(x) == len(ours[0]) else None
    with torch.no_grad():
        result, report = (run_pass if device == "cpu" else compile_and_run)(function, *ours)
        expected = eager(function, *theirs)
    for actual, wanted in zip(
        *(torch.utils._pytree.tree_leaves(x) for x in ((result, ours), (expected, theirs))), strict=True
    ):
        assert same_bits(actual, wanted) or worst_row_error(actual, wanted) < bound
    return report


def halves(x, cos, sin, sign=-1):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([sign * second if sign == 1 else -second, first], -1) * sin


def by_pair(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos[..., : D // 2], sin[..., : D // 2]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def adjacent(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def partly(x, cos, sin):
    return torch.cat([halves(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]], -1)


def with_one_table(x, cos, sin):
    return rotate(x.transpose(1, 2), cos[0, 0].unflatten(-1, (-1, 2))).transpose(1, 2)


def put(cache, positions, new):
    cache[torch.arange(len(new), device=new.device), :, positions] = new[:, :, 0]


def layer(
    q,
    k,
    v,
    keys,
    values,
    cos,
    sin,
    positions,
    weight,
    turn=halves,
    write=put,
    turn_key=None,
    norm=lambda x, w: x,
    view=lambda x: x,
):
    keys, values = view(keys), view(values)
    write(keys, positions, (turn_key or turn)(norm(k, weight), cos, sin))
    write(values, positions, v)
    mask = torch.arange(keys.shape[2], device=q.device) <= positions[:, None, None, None]
    return F.scaled_dot_product_attention(turn(norm(q, weight), cos, sin), keys, values, mask, enable_gqa=True)


def layer_inputs(positions=(30, 7), cache=(B, H, S, D), tables=(B, 1, 1, D)):
    heads = half(B, 2 * H, 1, D), half(B, H, 1, D), half(B, H, 1, D)
    return (
        *heads,
        half(*cache),
        half(*cache),
        half(*tables) * 2,
        half(*tables) * 2,
        torch.tensor(positions),
        half(D) * 3,
    )


def gemma_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).to(x.dtype)


ROTARY, WRITE = ("rotary", "cache write"), ("cache write",)
LAYERS = {
    "halves": ({}, ROTARY),
    "tables by pair": ({"turn": by_pair}, ROTARY),
    "adjacent": ({"turn": adjacent}, ROTARY),
    "partial": ({"turn": partly}, ROTARY),
    "one table": ({"turn": with_one_table}, ROTARY),
    "no rotary": ({"turn": lambda x, cos, sin: x}, WRITE),
    "norms": ({"norm": rms_norm}, ("head norms", *ROTARY)),
    "1 + weight": ({"norm": gemma_norm}, ("head norms", *ROTARY)),
    "index_copy": ({"write": lambda cache, positions, new: cache.index_copy_(2, positions[:1], new)}, ROTARY),
    "a ring": ({"write": lambda cache, positions, new: put(cache, (positions + 30) % S, new)}, ROTARY),
}


@pytest.mark.parametrize("name", LAYERS)
def test_attention_takes_its_prologue(device, name):
    options, folded = LAYERS[name]
    report = compare(partial(layer, **options), *layer_inputs(), device=device)
    assert routed(report) == [("fused_decode_attention", "bool mask", *folded)]


def test_the_batch_may_be_dynamic(device):
    assert routed(compare(layer, *layer_inputs(), device=device, dynamic=True)) == [
        ("fused_decode_attention", "bool mask", *ROTARY)
    ]


def test_a_cache_with_the_tokens_first(device):
    def function(q, k, v, keys, values, cos, sin, positions, _):
        rows = torch.arange(B, device=q.device)
        keys[rows, positions], values[rows, positions] = halves(k, cos, sin)[:, :, 0], v[:, :, 0]
        return F.scaled_dot_product_attention(
            halves(q, cos, sin), keys.transpose(1, 2), values.transpose(1, 2), enable_gqa=True
        )

    assert routed(compare(function, *layer_inputs(cache=(B, S, H, D)), device=device)) == [
        ("fused_decode_attention", *ROTARY)
    ]


def reads_the_old_cache(*args):
    before = args[3].sum(2)
    return layer(*args), before


def returns_the_key(q, k, v, keys, values, cos, sin, positions, weight):
    key = halves(k, cos, sin)
    return layer(q, k, v, keys, values, cos, sin, positions, weight, turn_key=lambda *_: key), key


def put_reversed(cache, positions, new):
    cache[torch.arange(B).flip(0), :, positions] = new[:, :, 0]


def accumulates(cache, positions, new):
    cache.transpose(1, 2).index_put_((torch.arange(B), positions), new[:, :, 0], accumulate=True)


def other_slots(q, k, v, keys, values, cos, sin, positions, weight):
    put(keys, positions, k), put(values, positions - 1, v)
    return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)


LOOK_ALIKES = {
    "the other way round": partial(
        layer, turn=lambda x, cos, sin: x * cos - torch.cat([-x[..., 32:], x[..., :32]], -1) * sin
    ),
    "no minus": partial(layer, turn=partial(halves, sign=1)),
    "unequal halves": partial(
        layer, turn=lambda x, cos, sin: x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin
    ),
    "the last columns": partial(
        layer, turn=lambda x, cos, sin: torch.cat([x[..., :32], halves(x[..., 32:], cos[..., 32:], sin[..., 32:])], -1)
    ),
    "another rotary for the key": partial(layer, turn_key=adjacent),
    "swapped tables for the key": partial(layer, turn_key=lambda x, cos, sin: halves(x, sin, cos)),
    "other sequences": partial(layer, write=put_reversed),
    "an accumulation": partial(layer, write=accumulates),
    "part of a cache": partial(layer, view=lambda cache: cache[:, :, 8:]),
    "a copy of the cache": partial(layer, view=torch.clone),
    "other slots": other_slots,
    "the old cache is read": reads_the_old_cache,
    "the key is returned": returns_the_key,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_their_own_write(name):
    assert [call.op for call in compare(LOOK_ALIKES[name], *layer_inputs()).rewrites] == ["decode_attention"]


def test_a_scaled_norm_is_not_a_heads_norm():
    (call,) = compare(partial(layer, norm=lambda x, weight: rms_norm(x, weight) * 2), *layer_inputs()).rewrites
    assert "head norms" not in call.folded


def test_tables_that_differ_by_head_are_not_a_rotary_embedding():
    def function(q, *others):
        return layer(q[:, :H], *others)

    report = compare(function, *layer_inputs(tables=(B, H, 1, D)))
    assert "Inductor computes the query" in why_unfused(report, "attention_prologue")


def after_a_block(x, weight, w, skip):
    hidden = skip + gemma_norm(x, weight)
    return F.linear(gemma_norm(hidden, weight), w) + 1, hidden


PROLOGUES = {
    "weight": (lambda x, weight, w, skip: F.linear(rms_norm(x, weight), w) + skip, ("norm", "residual")),
    "1 + weight": (lambda x, weight, w, skip: F.linear(gemma_norm(x, weight), w), ("norm",)),
    "nn.RMSNorm": (lambda x, weight, w, skip: F.linear(F.rms_norm(x, [256], weight, 1e-5), w), ("norm",)),
    "after a block": (after_a_block, ("post-norm", "norm")),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROLOGUES)
def test_a_matmul_takes_the_norm(device, name, dynamic):
    function, folded = PROLOGUES[name]
    report = compare(
        function, half(3, 1, 256), half(256), half(256, 256), half(3, 1, 256), device=device, dynamic=dynamic
    )
    assert routed(report) == [("fused_mm", *folded)]


def test_a_matmul_takes_the_quantization_and_later_readers_get_its_rows(device):
    def function(x, weight, w, scale):
        rows, row_scale = quantize_rows(rms_norm(x, weight))
        return torch._scaled_mm(rows, w.T, row_scale, scale.T, out_dtype=BF16), row_scale

    inputs = half(2, 256), half(256), *quantize_rows(half(64, 256))
    assert routed(compare(function, *inputs, device=device, bound=0.06)) == [("fused_mm", "norm", "quantize")]


def other_scales(x, weight, w, scale):
    rows, row_scale = quantize_rows(x)
    return torch._scaled_mm(rows, w.T, row_scale * 2, scale.T, out_dtype=BF16)


def other_rows(x, weight, w, scale):
    return F.linear(rms_norm(x, weight).view(4, 128), x.view(4, 128))


@pytest.mark.parametrize("function", [other_scales, other_rows])
def test_look_alikes_keep_their_own_launch(function):
    report = compare(function, half(2, 256), half(256), *quantize_rows(half(64, 256)), bound=0.06)
    assert len(report.rewrites) == 2 and "not those of the norm" in why_unfused(report, "matmul_prologue")


def test_many_rows_keep_their_own_launch():
    report = compare(PROLOGUES["weight"][0], half(5, 256), half(256), half(256, 256), half(5, 256))
    assert routed(report) == [("rms_norm",), ("mm", "residual")]


def test_a_sum_of_one_and_the_weight_in_16_bits_keeps_its_rounding():
    def function(x, weight, w):
        return F.linear(rms_norm(x, 1 + weight), w)

    assert routed(compare(function, half(2, 256), half(256), half(256, 256))) == [("mm",)]


def test_only_equal_masks_share_a_plan(device):
    def function(q, k, mask, other):
        for each in (mask, other, mask):
            q = F.scaled_dot_product_attention(q, k, k, each)
        return q

    masks = (torch.rand(B, 1, 1, 300) < 0.4 for _ in range(2))
    report = compare(function, half(B, H, 1, D), half(B, H, 300, D), *masks, device=device)
    assert ["shared mask plan" in call for call in routed(report)] == [False, True, False, True]


SMALL = Sizes(layers=3, width=256, mlp=512, heads=4, kv_heads=2, vocabulary=128, slots=320)
PLAIN_LAYER = ["fused_mm", "fused_decode_attention", "mm", "fused_mm", "mm"]


def plain_step(device="cpu", batch=1):
    model = Decoder(SMALL, batch).to(device, BF16).requires_grad_(False)
    model(torch.randint(128, (batch, 300), device=device), torch.arange(300, device=device))
    return model, torch.ones(batch, 1, dtype=torch.int64, device=device), torch.tensor([300], device=device)


def test_a_hand_written_layer_is_five_launches():
    report = cutlass_ops.explain(*plain_step(), target="sm90")
    lines = [line for line in wrapper_lines(report) if ".run(" in line or "extern_kernels" in line]
    first = next(place for place, line in enumerate(lines) if "fused_decode_attention" in line)
    assert [line.split("(")[0].removeprefix("extern_kernels.cutlass_ops_") for line in lines[first + 4 :]] == [
        *PLAIN_LAYER * 2,
        "fused_mm",
    ]


@pytest.mark.parametrize("switch", ["matmul_prologue", "attention_prologue", "mask_plan"])
def test_each_fusion_has_a_switch(monkeypatch, switch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", switch)
    report = run_pass(*plain_step())[1]
    ops = {"matmul_prologue": "fused_mm", "attention_prologue": "fused_decode_attention", "mask_plan": "plan_mask"}
    assert {call.op for call in report.rewrites} >= {*ops.values()} - {ops[switch]}
    assert ops[switch] not in {call.op for call in report.rewrites} and switch in why_unfused(report, switch)


def test_other_cards_keep_their_graph():
    calls = kernel_calls(cutlass_ops.explain(*plain_step(), target="sm89"))
    assert calls and not any("fused" in call or "plan_mask" in call for call in calls)


def test_the_check_mode_covers_the_fused_calls(device):
    report = cutlass_ops.check(*plain_step(device))
    assert sum("fused_decode_attention" in check.op for check in report.checked) == SMALL.layers
    assert all(check.runs and not check.why_unchecked for check in report.checked)


@pytest.mark.parametrize("family, fp8", [("Llama", True), ("Qwen3", False), ("Gemma3Text", False)])
def test_a_model_is_as_close_to_float32_as_eager(device, family, fp8):
    import transformers

    model = tiny_model(family, 2, device, head_dim=64).requires_grad_(False)
    wide = copy.deepcopy(model).float()
    if fp8:
        quantize_to_fp8(model.model.layers)
    prompt, tokens = left_padded_prompt([9, 9 if fp8 else 4], device), torch.randint(128, (2, 4), device=device)

    def logits(model, step):
        return decode(model, step, transformers.StaticCache(model.config, 32), *prompt, tokens)

    with cutlass_ops.record() as report, without_codegen() if device == "cpu" else torch.no_grad():
        ours = logits(model, torch.compile(model, backend="cutlass_ops", fullgraph=True))
    exact = logits(wide, wide)
    assert worst_row_error(ours, exact) < 1.25 * worst_row_error(logits(model, partial(eager, model)), exact)
    assert len(report.rewrites) == report.graphs * (2 * 5 + 2) and not report.skipped


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("batch", [1, 3])
def test_ten_thousand_replays_give_the_same_bits(cuda, batch):
    """Two steps take turns at one slot, so a kernel that ran ahead would see the other's values."""
    model, tokens, positions = plain_step(cuda, batch)
    step, inputs = torch.compile(model, backend="cutlass_ops", fullgraph=True), [tokens, tokens + 1]
    expected = torch.stack([step(x, positions).cpu() for x in inputs]).cuda()
    assert worst_row_error(expected[1], model(inputs[1], positions)) < 0.02 and not torch.equal(*expected)
    assert len(kernels_launched(lambda: step(tokens, positions))) <= 5 * SMALL.layers + 5
    wrong = torch.zeros((), dtype=torch.int64, device=cuda)
    graph, _ = capture(lambda: wrong.add_((torch.stack([step(x, positions) for x in inputs]) != expected).sum()))
    for _ in range(10_000):
        graph.replay()
    assert wrong.item() == 0


@pytest.mark.parametrize(("limit", "is_fused"), [(448, True), (2, False)])
def test_a_cache_in_e4m3_is_written_by_attention_if_it_saturates(device, limit, is_fused):
    def step(q, k, v, keys, values, cos, sin, positions, _):
        for cache, new in ((keys, halves(k, cos, sin)), (values, v)):
            rows = torch.arange(len(new), device=new.device)[:, None]
            cache[rows, :, positions[:, None]] = new.transpose(1, 2).float().clamp(-limit, limit).to(cache.dtype)
        return cutlass_ops.decode_attention(halves(q, cos, sin), keys, values, seqlens=positions + 1)

    inputs = list(layer_inputs())
    inputs[2][0, 0, 0, :2] = torch.tensor([1000, -1000])
    inputs[3:5] = (cache.to(torch.float8_e4m3fn) for cache in inputs[3:5])

    report = compare(step, *inputs, device=device, bound=0.05)  # A key may round to either neighbour.

    assert (("fused_decode_attention", "rotary", "cache write") in routed(report)) == is_fused
