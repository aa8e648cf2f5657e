"""`attention` without dropout, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    VIEWS,
    as_mask,
    assert_differs,
    assert_matches,
    capture,
    case_name,
    restride,
    same_bits,
    tokens_before_heads,
)
from tests.prefill import check_prefill, prefill_inputs, prefill_oracle

# Each new combination of dtype, head size, bias, lengths and paging compiles a kernel, so most tests stay with
# prefill_inputs' defaults: a batch of 2, 4 heads on 2, 150 queries, 300 slots, a head size of 128.
LENGTHS = [300, 171]
EVERYTHING = dict(lengths=LENGTHS, page_size=16, bias=BF16, scale=0.11, window=90, causal=True)
EDGES = [edge + step for edge in (64, 128, 256) for step in (-1, 0, 1)]
dense_and_paged = pytest.mark.parametrize("page_size", [None, 16], ids="page_size={}".format)
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids="causal={}".format)
both_kinds_of_bias = pytest.mark.parametrize("kind", [torch.bool, BF16], ids=case_name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(return_lse=False),
        dict(causal=True),
        dict(causal=True, queries=300),
        dict(causal=True, queries=450),
        dict(causal=True, dtype=FP16),
        dict(window=70),
        dict(window=70, causal=True),
        dict(lengths=LENGTHS),
        dict(lengths=LENGTHS, causal=True),
        dict(lengths=LENGTHS, causal=True, page_size=16, index_dtype=torch.int64),
        dict(bias=torch.bool),
        dict(bias=torch.bool, causal=True),
        dict(bias=BF16),
        dict(bias=FP16, dtype=FP16),
        dict(bias=FP32),
        dict(scale=0.0, causal=True),
        dict(scale=0.0, bias=BF16),
        dict(scale=-0.2, causal=True),
        dict(scale=-0.2, bias=torch.bool),
        dict(scale=8.0),
        EVERYTHING,
    ],
    ids=case_name,
)
def test_matches_float64(device, options):
    inputs = prefill_inputs(device, **{"return_lse": True} | options)
    out, lse = check_prefill(inputs)
    assert same_bits(cutlass_ops.attention(**inputs), out if lse is None else (out, lse))


def test_the_oracle_agrees_with_sdpa():
    inputs = prefill_inputs("cpu", queries=40, capacity=40, causal=True)
    sdpa = F.scaled_dot_product_attention(*(inputs[name].double() for name in "qkv"), is_causal=True, enable_gqa=True)
    torch.testing.assert_close(prefill_oracle(**inputs)[0].value, sdpa)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "seqlens", "page_table", "scale", "window", "causal"])
def test_each_argument_changes_the_result(device, name):
    inputs = prefill_inputs(device, **EVERYTHING | {"lengths": [304, 304]})
    other = {"scale": 0.2, "window": 20, "causal": False, "seqlens": inputs["seqlens"] - 30}
    other |= {"k": -inputs["k"], "v": -inputs["v"]}
    out, _ = check_prefill(inputs | {name: other[name] if name in other else inputs[name].roll(1, 0)})
    assert_differs(out, prefill_oracle(**inputs)[0])


@pytest.mark.parametrize("head_size", [8, 64, 72, 96, 136, 192, 256], ids="head_size={}".format)
def test_head_size(device, head_size):
    check_prefill(prefill_inputs(device, head_size=head_size, causal=True))


@pytest.mark.parametrize("ratio", [1, 5, 6, 7, 16], ids="ratio={}".format)
def test_gqa_ratio(device, ratio):
    check_prefill(prefill_inputs(device, heads=2 * ratio, queries=70, capacity=140, causal=True))


@pytest.mark.parametrize("page_size", [1, 2, 16, 64, 512], ids="page_size={}".format)
def test_page_size(device, page_size):
    check_prefill(prefill_inputs(device, lengths=[600, 1, 513, 0], capacity=600, page_size=page_size, causal=True))


@pytest.mark.parametrize("options", [{}, dict(causal=True), dict(bias=torch.bool), dict(bias=BF16)], ids=case_name)
def test_queries_and_keys_around_every_tile_edge(device, options):
    for queries, capacity in [(1, 1), (17, 7), *zip(EDGES, EDGES, strict=True), *zip(EDGES, EDGES[::-1], strict=True)]:
        check_prefill(prefill_inputs(device, batch=1, queries=queries, capacity=capacity, **options))


@dense_and_paged
@causal_or_not
def test_lengths_around_every_tile_edge_with_nan_past_them(device, page_size, causal):
    check_prefill(prefill_inputs(device, lengths=[1, 15, *EDGES], queries=70, page_size=page_size, causal=causal))


@causal_or_not
def test_windows_around_every_tile_edge(device, causal):
    for window in (1, 63, 64, 65, 127, 128, 129):
        check_prefill(prefill_inputs(device, lengths=LENGTHS, window=window, causal=causal))


def test_more_tiles_than_the_chip_has_multiprocessors(device):
    lengths = [i * 37 % 201 for i in range(40)]
    check_prefill(prefill_inputs(device, lengths=lengths, capacity=200, queries=130, causal=True))


@pytest.mark.parametrize(
    "shape", [(), (300,), (150, 300), (4, 1, 300), (2, 1, 1, 300), (1, 4, 150, 300), (2, 4, 150, 1)], ids=str
)
@both_kinds_of_bias
def test_bias_broadcasts(device, shape, kind):
    check_prefill(prefill_inputs(device, bias=kind, bias_shape=shape))


@both_kinds_of_bias
def test_left_padding_in_a_static_cache(device, kind):
    pads = torch.tensor([0, 1, 128, 200, 270], device=device).view(5, 1, 1, 1)
    slot, query = torch.arange(640, device=device), torch.arange(270, device=device).view(270, 1)
    inputs = prefill_inputs(device, batch=5, heads=2, queries=270, capacity=640)
    out, lse = check_prefill(inputs | {"bias": as_mask((slot >= pads) & (slot <= query), kind)})
    is_padding = (query < pads).squeeze(-1).expand(5, 2, 270)
    assert torch.equal(lse.isneginf(), is_padding)
    assert torch.equal((out == 0).all(-1), is_padding)


@both_kinds_of_bias
def test_each_head_and_block_of_rows_keeps_other_tiles(device, kind):
    blocks = torch.rand(2, 4, 3, 12, generator=torch.Generator().manual_seed(0)) < 0.25
    keep = blocks.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :150, :].contiguous()
    keep[0, 0, 149, 767] = keep[1, 3, 0, 0] = keep[1, 2, 127, 384] = True
    check_prefill(prefill_inputs(device, capacity=768) | {"bias": as_mask(keep.to(device), kind)})


@pytest.mark.parametrize("kind", [BF16, FP32], ids=case_name)
def test_a_finite_fill_drops_no_key(device, kind):
    """The lowest float hides keys beside a live one, but a row of nothing else weighs all keys alike."""
    inputs = prefill_inputs(device, batch=3)
    bias = torch.full((3, 1, 150, 300), torch.finfo(kind).min, dtype=kind, device=device)
    bias[0, ..., 290:] = 0
    bias[1, ..., :100, :10] = 0
    out, _ = check_prefill(inputs | {"bias": bias})
    assert_matches(out[2], prefill_oracle(**inputs | {"scale": 0.0})[0][2])


def _mean_key_seen(device, capacity, queries, **options):
    """With equal logits and `V[j] = j`, each query's result is the mean position of the keys that it saw."""
    inputs = prefill_inputs(device, batch=1, queries=queries, capacity=capacity, **options)
    inputs["q"].zero_()
    inputs["v"].copy_(torch.arange(capacity, device=device).view(capacity, 1))
    return check_prefill(inputs)[0][0, 0, :, 0].tolist()


