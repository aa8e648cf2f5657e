"""Both attention ops on the Triton kernels, in the interpreter, against float64."""

import functools
import math

import pytest
import torch

from cutlass_ops.kernels.runtime import table
from cutlass_ops.kernels.runtime.target import named_target
from tests.helpers import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    as_mask,
    attention_inputs,
    case_name,
    check_attention,
    poison,
    restride,
    run_attention,
    same_bits,
)
from tests.portable.interpreter import interpreted
from tests.prefill import check_prefill, prefill_inputs

# The interpreter's time goes by programs and tiles.
few_queries = functools.partial(attention_inputs, "cpu", batch=2, heads=3, kv_heads=1, capacity=150)
many_queries = functools.partial(prefill_inputs, "cpu", batch=1, heads=2, kv_heads=1, queries=40, capacity=144)


def _decode(options):
    check_attention(few_queries(**options))


@pytest.mark.parametrize(
    "options",
    [
        dict(return_lse=False, kv_heads=3, batch=1),
        dict(capacity=300, lengths=[2**31 - 1, 65], dtype=FP16, softcap=50.0),
        dict(lengths=[-1, 70], queries=7, window=9, causal=False, sinks=BF16, num_splits=2, head_size=40),
        dict(batch=1, heads=1, capacity=2200, num_splits=34),
        dict(lengths=[150, 3], cache=E5M2, head_size=72, k_scale="tensor", v_scale="tensor", scale=-0.2),
        dict(mask=torch.bool, queries=2, mask_shape=(2, 1, 1, 150), window=70, head_size=256),
        dict(batch=1, capacity=70, head_size=512, num_splits=2),
        dict(capacity=0, lengths=[0, 5], mask=torch.bool, sinks=FP32, page_size=16),
        dict(
            heads=4, kv_heads=2, queries=3, lengths=[150, 90], cache=E4M3, k_scale="head", v_scale="head", mask=FP32,
            mask_shape=(2, 4, 3, 160), sinks=FP32, page_size=16, window=100, softcap=3.0, num_splits=2,
        ),
    ],
    ids=case_name,
)  # fmt: skip
def test_decode_matches_float64(options):
    interpreted(_decode, options)


def _decode_with_holes():
    slot = torch.arange(4200)
    keep = torch.stack([(slot < 4) | (slot >= 4090) & (slot % 3 > 0), slot < 0])
    inputs = few_queries(capacity=4200, num_splits=2)
    inputs |= {name: poison(inputs[name], ~keep[:, None, :, None]) for name in "kv"}
    _, lse = check_attention(inputs | {"mask": keep[:, None, None]})
    assert lse[1].isneginf().all()


def test_decode_reads_no_key_that_the_mask_drops():
    interpreted(_decode_with_holes)


def _decode_masked_rows():
    q, k, v = (few_queries(capacity=32)[name] for name in "qkv")
    mask = torch.tensor([True, False]).view(2, 1, 1, 1)
    for num_splits in (1, 2):
        out, _ = torch.ops.cutlass_ops.decode_attention(q, k, v, mask=mask, num_splits=num_splits, nan_if_masked=True)
        assert out[0].isfinite().all() and out[1].isnan().all()


def test_decode_can_give_nan_for_a_row_with_no_key():
    interpreted(_decode_masked_rows)


def _decode_alone():
    inputs = few_queries(lengths=[150, 140], num_splits=2)
    out, lse = run_attention(inputs)
    alone = {name: value[1:] if torch.is_tensor(value) else value for name, value in inputs.items()}
    assert same_bits(run_attention(alone), (out[1:], lse[1:]))


def test_with_num_splits_a_sequence_ignores_the_rest_of_the_batch():
    interpreted(_decode_alone)


def _prefill(options):
    check_prefill(many_queries(**options))


@pytest.mark.parametrize(
    "options",
    [
        dict(heads=1, queries=150, capacity=140, causal=True, dtype=FP16, head_size=72),
        dict(batch=2, heads=1, lengths=[-1, 130], window=20, return_lse=False, head_size=256),
        dict(batch=2, lengths=[70, 33], page_size=16, causal=True, dropout_p=0.3),
        dict(bias=BF16, bias_shape=(1, 2, 40, 144), scale=-0.2),
        dict(heads=1, capacity=70, head_size=192, value_size=120, softcap=2.0, causal=True),
        dict(heads=1, queries=20, capacity=40, head_size=512),
        dict(bias=FP32, bias_shape=(1, 67), capacity=67, causal=True),
        dict(bias=torch.bool, bias_shape=(2, 40, 1), capacity=20),
    ],
    ids=case_name,
)
def test_prefill_matches_float64(options):
    interpreted(_prefill, options)


def _prefill_with_holes(kind):
    slot, query = torch.arange(640), torch.arange(130).view(130, 1)
    keep = torch.where(query < 128, (slot >= 70) & (slot <= query), slot == 639)
    inputs = many_queries(heads=1, queries=130, capacity=640)
    inputs["v"][:, :, :64] = inputs["v"][:, :, 128:576] = math.nan
    check_prefill(inputs | {"bias": as_mask(keep, kind)})


@pytest.mark.parametrize("kind", [torch.bool, BF16], ids=case_name)
def test_prefill_reads_no_tile_that_the_bias_drops(kind):
    interpreted(_prefill_with_holes, kind)


def _bad_pages(make, check):
    inputs = make(batch=1, lengths=[64], capacity=64, page_size=16, index_dtype=torch.int64)
    inputs["page_table"][0, 1:] = torch.tensor([-1, len(inputs["k"]), 2**32])
    check(inputs | {name: restride(inputs[name], offset=inputs[name][0].numel()) for name in "kv"})


@pytest.mark.parametrize(
    "make, check", [(few_queries, check_attention), (many_queries, check_prefill)], ids=["decode", "prefill"]
)
def test_a_page_outside_the_pool_reads_as_zeros(make, check):
    interpreted(_bad_pages, make, check)


@pytest.mark.parametrize("masked", [False, True], ids="masked={}".format)
@pytest.mark.parametrize("saves_copy", [False, True], ids="saves_copy={}".format)
def test_decode_is_routed_where_it_saves_a_copy_or_has_a_mask(masked, saves_copy):
    module = table.PORTABLE.module("decode_attention")
    reason = module.loses_to_stock(named_target("sm80"), 16, 32, 8, 1, 8192, 128, masked, saves_copy)
    assert (reason is None) == (masked or saves_copy)
