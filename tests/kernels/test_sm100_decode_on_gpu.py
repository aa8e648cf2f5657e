"""Blackwell's decode kernel against float64. On Hopper, all of it but its tcgen05 instructions."""

import functools

import pytest
import torch

from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.runtime import dispatch, table
from cutlass_ops.kernels.sm100 import decode_attention
from cutlass_ops.kernels.sm100.decode import config
from tests.card import CARD
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, attention_inputs, case_name, check_attention, same_bits
from tests.kernels.sm100_decode import on_hopper

pytestmark = pytest.mark.gpu

LENGTHS = [1100, 0, 1, 700, 129, 1024]
needs_blackwell = pytest.mark.skipif(not (CARD and table.BLACKWELL.serves(CARD.arch)), reason="needs a Blackwell GPU")


def _hopper_spec(features, rows, copy_bytes):
    return on_hopper(config.choose(features, rows, copy_bytes, "sm100"))


@pytest.fixture(
    params=[pytest.param("tcgen05", marks=needs_blackwell), pytest.param("loops", marks=pytest.mark.hopper)]
)
def device(request, cuda, monkeypatch):
    is_real = request.param == "tcgen05"
    launch = decode_attention.launch if is_real else functools.partial(decode_host.launch, choose=_hopper_spec)
    monkeypatch.setattr(dispatch, "kernel_for", lambda op, device: launch)
    return cuda


@pytest.mark.parametrize(
    "spec", table.BLACKWELL.specs("decode_attention", "sm100"), ids=lambda s: f"{s.name}-{s.features.cache}"
)
def test_every_config(device, spec):
    features = spec.features
    for num_splits in (None, 1, 3):  # With one split, a CTA goes round its pipeline several times.
        inputs = attention_inputs(
            device, heads=6, queries=spec.rows // 3, head_size=features.head_size, dtype=features.q,
            cache=features.cache, capacity=1100, lengths=LENGTHS, num_splits=num_splits,
        )  # fmt: skip
        assert same_bits(check_attention(inputs), check_attention(inputs))


@pytest.mark.parametrize(
    "options",
    [
        dict(window=300, scale=0.11, queries=3),
        dict(window=1, scale=-0.2),
        dict(queries=16, heads=14, causal=False, return_lse=False),
        dict(lengths=[i * 37 % 300 for i in range(400)], capacity=300),
        dict(head_size=8),
        dict(head_size=136, page_size=1),
        dict(mask=torch.bool),
        dict(mask=torch.bool, heads=64),
        dict(mask=BF16, queries=5, mask_shape=(6, 8, 5, 1100)),
        dict(cache=E5M2, dtype=FP16, head_size=72, v_scale="head"),
        dict(
            queries=3, cache=E4M3, k_scale="head", v_scale="tensor", mask=FP32, sinks=FP32, page_size=16, scale=0.11,
            window=150, softcap=3.0, index_dtype=torch.int64,
        ),
    ],
    ids=lambda options: case_name({name: value for name, value in options.items() if name != "lengths"}),
)  # fmt: skip
def test_the_arguments(device, options):
    check_attention(attention_inputs(device, **dict(lengths=LENGTHS, capacity=1100) | options))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_an_fp8_cache_keeps_the_range_of_q(device, size):
    inputs = attention_inputs(device, lengths=LENGTHS, capacity=1100, cache=E4M3, scale=0.1 / size)

    check_attention(inputs | {"q": inputs["q"] * size})
