"""Bad input raises an error that names the argument, what came and what is accepted."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import (
    BF16,
    E4M3,
    FP16,
    FP32,
    assert_refused,
    attention_inputs,
    blank,
    case_name,
    scaled_mm_inputs,
    to_device,
)
from tests.prefill import prefill_inputs

INT32 = torch.int32


def refusals(*cases):
    """Each case is an error and the arguments that cause it. The message must name the first of them."""
    return pytest.mark.parametrize("error, change", cases, ids=[case_name(change) for _, change in cases])


@refusals(
    (TypeError, dict(a=blank(BF16, 4, 32))),
    (TypeError, dict(a=None)),
    (ValueError, dict(a=blank(E4M3, 2, 4, 32))),
    (TypeError, dict(b=blank(FP32, 32, 8))),
    (ValueError, dict(b=blank(E4M3, 8, 32))),
    (ValueError, dict(b=blank(E4M3, 32))),
    (TypeError, dict(scale_a=1.0)),
    (TypeError, dict(scale_a=blank(BF16, 4, 1))),
    (ValueError, dict(scale_a=blank(FP32, 4))),
    (ValueError, dict(scale_a=blank(FP32, 1, 4))),
    (TypeError, dict(scale_b=blank(torch.float64, 1, 8))),
    (ValueError, dict(scale_b=blank(FP32, 8, 1))),
    (TypeError, dict(bias=0.5)),
    (TypeError, dict(bias=blank(INT32, 8))),
    (ValueError, dict(bias=blank(BF16, 4, 8))),
    (ValueError, dict(bias=blank(BF16))),
    (ValueError, dict(activation="swish")),
    (TypeError, dict(activation=True)),
    (TypeError, dict(residual=blank(E4M3, 4, 8))),
    (ValueError, dict(residual=blank(BF16, 8, 4))),
    (ValueError, dict(azp=blank(INT32, 4, 1))),
    (ValueError, dict(azp_adj=blank(INT32, 1, 8))),
    (TypeError, dict(out_dtype=INT32)),
    (TypeError, dict(out_dtype="bfloat16")),
    (TypeError, dict(out_scale=2.0)),
    (TypeError, dict(out_scale=blank(FP16))),
    (ValueError, dict(out_scale=blank(FP32, 4, 1))),
    (TypeError, dict(fast_accum="no")),
)
def test_scaled_mm(device, error, change):
    inputs = scaled_mm_inputs(4, 8, 32, device) | to_device(change, device)
    assert_refused(cutlass_ops.scaled_mm, inputs, next(iter(change)), error)


PAGED = dict(seqlens=blank(INT32, 3), page_table=blank(INT32, 3, 2))


@refusals(
    (TypeError, dict(q=blank(FP32, 3, 8, 1, 64))),
    (ValueError, dict(q=blank(BF16, 3, 8, 64))),
    (ValueError, dict(q=blank(BF16, 3, 8, 17, 64))),
    (ValueError, dict(q=blank(BF16, 3, 8, 1, 60))),
    (ValueError, dict(q=blank(BF16, 3, 8, 1, 520))),
    (TypeError, dict(k=blank(FP16, 3, 2, 16, 64))),
    (ValueError, dict(k=blank(BF16, 2, 2, 16, 64))),
    (ValueError, dict(k=blank(BF16, 3, 3, 16, 64))),
    (ValueError, dict(k=blank(BF16, 3, 0, 16, 64))),
    (ValueError, dict(k=blank(BF16, 3, 2, 16, 32))),
    (ValueError, dict(k=blank(BF16, 5, 2, 12, 64), v=blank(BF16, 5, 2, 12, 64), **PAGED)),
    (TypeError, dict(v=None)),
    (TypeError, dict(v=blank(E4M3, 3, 2, 16, 64))),
    (ValueError, dict(v=blank(BF16, 3, 2, 15, 64))),
    (TypeError, dict(seqlens=[1, 2, 3])),
    (TypeError, dict(seqlens=blank(FP32, 3))),
    (ValueError, dict(seqlens=blank(INT32, 4))),
    (ValueError, dict(seqlens=None, page_table=blank(INT32, 3, 2))),
    (TypeError, dict(page_table=blank(FP32, 3, 2), seqlens=blank(INT32, 3))),
    (ValueError, dict(page_table=blank(INT32, 2, 2), seqlens=blank(INT32, 3))),
    (TypeError, dict(mask=blank(torch.int64, 16))),
    (ValueError, dict(mask=blank(torch.bool, 3, 16))),
    (ValueError, dict(mask=blank(torch.bool, 1, 3, 8, 1, 16))),
    (ValueError, dict(mask=blank(torch.bool, 16), **PAGED)),
    (TypeError, dict(scale=blank(FP32))),
    (ValueError, dict(scale=math.nan)),
    (TypeError, dict(window=(4, 0))),
    (TypeError, dict(window=True)),
    (ValueError, dict(window=0)),
    (TypeError, dict(causal="yes")),
    (ValueError, dict(softcap=0.0)),
    (ValueError, dict(softcap=math.inf)),
    (TypeError, dict(sinks=blank(INT32, 8))),
    (ValueError, dict(sinks=blank(FP32, 2))),
    (TypeError, dict(k_scale=0.5)),
    (ValueError, dict(k_scale=blank(FP32, 8))),
    (TypeError, dict(v_scale=blank(BF16, 2))),
    (ValueError, dict(num_splits=0)),
    (ValueError, dict(num_splits=257)),
    (TypeError, dict(num_splits=2.0)),
    (TypeError, dict(return_lse=1)),
)
def test_decode_attention(device, error, change):
    inputs = attention_inputs(device, capacity=16, head_size=64) | to_device(change, device)
    assert_refused(cutlass_ops.decode_attention, inputs, next(iter(change)), error)


@refusals(
    (TypeError, dict(q=blank(FP32, 3, 4, 20, 64))),
    (ValueError, dict(q=blank(BF16, 3, 4, 64))),
    (ValueError, dict(q=blank(BF16, 3, 4, 20, 60))),
    (ValueError, dict(q=blank(BF16, 3, 4, 20, 520))),
    (TypeError, dict(k=blank(E4M3, 3, 2, 16, 64))),
    (ValueError, dict(k=blank(BF16, 2, 2, 16, 64))),
    (ValueError, dict(k=blank(BF16, 3, 3, 16, 64))),
    (ValueError, dict(k=blank(BF16, 5, 2, 12, 64), v=blank(BF16, 5, 2, 12, 64), **PAGED)),
    (TypeError, dict(v=None)),
    (ValueError, dict(v=blank(BF16, 3, 2, 16, 72))),
    (ValueError, dict(v=blank(BF16, 3, 2, 16, 36))),
    (ValueError, dict(v=blank(BF16, 3, 2, 15, 32))),
    (ValueError, dict(softcap=0.0)),
    (TypeError, dict(bias=0.5)),
    (TypeError, dict(bias=blank(FP16, 20, 16))),
    (ValueError, dict(bias=blank(BF16, 16, 20))),
    (ValueError, dict(bias=blank(BF16, 2, 20, 16))),
    (ValueError, dict(bias=blank(torch.bool, 1, 3, 4, 20, 16))),
    (ValueError, dict(bias=blank(torch.bool, 16), **PAGED)),
    (ValueError, dict(dropout_p=-0.1)),
    (ValueError, dict(dropout_p=1.1)),
    (ValueError, dict(dropout_p=math.nan)),
    (TypeError, dict(dropout_p=None)),
    (TypeError, dict(dropout_p=True)),
    (TypeError, dict(causal=None)),
    (TypeError, dict(window=(4, 0))),
    (ValueError, dict(window=0)),
    (TypeError, dict(scale=blank(FP32))),
    (ValueError, dict(scale=math.inf)),
    (TypeError, dict(seqlens=blank(FP32, 3))),
    (ValueError, dict(seqlens=blank(INT32, 4))),
    (ValueError, dict(seqlens=None, page_table=blank(INT32, 3, 2))),
    (ValueError, dict(page_table=blank(INT32, 2, 2), seqlens=blank(INT32, 3))),
    (TypeError, dict(return_lse=1)),
)
def test_attention(device, error, change):
    inputs = prefill_inputs(device, batch=3, queries=20, capacity=16, head_size=64) | to_device(change, device)
    assert_refused(cutlass_ops.attention, inputs, next(iter(change)), error)


@refusals(
    (ValueError, dict(seed=None)),
    (ValueError, dict(dropout_p=0.0)),
    (TypeError, dict(seed=blank(INT32, 1))),
    (ValueError, dict(seed=blank(torch.int64, 2))),
)
def test_the_seed_of_the_pure_attention_op(device, error, change):
    inputs = prefill_inputs(device, dropout_p=0.1) | to_device(change, device)
    assert_refused(torch.ops.cutlass_ops.attention, inputs, "seed", error)


@pytest.mark.parametrize("name", ["k", "v", "bias", "seqlens", "page_table"])
def test_attention_with_a_tensor_on_another_device(device, name):
    inputs = prefill_inputs(device, lengths=[5], page_size=16, bias=BF16)
    inputs[name] = inputs[name].to("cpu" if device == "cuda" else "meta")
    assert_refused(cutlass_ops.attention, inputs, name, ValueError)


@pytest.mark.parametrize("name", ["b", "scale_a", "scale_b", "bias", "residual", "out_scale"])
def test_scaled_mm_with_a_tensor_on_another_device(device, name):
    inputs = scaled_mm_inputs(4, 8, 32, device, bias=BF16, residual=BF16, out_scale=2)
    inputs[name] = inputs[name].to("cpu" if device == "cuda" else "meta")
    assert_refused(cutlass_ops.scaled_mm, inputs, name, ValueError)


@pytest.mark.parametrize("name", ["k", "v", "seqlens", "mask", "page_table", "sinks", "k_scale", "v_scale"])
def test_decode_attention_with_a_tensor_on_another_device(device, name):
    inputs = attention_inputs(device, lengths=[5], page_size=16, mask=BF16, sinks=FP32, k_scale="head", v_scale="head")
    inputs[name] = inputs[name].to("cpu" if device == "cuda" else "meta")
    assert_refused(cutlass_ops.decode_attention, inputs, name, ValueError)


def test_the_error_survives_tracing():
    inputs = scaled_mm_inputs(4, 8, 32, "cpu") | {"bias": blank(BF16, 9)}
    with pytest.raises(Exception, match=r"bias has shape \[9\]; it must be \[N\]"):
        torch.compile(cutlass_ops.scaled_mm, backend="eager", fullgraph=True, dynamic=False)(**inputs)
