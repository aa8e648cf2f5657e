import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_ops
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    VIEWS,
    as_mask,
    assert_differs,
    assert_matches,
    attention_inputs,
    attention_oracle,
    capture,
    case_name,
    check_attention,
    poison,
    restride,
    same_bits,
    tokens_before_heads,
)

# Each new combination of dtypes, optional arguments and head size compiles a kernel, so most tests stay with
# attention_inputs' defaults: a batch of 3, 8 heads on 2, one query, 384 slots, a head size of 128.
LENGTHS = [384, 1, 201]
EVERYTHING = dict(
    queries=3, lengths=[384, 90, 201], cache=E4M3, k_scale="head", v_scale="head", mask=FP32, sinks=FP32, page_size=16,
    scale=0.11, window=150, softcap=3.0,
)  # fmt: skip
dense_and_paged = pytest.mark.parametrize("page_size", [None, 16], ids="page_size={}".format)
any_splits = pytest.mark.parametrize("num_splits", [None, 1, 7], ids="num_splits={}".format)
both_kinds_of_mask = pytest.mark.parametrize("kind", [torch.bool, BF16], ids=case_name)


def with_mask(inputs, keep, kind):
    """Adds a mask of `[B, S]`, and puts NaN in the slots that it drops."""
    keep = keep.to(inputs["q"].device)
    poisoned = {name: poison(inputs[name], ~keep[:, None, :, None]) for name in "kv"}
    return inputs | poisoned | {"mask": as_mask(keep[:, None, None, :], kind)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(return_lse=False),
        dict(lengths=LENGTHS),
        dict(lengths=LENGTHS, dtype=FP16),
        dict(lengths=LENGTHS, index_dtype=torch.int64, page_size=16),
        dict(lengths=LENGTHS, cache=E4M3),
        dict(lengths=LENGTHS, cache=E4M3, k_scale="tensor", v_scale="head"),
        dict(lengths=LENGTHS, cache=E5M2, k_scale="head", v_scale="tensor", dtype=FP16, head_size=64),
        dict(lengths=LENGTHS, cache=E5M2, v_scale="head", head_size=72),
        dict(lengths=LENGTHS, cache=E4M3, dtype=FP16, head_size=256, page_size=1),
        dict(lengths=LENGTHS, k_scale="head"),
        dict(lengths=LENGTHS, sinks=BF16),
        dict(lengths=LENGTHS, softcap=2.0),
        dict(lengths=LENGTHS, softcap=50.0),
        dict(lengths=LENGTHS, mask=torch.bool),
        dict(mask=torch.bool),
        dict(mask=BF16),
        dict(mask=FP16, dtype=FP16),
        dict(mask=FP32),
        dict(window=100),
        dict(scale=0.0),
        dict(scale=-0.2, lengths=LENGTHS),
        dict(scale=8.0, lengths=LENGTHS),
        dict(queries=4, causal=True),
        dict(queries=4, lengths=LENGTHS, causal=False),
        dict(queries=4, lengths=LENGTHS, causal=False, window=2),
        dict(queries=4, lengths=LENGTHS, window=70),
        EVERYTHING,
    ],
    ids=case_name,
)
def test_matches_float64(device, options):
    inputs = attention_inputs(device, **{"return_lse": True} | options)
    out, lse = check_attention(inputs)
    assert same_bits(cutlass_ops.decode_attention(**inputs), out if lse is None else (out, lse))


@pytest.mark.parametrize("causal", [False, True], ids="causal={}".format)
def test_agrees_with_sdpa_given_a_mask_aligned_to_the_last_key(causal):
    inputs = attention_inputs("cpu", queries=4, capacity=50, causal=causal)
    mask = torch.ones(4, 50, dtype=torch.bool).tril(46) if causal else None
    sdpa = F.scaled_dot_product_attention(*(inputs[name].double() for name in "qkv"), mask, enable_gqa=True)
    torch.testing.assert_close(attention_oracle(**inputs)[0].value, sdpa)


