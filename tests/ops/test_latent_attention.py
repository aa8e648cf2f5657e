"""`latent_attention`: its reference and its kernels against float64, and what it refuses."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT32,
    assert_passes_opcheck,
    assert_refused,
    assert_replays_follow,
    blank,
    case_name,
    restride,
)
from tests.latent import check_latent, latent_inputs

SMALL = dict(heads=2, latent=32, rope=8, own=16, values=24, capacity=20)
FORMS = pytest.mark.parametrize(
    "options",
    [
        dict(lengths=[0, 1, 33, 2**31 - 1], capacity=700),
        dict(lengths=[300, 17], page_size=16, is_joint=True, num_splits=1),
        dict(lengths=[2100], capacity=2200, weight="plain"),
        dict(heads=32, lengths=[384, 65], weight="block"),
        dict(heads=128, lengths=[200, 64], page_size=64),
        dict(heads=20, queries=3, lengths=[2, 300], weight="row", own=192, values=256),
        dict(mask=torch.bool, weight="tensor"),
        dict(heads=3, queries=2, mask=FP32, mask_shape=(3, 3, 2, 384), latent=80, rope=24, dtype=FP16),
        dict(capacity=0, weight="plain"),
    ],
    ids=case_name,
)


@FORMS
def test_matches_float64(device, options):
    check_latent(latent_inputs(device, **options))


@pytest.mark.gpu
@FORMS
def test_triton_matches_float64(cuda, options, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_KERNELS", "triton")
    check_latent(latent_inputs(cuda, **options))


def test_misaligned_tensors_and_pages_outside_the_pool(device):
    inputs = latent_inputs(device, lengths=[64], capacity=64, page_size=16, weight="plain")
    inputs["page_table"][0, 1:3] = torch.tensor([-1, len(inputs["k"])])
    check_latent(inputs | {name: restride(inputs[name], offset=1) for name in ("q", "q_rope", "k", "k_rope", "weight")})


@pytest.mark.gpu
def test_a_graph_follows_its_inputs(cuda):
    def make(seed):
        return latent_inputs(cuda, lengths=[300 - 200 * seed, 40], weight="plain", seed=seed)

    assert_replays_follow(cutlass_ops.latent_attention, make)


def test_the_fake_agrees_with_the_op():
    assert_passes_opcheck(torch.ops.cutlass_ops.latent_attention.default, latent_inputs("cpu", **SMALL, weight="row"))


@pytest.mark.parametrize(
    "error, change",
    [
        (TypeError, dict(q=blank(FP32, 3, 2, 1, 16))),
        (ValueError, dict(q=blank(BF16, 3, 2, 17, 16))),
        (ValueError, dict(q=blank(BF16, 3, 2, 1, 16), weight=None, weight_scale=None)),
        (TypeError, dict(q_rope=blank(FP16, 3, 2, 1, 8))),
        (ValueError, dict(q_rope=blank(BF16, 3, 1, 1, 8))),
        (ValueError, dict(q_rope=blank(BF16, 3, 2, 1, 72))),
        (ValueError, dict(k=blank(BF16, 3, 2, 20, 32))),
        (ValueError, dict(k=blank(BF16, 3, 1, 20, 528))),
        (ValueError, dict(k_rope=blank(BF16, 3, 1, 19, 8))),
        (ValueError, dict(scale=math.nan)),
        (TypeError, dict(weight=blank(FP16, 80, 32), weight_scale=None)),
        (ValueError, dict(weight=blank(E4M3, 80, 48))),
        (ValueError, dict(weight=blank(E4M3, 32, 32))),
        (ValueError, dict(weight_scale=None)),
        (ValueError, dict(weight_scale=blank(FP32, 1, 80))),
        (ValueError, dict(seqlens=blank(INT32, 2))),
        (ValueError, dict(mask=blank(torch.bool, 19))),
        (ValueError, dict(num_splits=0)),
    ],
    ids=case_name,
)
def test_bad_input(error, change):
    inputs = latent_inputs("cpu", **SMALL, weight="row") | change
    assert_refused(cutlass_ops.latent_attention, inputs, next(iter(change)), error)
