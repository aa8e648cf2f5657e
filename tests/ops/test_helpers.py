"""The checks themselves: they pass the hardware's arithmetic, and fail small faults."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    Guarded,
    assert_matches,
    attention_inputs,
    attention_oracle,
    case_name,
    scaled_mm_inputs,
    scaled_mm_oracle,
)


def truncating_matmul(a, b, promote_every):
    """A model of FP8 tensor cores: 32 terms and the running sum at a time, each cut to 13 bits below the largest."""

    def cut(values, largest):
        unit = torch.exp2(largest.clamp(min=2.0**-60).log2().floor() - 13)
        return (values / unit).trunc() * unit

    total = 0
    for a_part, b_part in zip(a.float().split(promote_every, 1), b.float().split(promote_every, 0), strict=True):
        running = torch.zeros(len(a), 1, b.shape[1])
        for a_step, b_step in zip(a_part.split(32, 1), b_part.split(32, 0), strict=True):
            terms = torch.cat([running, a_step[:, :, None] * b_step], dim=1)
            running = cut(terms, terms.abs().amax(1, keepdim=True)).sum(1, keepdim=True)
            running = cut(running, running.abs())
        total = total + running[:, 0]
    return total


@pytest.mark.parametrize("fast_accum", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize("k", [16, 128, 4096], ids="k={}".format)
def test_the_matmul_check_passes_truncating_tensor_cores(k, fast_accum):
    inputs = scaled_mm_inputs(32, 128, k, "cpu", out_dtype=FP32, fast_accum=fast_accum)
    product = truncating_matmul(inputs["a"], inputs["b"], k if fast_accum else 128)
    assert_matches(product * inputs["scale_a"] * inputs["scale_b"], scaled_mm_oracle(**inputs))


def test_the_exact_matmul_check_fails_fast_accumulation():
    inputs = scaled_mm_inputs(32, 128, 4096, "cpu", out_dtype=FP32)
    out = truncating_matmul(inputs["a"], inputs["b"], 4096) * inputs["scale_a"] * inputs["scale_b"]
    with pytest.raises(AssertionError, match="worst row"):
        assert_matches(out, scaled_mm_oracle(**inputs))


@pytest.mark.parametrize("factor", [1.03, math.nan, math.inf])
def test_one_wrong_element_fails_and_its_row_is_named(factor):
    inputs = scaled_mm_inputs(300, 64, 256, "cpu")
    out = cutlass_ops.scaled_mm(**inputs)
    out[123, out[123].argmax()] *= factor
    with pytest.raises(AssertionError, match=r"worst row \[123\]"):
        assert_matches(out, scaled_mm_oracle(**inputs))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=case_name)
@pytest.mark.parametrize("scale", [0.09, 0.5, 8.0], ids="scale={}".format)
def test_the_attention_check_passes_rounded_weights(dtype, scale):
    inputs = attention_inputs("cpu", kv_heads=8, queries=16, dtype=dtype, scale=scale)
    logits = inputs["q"].float() @ inputs["k"].float().mT * scale
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    out = weights.to(dtype).float() @ inputs["v"].float() / weights.sum(-1, keepdim=True)
    assert_matches(out.to(dtype), attention_oracle(**inputs)[0])


def test_the_attention_check_misses_no_single_key_of_thousands():
    inputs = attention_inputs("cpu", lengths=[4000], capacity=4000)
    out, lse = cutlass_ops.decode_attention(**inputs | {"seqlens": inputs["seqlens"] - 1}, return_lse=True)
    for actual, expected in zip((out, lse), attention_oracle(**inputs), strict=True):
        with pytest.raises(AssertionError, match="worst row"):
            assert_matches(actual, expected)


@pytest.mark.parametrize("offset", [-1, 4, 14], ids=["before", "between-rows", "after"])
def test_a_stray_write_breaks_the_guard(offset):
    out = Guarded((3, 4), BF16, "cpu", strides=(5, 1))
    assert out.tensor.isnan().all()
    out.tensor.zero_()
    out.assert_intact()
    out.tensor.as_strided((), (), out.tensor.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match="outside the output"):
        out.assert_intact()