@pytest.mark.parametrize(
    "name",
    "q k v seqlens mask page_table scale window causal softcap sinks k_scale v_scale".split(),  # noqa: SIM905
)
def test_each_argument_changes_the_result(device, name):
    inputs = attention_inputs(device, **EVERYTHING | {"lengths": [384] * 3})
    other = {"scale": 0.2, "window": 20, "causal": False, "softcap": 1.0}
    changed = other[name] if name in other else inputs[name].float().roll(1, 0).to(inputs[name].dtype)
    if name == "seqlens":
        changed = changed - 30
    if name in "kv":
        changed = (-inputs[name].float()).to(E4M3)
    out, _ = check_attention(inputs | {name: changed})
    assert_differs(out, attention_oracle(**inputs)[0])


@pytest.mark.parametrize("head_size", [8, 40, 64, 72, 96, 136, 192, 248, 256], ids="head_size={}".format)
def test_head_size(device, head_size):
    check_attention(attention_inputs(device, lengths=LENGTHS, head_size=head_size))


@pytest.mark.parametrize(
    "ratio, queries",
    [(1, 1), (2, 1), (5, 1), (6, 1), (7, 1), (8, 1), (16, 1), (71, 1), (1, 16), (4, 2), (5, 3), (7, 9), (16, 16)],
    ids=str,
)
def test_gqa_ratio_and_queries(device, ratio, queries):
    check_attention(attention_inputs(device, lengths=[384, 5, 201], heads=2 * ratio, queries=queries))


def test_the_most_rows_with_the_largest_head(device):
    check_attention(attention_inputs(device, lengths=LENGTHS, heads=32, queries=16, head_size=256))


@pytest.mark.parametrize("page_size", [1, 2, 8, 16, 64, 512], ids="page_size={}".format)
def test_page_size(device, page_size):
    check_attention(attention_inputs(device, lengths=[1000, 1, 513, 0], capacity=1000, page_size=page_size))


@dense_and_paged
@any_splits
def test_lengths_around_every_tile_edge(device, page_size, num_splits):
    lengths = [edge + step for edge in (1, 8, 16, 32, 64, 128, 192, 256, 383) for step in (-1, 0, 1)]
    check_attention(attention_inputs(device, lengths=lengths, page_size=page_size, num_splits=num_splits))


@pytest.mark.parametrize("capacity", [1, 7, 65, 1001], ids="capacity={}".format)
@pytest.mark.parametrize("mask", [None, torch.bool, BF16], ids=case_name)
def test_odd_capacity(device, capacity, mask):
    check_attention(attention_inputs(device, capacity=capacity, mask=mask))


@any_splits
def test_one_long_sequence_among_short_ones(device, num_splits):
    check_attention(attention_inputs(device, lengths=[3, 20000, 0, 700], capacity=20000, num_splits=num_splits))


@pytest.mark.parametrize("num_splits", [None, 9, 33, 200], ids="num_splits={}".format)
@pytest.mark.parametrize("head_size", [8, 72, 256], ids="head_size={}".format)
def test_many_splits_of_many_rows(device, head_size, num_splits):
    options = dict(lengths=[13000, 600, 0], capacity=13000, heads=8, kv_heads=1, queries=3, head_size=head_size)
    check_attention(attention_inputs(device, num_splits=num_splits, **options))


def test_more_sequences_than_the_chip_has_multiprocessors(device):
    check_attention(attention_inputs(device, lengths=[i * 37 % 131 for i in range(300)], capacity=130))


@pytest.mark.parametrize(
    "shape", [(), (384,), (4, 384), (8, 1, 384), (3, 1, 1, 384), (3, 8, 4, 384), (3, 8, 4, 1)], ids=str
)
@both_kinds_of_mask
def test_mask_broadcasts(device, shape, kind):
    check_attention(attention_inputs(device, queries=4, mask=kind, mask_shape=shape))


@both_kinds_of_mask
@any_splits
def test_mask_with_left_padding_holes_and_nan_in_the_dropped_slots(device, kind, num_splits):
    slot = torch.arange(3000)
    keep = torch.stack(
        [
            slot < 750,
            (slot >= 1301) & (slot < 2050),
            (slot < 4) | (slot >= 2900),
            slot // 200 % 3 == 1,
            slot % 2 == 0,
            slot == 2999,
            slot < 0,
        ]
    )
    check_attention(with_mask(attention_inputs(device, batch=7, capacity=3000, num_splits=num_splits), keep, kind))


