"""The Triton attention kernels compile for cards that we cannot run, fit them, and read the cache in a pipeline."""

import pytest
import torch

from tests.helpers import E4M3, FP32, attention_inputs, case_name
from tests.portable.interpreter import SHARED_BYTES, compiled_for
from tests.prefill import prefill_inputs

PAGED = dict(lengths=[5, 300], page_size=16)


def assert_fit_and_pipelined(arch, kernels):
    assert all(kernel.metadata.shared <= SHARED_BYTES[arch] for kernel in kernels)
    (main,) = [kernel for kernel in kernels if kernel.name.endswith(("decode", "attention"))]
    assert "cp.async.cg.shared.global" in main.asm["ptx"]  # This form copies 16 bytes.


# The cases that need the most shared memory, and between them every option.
@pytest.mark.parametrize(
    "arch, options",
    [
        ("sm80", dict(cache=E4M3, mask=torch.bool)),
        ("sm80", dict(queries=16, mask=FP32, **PAGED)),
        ("sm89", dict(cache=E4M3, softcap=30.0, head_size=256)),
        ("sm120", dict(queries=16, head_size=256, mask=FP32, **PAGED)),
    ],
    ids=case_name,
)
def test_decode(arch, options):
    inputs = attention_inputs("cpu", **options)
    assert_fit_and_pipelined(arch, compiled_for(arch, torch.ops.cutlass_ops.decode_attention, **inputs))


@pytest.mark.parametrize(
    "arch, options",
    [
        ("sm80", dict(head_size=256, bias=FP32)),
        ("sm89", dict(head_size=512, value_size=504, softcap=30.0)),
        ("sm89", dict(bias=torch.bool, dropout_p=0.1)),
        ("sm120", dict(head_size=256, bias=FP32, **PAGED)),
    ],
    ids=case_name,
)
def test_prefill(arch, options):
    inputs = prefill_inputs("cpu", **options)
    assert_fit_and_pipelined(arch, compiled_for(arch, torch.ops.cutlass_ops.attention, **inputs))
