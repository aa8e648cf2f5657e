"""Which calls of SDPA with a few queries are routed, what they then mean, and which stay."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.lowering.helpers import (
    BF16,
    allocations,
    assert_rounded_once,
    compile_and_run,
    kernel_calls,
    only_reason,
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
    inputs,
    masked,
    random_mask,
    repeat_kv,
    sdpa,
)

check = partial(check_routed, "decode_attention")


@pytest.mark.parametrize(("queries", "dtype"), [(1, BF16), (16, torch.float16)], ids=str)
@pytest.mark.parametrize("scale", [None, 0.6])
def test_plain(queries, dtype, scale):
    check(lambda *qkv: sdpa(*qkv, scale=scale), inputs(queries=queries, dtype=dtype), [])


def test_enable_gqa():
    check(lambda *qkv: sdpa(*qkv, enable_gqa=True), inputs(kv_heads=2), [])


REPEATS = {
    "repeat_kv": (2, lambda x: repeat_kv(x, 3)),
    "repeat_interleave": (2, lambda x: x.repeat_interleave(3, dim=1)),
    "repeat_kv of one head": (1, lambda x: repeat_kv(x, 6)),
    "one head expanded": (1, lambda x: x.expand(-1, 6, -1, -1)),
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeat_is_undone(name):
    kv_heads, repeat = REPEATS[name]

    report = check(lambda q, k, v: sdpa(q, repeat(k), repeat(v)), inputs(kv_heads=kv_heads), ["repeat_kv"])

    assert report.rewrites[0].shapes["k"] == (2, kv_heads, 21, 16)
    assert allocations(report) == ["(2, 6, 3, 16)"]


OTHER_REPEATS = {
    "heads tiled": lambda k, v: (k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)),
    "new axis before the heads": lambda k, v: [x[:, None].expand(2, 3, 2, 21, 16).flatten(1, 2) for x in (k, v)],
    "only the keys": lambda k, v: (repeat_kv(k, 3), v.repeat(1, 3, 1, 1)),
    "by different factors": lambda k, v: (repeat_kv(k, 3), repeat_kv(v[:, :1], 6)),
    "repeats become slots": lambda k, v: [x[:, :, None].expand(2, 2, 6, 21, 16).reshape(2, 6, 42, 16) for x in (k, v)],
}


@pytest.mark.parametrize("name", OTHER_REPEATS)
def test_other_repeats_are_kept(name):
    check(lambda q, k, v: sdpa(q, *OTHER_REPEATS[name](k, v)), inputs(kv_heads=2), [])


@pytest.mark.parametrize("shape", [(2, 1, 3, 21), (1, 6, 1, 21), (3, 21)], ids=str)
def test_bool_mask_is_recovered(shape):
    report = check(sdpa, (*inputs(), random_mask(*shape)), ["bool mask"])

    assert report.rewrites[0].shapes["mask"] == shape
    assert allocations(report) == ["(2, 6, 3, 16)"]


def test_mask_with_batch_stride_0():
    check(sdpa, (*inputs(), random_mask(1, 1, 3, 21).expand(2, 1, 3, 21)), ["bool mask"])


def test_masked_slots_may_hold_nan_and_an_empty_row_gives_zero():
    q, k, v = inputs(queries=1)
    mask = (torch.arange(21) < torch.tensor([[9], [0]])).view(2, 1, 1, 21)
    expected = in_float64(sdpa, q[:1], k[:1, :, :9], v[:1, :, :9])
    k[:, :, 9:], v[:, :, 9:] = math.nan, math.nan

    result, _ = compile_and_run(sdpa, q, k, v, mask)

    assert_rounded_once(result, torch.cat([expected, torch.zeros_like(expected)]))


ADDITIVE = {
    "a finite fill": lambda mask: torch.where(mask, 0.0, -2.0),
    "cuDNN's fill, for another op": lambda mask: torch.where(mask, 0.0, -65536.0),
    "inverted": lambda mask: torch.where(~mask, -math.inf, 0.0),
    "live keys not at zero": lambda mask: torch.where(mask, torch.arange(21) / 8, -math.inf),
}


@pytest.mark.parametrize("name", ADDITIVE)
def test_other_masks_stay_additive(name):
    def attend(q, k, v, mask):
        return sdpa(q, k, v, ADDITIVE[name](mask).to(q.dtype))

    check(attend, (*inputs(), random_mask(2, 1, 3, 21)), ["additive mask"])


def test_finfo_min_does_not_empty_a_row():
    def attend(q, k, v, mask):
        lowest = torch.full((), torch.finfo(BF16).min, dtype=q.dtype)
        return sdpa(q, k, v, torch.where(mask, torch.zeros_like(lowest), lowest))

    check(attend, (*inputs(), torch.zeros(2, 1, 3, 21, dtype=torch.bool)), ["additive mask"])


@pytest.mark.parametrize(("queries", "length"), [(1, 21), (4, 21), (4, 4), (5, 2)])
def test_is_causal_counts_from_the_first_key(queries, length):
    check(lambda *qkv: sdpa(*qkv, is_causal=True), inputs(queries=queries, length=length), ["is_causal"])


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("fill", [-65504.0, -math.inf])
def test_cudnn(fill, dtype):
    def attend(q, k, v, mask):
        return cudnn(q, k, v, as_bias(mask, fill, dtype))

    check(attend, (*inputs(dtype=dtype), random_mask(2, 1, 3, 21)), ["bool mask"], meaning=masked)


def test_efficient_with_its_padded_mask():
    def attend(q, k, v, mask):
        padded = F.pad(as_bias(mask, -math.inf, BF16), (0, 3))
        return efficient(q, k, v, padded[..., :21].expand(2, 6, 3, 21))

    report = check(attend, (*inputs(), random_mask(2, 1, 3, 21)), ["bool mask"], meaning=masked)

    assert allocations(report) == ["(2, 6, 3, 16)"]


def test_shifted_mask_is_not_taken_for_a_padded_one():
    def shifted(mask, dtype):
        return F.pad(as_bias(mask, -math.inf, dtype), (0, 3))[..., 1:22].expand(2, 6, 3, 21)

    check(
        lambda q, k, v, mask: efficient(q, k, v, shifted(mask, BF16)),
        (*inputs(), random_mask(2, 1, 3, 21)),
        ["additive mask"],
        meaning=lambda q, k, v, mask: masked(q, k, v, shifted(mask, q.dtype)),
    )


@pytest.mark.parametrize(("op", "fill", "kind"), [(cudnn, -math.inf, "bool"), (efficient, -2.0, "additive")])
def test_is_causal_together_with_a_mask(op, fill, kind):
    def meaning(q, k, v, mask):
        future = torch.ones(3, 21, dtype=torch.bool).triu(1)
        return masked(q, k, v, as_bias(mask, fill, q.dtype).masked_fill(future, -math.inf))

    def attend(q, k, v, mask):
        return op(q, k, v, as_bias(mask, fill, BF16), is_causal=True)

    check(attend, (*inputs(), random_mask(2, 6, 3, 21)), [f"{kind} mask", "is_causal"], meaning=meaning)


def test_flash_counts_is_causal_from_the_last_key():
    lower_right = torch.ones(3, 21, dtype=torch.bool).tril(21 - 3)

    check(lambda *qkv: flash(*qkv, True), inputs(), ["is_causal"], meaning=lambda *qkv: masked(*qkv, lower_right))


@pytest.mark.parametrize(("made_by", "folded"), [("sdpa", "bool mask"), ("user", "additive mask")])
def test_fp16_min_is_a_bool_mask_only_where_sdpa_made_it(made_by, folded):
    def attend(q, k, v, mask):
        if made_by == "user":
            mask = as_bias(mask, torch.finfo(torch.float16).min, torch.float16)
        return sdpa(q, k, v, mask)

    report = cutlass_ops.explain(attend, *inputs(dtype=torch.float16), random_mask(2, 1, 3, 21), target="sm90")

    (call,) = report.rewrites
    assert (call.replaces, call.folded) == ("aten._scaled_dot_product_cudnn_attention", (folded,))


def test_sdpa_marks_the_mask_that_it_makes():
    """The test above stands in for SDPA's choice of cuDNN. This is what it takes for granted of the real one."""
    from cutlass_ops.lowering.patterns.masks import is_part_of_sdpa

    marks = []

    def look(graph):
        marks.extend(map(is_part_of_sdpa, graph.find_nodes(op="call_function", target=aten.where.self)))

    compile_and_run(sdpa, *inputs(), random_mask(2, 1, 3, 21), options={"post_grad_custom_post_pass": look})

    assert marks == [True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_output_keeps_its_layout_with_no_copy(dynamic):
    def attend(q, k, v):
        return sdpa(q.transpose(1, 2), k, v)

    q, k, v = inputs(heads=5, kv_heads=5, head_size=24)
    q = q.transpose(1, 2).contiguous()
    torch._dynamo.mark_static(q, 1)

    result, report = compile_and_run(attend, q, k, v, dynamic=dynamic)

    assert result.stride() == attend(q, k, v).stride() != result.contiguous().stride()
    assert len(kernel_calls(report)) == len(allocations(report)) == 1
    assert_rounded_once(result, in_float64(attend, q, k, v))


def test_cache_is_updated_in_place_and_read_where_it_is():
    def step(q, new_k, new_v, keys, values, position):
        keys.index_copy_(2, position, new_k)
        values.index_copy_(2, position, new_v)
        return sdpa(q, repeat_kv(keys, 3), repeat_kv(values, 3), (torch.arange(21) <= position)[None])

    q, keys, values = (x.clone() for x in inputs(kv_heads=2, queries=1))
    _, new_k, new_v = inputs(kv_heads=2, length=1)
    args = (q, new_k, new_v, keys, values, torch.tensor([7]))
    expected = in_float64(step, *args)

    result, report = compile_and_run(step, *args)

    assert_rounded_once(result, expected)
    assert torch.equal(keys[:, :, 7:8], new_k) and torch.equal(values[:, :, 7:8], new_v)
    assert not [shape for shape in allocations(report) if "21, 16" in shape]


def test_cache_is_read_before_a_later_write():
    def step(q, keys, values, position):
        result = sdpa(q, repeat_kv(keys, 3), repeat_kv(values, 3))
        values.index_fill_(2, position, 100)
        return result

    args = (*(x.clone() for x in inputs(kv_heads=2)), torch.tensor([7]))
    expected = in_float64(step, *args)

    result, report = compile_and_run(step, *args)

    assert report.rewrites[0].folded == ("repeat_kv",)
    assert_rounded_once(result, expected)


def test_sliced_and_transposed_cache_is_not_copied():
    def attend(q, keys, values):
        return sdpa(q, *(repeat_kv(x[:, 2:19].transpose(1, 2), 3) for x in (keys, values)))

    q, keys, values = inputs(kv_heads=2)
    report = check(attend, (q, *(x.transpose(1, 2).contiguous() for x in (keys, values))), ["repeat_kv"])

    assert allocations(report) == ["(2, 6, 3, 16)"]


def test_one_graph_serves_every_batch_and_length():
    def attend(q, k, v, mask):
        return sdpa(q, repeat_kv(k, 3), repeat_kv(v, 3), mask)

    compiled = torch.compile(attend, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for batch, length in [(3, 21), (4, 22), (9, 3000), (2, 2)]:
            q, k, v = (x.clone() for x in inputs(batch=batch, kv_heads=2, queries=1, length=length))
            args = (q, k, v, random_mask(batch, 1, 1, length))
            assert_rounded_once(compiled(*args), in_float64(attend, *args))

    assert report.graphs == 1
    assert report.rewrites[0].folded == ("repeat_kv", "bool mask")


def test_dynamic_head_size_goes_back_to_stock_where_it_must():
    compiled = torch.compile(sdpa, backend="cutlass_ops", fullgraph=True, dynamic=True)
    with cutlass_ops.record() as report:
        for head_size in (16, 24, 12):
            args = [x.clone() for x in inputs(queries=1, head_size=head_size)]
            assert worst_row_error(compiled(*args), in_float64(sdpa, *args)) < torch.finfo(BF16).eps

    assert (report.graphs, len(report.rewrites)) == (2, 1)
    assert "head size is 12" in report.skipped[0].reason


def test_dynamic_query_count_with_a_known_bound():
    q, k, v = inputs()
    torch._dynamo.mark_dynamic(q, 2, min=2, max=16)

    check(lambda *qkv: sdpa(*qkv, is_causal=True), (q, k, v), ["is_causal"])


STAYS = {
    "torch.float32, not bf16 or fp16": lambda: (sdpa, *inputs(dtype=torch.float32)),
    "head size is 12": lambda: (sdpa, *inputs(head_size=12)),
    "head size is 520": lambda: (sdpa, *inputs(head_size=520)),
    "a gradient is needed": lambda: (sdpa, *(x.clone().requires_grad_() for x in inputs())),
    "log-sum-exp": lambda: (lambda *qkv: aten._scaled_dot_product_flash_attention_for_cpu(*qkv), *inputs()),
    "math backend": lambda: (lambda *qkv: sdpa(*qkv, dropout_p=0.5), *inputs()),
}


@pytest.mark.parametrize("reason", STAYS)
def test_stays(reason):
    report = cutlass_ops.explain(*STAYS[reason]())

    assert reason in only_reason(report)
    assert report.before == report.after


STAYS_ON_A_GPU = {
    "dropout is on": lambda q, k, v: sdpa(q, k, v, dropout_p=0.5),
    "differ in shape": lambda q, k, v: sdpa(q, k, v[..., :8]),
    "not a finite constant": lambda q, k, v: sdpa(q, k, v, scale=math.inf),
    "do not match the query's": lambda q, k, v: sdpa(q, k[:1], v[:1]),
}


@pytest.mark.parametrize("reason", STAYS_ON_A_GPU)
def test_stays_on_a_gpu(reason):
    assert reason in only_reason(cutlass_ops.explain(STAYS_ON_A_GPU[reason], *inputs(), target="sm90"))