@both_kinds_of_mask
def test_each_head_keeps_its_own_part_of_the_cache(device, kind):
    inputs = attention_inputs(device, capacity=2048)
    keep = torch.arange(2048, device=device) // 256 == torch.arange(8, device=device).view(8, 1, 1)
    check_attention(inputs | {"mask": as_mask(keep, kind)})


@pytest.mark.parametrize("kind", [BF16, FP32], ids=case_name)
@any_splits
def test_a_finite_fill_drops_no_key(device, kind, num_splits):
    """The lowest float hides keys beside a live one, but a row of nothing else weighs all keys alike."""
    inputs = attention_inputs(device, num_splits=num_splits)
    mask = torch.full((3, 1, 1, 384), torch.finfo(kind).min, dtype=kind, device=device)
    mask[0, ..., 300:] = 0
    mask[1, ..., :10] = 0
    out, _ = check_attention(inputs | {"mask": mask})
    assert_matches(out[2], attention_oracle(**inputs | {"scale": 0.0})[0][2])


def _counting_values(device, length, queries=1):
    """Equal logits and `V[j] = j`, so the result is the mean position of the keys that were seen."""
    inputs = attention_inputs(device, batch=1, queries=queries, capacity=length)
    inputs["q"].zero_()
    inputs["v"].copy_(torch.arange(length, device=device).view(length, 1))
    return inputs


@pytest.mark.parametrize("window, mean", [(1, 9), (4, 7.5), (10, 4.5), (11, 4.5), (2**40, 4.5)], ids=str)
def test_window_counts_the_querys_own_token(device, window, mean):
    out, _ = check_attention(_counting_values(device, 10) | {"window": window})
    assert (out == mean).all()


def test_causal_is_aligned_to_the_last_key(device):
    out, _ = check_attention(_counting_values(device, 10, queries=4) | {"causal": True})
    assert out[0, 0, :, 0].tolist() == [3, 3.5, 4, 4.5]


def test_capacity_is_not_taken_for_the_length(device):
    seqlens = torch.tensor([10], dtype=torch.int32, device=device)
    out, _ = check_attention(_counting_values(device, 200) | {"seqlens": seqlens})
    assert (out == 4.5).all()


@pytest.mark.parametrize("window", [1, 63, 64, 65, 129], ids="window={}".format)
@pytest.mark.parametrize("queries", [1, 4], ids="queries={}".format)
def test_nan_before_the_window_does_not_leak(device, window, queries):
    inputs = attention_inputs(device, lengths=LENGTHS, queries=queries, window=window)
    first_seen = inputs["seqlens"].view(3, 1, 1, 1) - queries - window + 1
    too_old = torch.arange(384, device=device).view(384, 1) < first_seen
    check_attention(inputs | {name: poison(inputs[name], too_old) for name in "kv"})


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_a_live_slot_reaches_its_own_sequence_and_no_other(device, name):
    inputs = attention_inputs(device, return_lse=True)
    expected, _ = attention_oracle(**inputs)
    inputs[name][0, :, 0] = math.nan
    out, _ = cutlass_ops.decode_attention(**inputs)
    assert out[0].isnan().all()
    assert_matches(out[1:], expected[1:])


@pytest.mark.parametrize("num_splits", [None, 1, 256], ids="num_splits={}".format)
def test_empty_sequences_and_splits_give_zero_and_minus_infinity(device, num_splits):
    out, lse = check_attention(attention_inputs(device, lengths=[0, 2, 0], queries=4, num_splits=num_splits))
    has_no_key = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]], dtype=torch.bool).view(3, 1, 4)
    assert torch.equal(lse.isneginf().cpu(), has_no_key.expand(3, 8, 4))
    assert torch.equal((out == 0).all(-1).cpu(), has_no_key.expand(3, 8, 4))


@both_kinds_of_mask
def test_a_batch_with_every_key_masked(device, kind):
    out, lse = check_attention(with_mask(attention_inputs(device), torch.zeros(3, 384, dtype=torch.bool), kind))
    assert (out == 0).all()
    assert lse.isneginf().all()


@any_splits
def test_a_sink_counts_once_and_alone_in_an_empty_sequence(device, num_splits):
    inputs = attention_inputs(device, lengths=[0, 384, 5], sinks=BF16, num_splits=num_splits)
    inputs["sinks"][:2] = torch.tensor([-math.inf, 200])
    out, lse = check_attention(inputs)
    assert (out[0] == 0).all()
    torch.testing.assert_close(lse[0, :, 0], inputs["sinks"].float())