@pytest.mark.parametrize("window, mean", [(1, 9), (4, 7.5), (10, 4.5), (11, 4.5), (2**40, 4.5)], ids=str)
def test_window_counts_the_querys_own_token(device, window, mean):
    assert _mean_key_seen(device, 10, 1, window=window) == [mean]


def test_causal_is_aligned_to_the_last_key(device):
    assert _mean_key_seen(device, 10, 4, causal=True) == [3, 3.5, 4, 4.5]


def test_neither_a_window_nor_a_length_implies_causal(device):
    assert _mean_key_seen(device, 10, 4, window=2) == [7, 7.5, 8, 8.5]
    assert _mean_key_seen(device, 200, 4, lengths=[10]) == [4.5] * 4


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_a_live_slot_reaches_its_own_sequence_and_no_other(device, name):
    inputs = prefill_inputs(device)
    expected, _ = prefill_oracle(**inputs)
    inputs[name][1, :, 0] = math.nan
    out = cutlass_ops.attention(**inputs)
    assert out[1, :, 0].isnan().all()
    assert_matches(out[:1], expected[:1])


def test_rows_before_the_first_key_give_zero_and_minus_infinity(device):
    out, lse = check_prefill(prefill_inputs(device, lengths=[0, 2], causal=True))
    has_no_key = (torch.arange(150) < torch.tensor([150, 148]).view(2, 1, 1)).expand(2, 4, 150)
    assert torch.equal(lse.isneginf().cpu(), has_no_key)
    assert torch.equal((out == 0).all(-1).cpu(), has_no_key)


