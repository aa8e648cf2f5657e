"""`latent_attention` on the Triton kernels: in the interpreter against float64, and compiled for cards."""

from unittest import mock

import pytest
import torch

import cutlass_ops
from cutlass_ops.kernels.portable.attend import config
from cutlass_ops.kernels.runtime.target import named_target
from tests.helpers import FP16, FP32, case_name
from tests.latent import check_latent, latent_inputs
from tests.portable.interpreter import SHARED_BYTES, compiled_for, interpreted


def _check(options):
    inputs = latent_inputs("cpu", **options)
    on_hopper = config.for_latent(named_target("sm90"), inputs["q"].shape[1:3].numel())
    with mock.patch.object(config, "for_latent", return_value=on_hopper):
        check_latent(inputs)


@pytest.mark.parametrize(
    "options",
    [
        dict(heads=2, lengths=[0, 70], capacity=80, page_size=16, is_joint=True, num_splits=2),
        dict(heads=35, queries=2, lengths=[40], capacity=40, num_splits=1),
        dict(
            heads=2, batch=1, capacity=40, mask=FP32, latent=80, rope=24, own=40, values=24, weight="plain", dtype=FP16
        ),
        dict(heads=2, batch=1, capacity=33, mask=torch.bool, latent=256, own=104, values=48, weight="block"),
        dict(heads=1, queries=9, lengths=[9, 20], capacity=20, latent=32, own=8, values=8, weight="row"),
    ],
    ids=case_name,
)
def test_matches_float64(options):
    interpreted(_check, options)


def test_it_fits_the_card_and_reads_the_cache_in_a_pipeline():
    inputs = latent_inputs("cpu", heads=64, weight="block", lengths=[300], page_size=64)
    kernels = compiled_for("sm90", cutlass_ops.latent_attention, **inputs)
    assert all(kernel.metadata.shared <= SHARED_BYTES["sm90"] for kernel in kernels)
    (main,) = [kernel for kernel in kernels if kernel.name.endswith("decode")]
    assert "cp.async.cg.shared.global" in main.asm["ptx"]