@pytest.mark.parametrize(
    "options",
    [
        dict(batch=0),
        dict(heads=0),
        dict(queries=0),
        dict(capacity=0),
        dict(capacity=0, mask=torch.bool),
        dict(capacity=0, lengths=[0, 5, 0], sinks=BF16),
        dict(capacity=0, lengths=[0, 5, 0], page_size=16),
    ],
    ids=case_name,
)
def test_zero_sizes(device, options):
    inputs = attention_inputs(device, return_lse=True, **options)
    assert same_bits(cutlass_ops.decode_attention(**inputs), check_attention(inputs))


def test_a_pool_without_pages_reads_as_zeros(device):
    inputs = attention_inputs(device, lengths=LENGTHS, page_size=16)
    out, _ = check_attention(inputs | {name: inputs[name][:0] for name in "kv"})
    assert (out == 0).all()


@dense_and_paged
def test_bad_lengths_are_clamped(device, page_size):
    check_attention(attention_inputs(device, lengths=[-1, 385, 2**31 - 1, -(2**31), 77], page_size=page_size))


def test_bad_64_bit_lengths_and_page_numbers_do_not_wrap(device):
    lengths = [2**32 + 5, 5 - 2**32, 384]
    inputs = attention_inputs(device, lengths=lengths, index_dtype=torch.int64, page_size=16)
    inputs["page_table"][2, 3] += 2**32
    check_attention(inputs)


@pytest.mark.parametrize("page_size", [1, 16, 512], ids="page_size={}".format)
def test_a_page_outside_the_pool_reads_as_zeros(device, page_size):
    inputs = attention_inputs(device, lengths=[1000] * 5, capacity=1000, page_size=page_size)
    bad_pages = [-1, len(inputs["k"]), 2**31 - 1, -(2**31), 2**28]
    inputs["page_table"][:, 1] = torch.tensor(bad_pages, dtype=torch.int32)
    check_attention(inputs | {name: restride(inputs[name], offset=inputs[name][0].numel()) for name in "kv"})


def test_sequences_may_share_pages(device):
    inputs = attention_inputs(device, lengths=[384, 100, 201], page_size=16)
    check_attention(inputs | {"page_table": inputs["page_table"][:1].expand(3, -1)})


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_a_view_does_not_reuse_the_kernel_of_the_fast_layout_wrongly(device, name, view):
    inputs = attention_inputs(device, queries=4, mask=torch.bool, mask_shape=(3, 8, 4, 384))
    check_attention(inputs)
    check_attention(inputs | {name: VIEWS[view](inputs[name])})
    check_attention(inputs)


@pytest.mark.parametrize("name", ["seqlens", "page_table", "mask", "sinks", "k_scale", "v_scale"])
def test_small_tensors_may_be_strided_and_misaligned(device, name):
    inputs = attention_inputs(device, **EVERYTHING)
    check_attention(inputs | {name: restride(inputs[name], [3 * step for step in inputs[name].stride()], offset=1)})


def test_pages_with_tokens_before_heads_and_k_beside_v(device):
    inputs = attention_inputs(device, lengths=LENGTHS, page_size=16)
    pool = torch.stack([inputs[name].transpose(1, 2) for name in "kv"], dim=1).contiguous()
    check_attention(inputs | {"k": pool[:, 0].transpose(1, 2), "v": pool[:, 1].transpose(1, 2)})


def test_a_dimension_of_size_one_may_have_any_stride(device):
    inputs = attention_inputs(device, batch=1, heads=4, kv_heads=1)
    strides = {"q": (3, 128, 5, 1), "k": (1, 7, 128, 1), "v": (9, 1, 128, 1)}
    check_attention(inputs | {name: restride(inputs[name], new) for name, new in strides.items()})


def test_output_withtokens_before_heads(device):
    inputs = attention_inputs(device, queries=4, lengths=LENGTHS)
    check_attention(inputs, out_strides=tokens_before_heads(inputs["q"]).stride())


def test_a_pool_past_2_to_the_31(device):
    inputs = attention_inputs(device, lengths=[40, 64], capacity=64, heads=32, kv_heads=8, page_size=16)
    first = 131073 - len(inputs["k"]) + 4
    for name in "kv":
        pool = torch.empty(131073 + 4, 16, 8, 128, dtype=BF16, device=device).transpose(1, 2)
        pool[first:] = inputs[name]
        inputs[name] = pool
    inputs["page_table"] += first
    assert int(inputs["page_table"][1].max()) * pool.stride(0) >= 2**31
    check_attention(inputs)