@pytest.mark.parametrize(
    "options",
    [
        dict(batch=0),
        dict(heads=0),
        dict(queries=0),
        dict(capacity=0),
        dict(capacity=0, bias=torch.bool),
        dict(capacity=0, lengths=[0, 5], page_size=16),
    ],
    ids=case_name,
)
def test_zero_sizes(device, options):
    inputs = prefill_inputs(device, return_lse=True, **options)
    assert same_bits(cutlass_ops.attention(**inputs), check_prefill(inputs))


@dense_and_paged
def test_bad_lengths_are_clamped(device, page_size):
    check_prefill(prefill_inputs(device, lengths=[-1, 305, 2**31 - 1, -(2**31)], page_size=page_size, causal=True))


def test_bad_64_bit_lengths_and_page_numbers_do_not_wrap(device):
    inputs = prefill_inputs(device, lengths=[2**32 + 5, 5 - 2**32, 300], index_dtype=torch.int64, page_size=16)
    inputs["page_table"][2, 3] += 2**32
    check_prefill(inputs)


@pytest.mark.parametrize("page_size", [1, 16, 256], ids="page_size={}".format)
def test_a_page_outside_the_pool_reads_as_zeros(device, page_size):
    inputs = prefill_inputs(device, lengths=[300] * 5, queries=20, page_size=page_size)
    inputs["page_table"][:, 1] = torch.tensor([-1, len(inputs["k"]), 2**31 - 1, -(2**31), 2**28], dtype=torch.int32)
    check_prefill(inputs | {name: restride(inputs[name], offset=inputs[name][0].numel()) for name in "kv"})


def test_a_pool_without_pages_reads_as_zeros(device):
    inputs = prefill_inputs(device, lengths=LENGTHS, page_size=16)
    out, _ = check_prefill(inputs | {name: inputs[name][:0] for name in "kv"})
    assert (out == 0).all()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_a_view_does_not_reuse_the_kernel_of_the_fast_layout_wrongly(device, name, view):
    inputs = prefill_inputs(device, queries=40, capacity=144, bias=BF16, bias_shape=(2, 4, 40, 144))
    check_prefill(inputs)
    check_prefill(inputs | {name: VIEWS[view](inputs[name])})


@pytest.mark.parametrize("name", ["seqlens", "page_table", "bias"])
def test_small_tensors_may_be_strided_and_misaligned(device, name):
    inputs = prefill_inputs(device, **EVERYTHING)
    check_prefill(inputs | {name: restride(inputs[name], [3 * step for step in inputs[name].stride()], offset=1)})


def test_shared_pages_with_tokens_before_heads_and_k_beside_v(device):
    inputs = prefill_inputs(device, lengths=LENGTHS, page_size=16)
    pool = torch.stack([inputs[name].transpose(1, 2) for name in "kv"], dim=1).contiguous()
    shared = inputs["page_table"][:1].expand(2, -1)
    check_prefill(inputs | {"k": pool[:, 0].transpose(1, 2), "v": pool[:, 1].transpose(1, 2), "page_table": shared})


def test_a_dimension_of_size_one_may_have_any_stride(device):
    inputs = prefill_inputs(device, batch=1, kv_heads=1, queries=1)
    strides = {"q": (3, 128, 5, 1), "k": (1, 7, 128, 1), "v": (9, 1, 128, 1)}
    check_prefill(inputs | {name: restride(inputs[name], new) for name, new in strides.items()})


def test_output_with_tokens_before_heads(device):
    inputs = prefill_inputs(device)
    check_prefill(inputs, out_strides=tokens_before_heads(inputs["q"]).stride())


def test_a_pool_past_2_to_the_31(device):
    inputs = prefill_inputs(device, lengths=[40, 64], capacity=64, queries=20, heads=8, kv_heads=8, page_size=16)
    first = 131073 - len(inputs["k"]) + 4
    pool = torch.empty(131073 + 4, 16, 8, 128, dtype=BF16, device=device).transpose(1, 2)
    pool[first:] = inputs["k"]
    inputs["page_table"] += first
    assert int(inputs["page_table"][1].max()) * pool.stride(0) >= 2**31
    check_prefill(inputs | {"k": pool, "v": pool})


@pytest.mark.parametrize("name", ["q", "k", "bias"])
def test_a_dense_tensor_past_2_to_the_31(device, name):
    inputs = prefill_inputs(device, queries=20, capacity=144, bias=BF16)
    near = inputs[name]
    spread = torch.empty_strided(near.shape, (2**31, *near.stride()[1:]), dtype=BF16, device=device)
    check_prefill(inputs | {name: spread.copy_(near)})


def test_a_batch_past_65535(device):
    inputs = prefill_inputs(device, batch=5, queries=2, capacity=2, heads=1, kv_heads=1, head_size=64)
    out = cutlass_ops.attention(**{name: x.repeat(13108, 1, 1, 1) for name, x in inputs.items()})
    for extreme in out.unflatten(0, (13108, 5)).aminmax(dim=0):
        assert_matches(extreme, prefill_oracle(**inputs)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_waits_for_the_kernel_that_writes_its_input(cuda, name):
    """Back-to-back launches may overlap, and the earlier one may be the writer of any input."""
    writer = prefill_inputs(cuda, queries=128, capacity=4000, scale=0.5, seed=1)
    inputs = prefill_inputs(cuda, queries=128, capacity=128, kv_heads=4, bias=BF16)

    def chain():
        written = cutlass_ops.attention(**writer)
        return written, cutlass_ops.attention(**inputs | {name: written})

    graph, (written, out) = capture(chain)
    for _ in range(5):
        writer["v"].mul_(-1.1)
        graph.replay()
        assert_matches(out, prefill_oracle(**inputs | {name: written})[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        dict(causal=True, window=1000),
        dict(bias=torch.bool),
        dict(bias=BF16, bias_shape=(1, 1, 1, 4096)),
        dict(bias=torch.bool, capacity=4099),
        dict(dropout_p=0.1),
        dict(lengths=[4096], page_size=16, causal=True),
    ],
    ids=case_name,
)
def test_nothing_of_queries_by_keys_is_allocated_and_no_input_is_copied(cuda, options):
    inputs = prefill_inputs(cuda, **dict(batch=1, queries=4096, capacity=4096) | options)
    inputs |= {name: tokens_before_heads(inputs[name]) for name in "qkv"}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out, _ = torch.ops.cutlass_ops.attention(**inputs)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < out.nbytes + inputs["k"].nbytes / 2