@pytest.mark.parametrize("strides", [(2**30, 384 * 128, 128, 1), (128, 3 * 128, 2**31 // 300 // 8 * 8, 1)], ids=str)
def test_a_dense_cache_past_2_to_the_31(device, strides):
    inputs = attention_inputs(device)
    spread = torch.empty_strided(inputs["k"].shape, strides, dtype=BF16, device=device).copy_(inputs["k"])
    check_attention(inputs | {"k": spread, "v": spread})


@pytest.mark.parametrize("num_splits", [None, 2], ids="num_splits={}".format)
def test_a_batch_past_65535(device, num_splits):
    inputs = attention_inputs(device, lengths=[2, 0, 1, 2, 1], capacity=2, heads=1, kv_heads=1, head_size=64)
    repeated = {name: x.repeat(13108, *[1] * (x.ndim - 1)) for name, x in inputs.items()}
    out, _ = cutlass_ops.decode_attention(**repeated, num_splits=num_splits, return_lse=True)
    out = out.unflatten(0, (13108, 5))
    assert_matches(out.amin(0), attention_oracle(**inputs)[0])
    assert_matches(out.amax(0), attention_oracle(**inputs)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("num_splits", [1, 3, 16], ids="num_splits={}".format)
@pytest.mark.parametrize("options", [{}, dict(page_size=16), dict(mask=torch.bool)], ids=case_name)
def test_with_num_splits_a_sequence_ignores_the_rest_of_the_batch(cuda, num_splits, options):
    lengths = [3000, 17, 1500, 0] + [2500] * 8
    inputs = attention_inputs(cuda, lengths=lengths, capacity=3000, num_splits=num_splits, return_lse=True, **options)
    out, lse = cutlass_ops.decode_attention(**inputs)
    batched = {"q", "seqlens", "page_table"} if "page_size" in options else {"q", "k", "v", "seqlens", "mask"}
    for part in (slice(0, 1), slice(1, 2), slice(2, 5)):
        alone = {name: value[part] if name in batched else value for name, value in inputs.items()}
        assert same_bits(cutlass_ops.decode_attention(**alone), (out[part], lse[part]))


@pytest.mark.gpu
def test_num_splits_changes_the_order_of_the_sum(cuda):
    inputs = attention_inputs(cuda, lengths=[3000] * 3, capacity=3000)
    assert not same_bits(check_attention(inputs | {"num_splits": 1}), check_attention(inputs | {"num_splits": 7}))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_waits_for_the_kernel_that_writes_its_input(cuda, name):
    """Back-to-back launches overlap, and the earlier one may be the writer of the cache."""
    writer = attention_inputs(cuda, queries=4, lengths=[4000] * 3, capacity=4000, scale=0.5, num_splits=1, seed=1)
    inputs = attention_inputs(cuda, queries=4, kv_heads=8, capacity=4)

    def chain():
        written, _ = cutlass_ops.decode_attention(**writer, return_lse=True)
        return written, cutlass_ops.decode_attention(**inputs | {name: written}, return_lse=True)[0]

    graph, (written, out) = capture(chain)
    for _ in range(5):
        writer["v"].mul_(-1.1)
        graph.replay()
        assert_matches(out, attention_oracle(**inputs | {name: written})[0])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["dense", "tokens-before-heads", "sliced", "paged", "fp8", "masked"])
def test_the_cache_is_not_copied(cuda, layout):
    options = {"paged": dict(page_size=16), "fp8": dict(cache=E4M3), "masked": dict(mask=torch.bool)}.get(layout, {})
    inputs = attention_inputs(cuda, lengths=[32768] * 4, capacity=32768, return_lse=True, **options)
    view = {"tokens-before-heads": tokens_before_heads, "sliced": lambda x: x[:, :, 5:-8]}.get(layout, lambda x: x)
    inputs |= {name: view(inputs[name]) for name in "kv"}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    cutlass_ops.decode_attention(**inputs)
    assert torch.cuda.max_memory_allocated() - before < inputs["k"].nbytes / 2
