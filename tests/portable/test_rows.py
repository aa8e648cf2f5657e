"""`quantize` and `rms_norm` on the Triton kernel: in the interpreter against float64, and compiled for other cards."""

import math

import pytest
import torch

import cutlass_ops
from tests.helpers import BF16, E4M3, E5M2, FP16, FP32, INT8, case_name
from tests.layer import (
    LARGEST,
    check_quantize,
    check_rms_norm,
    quantize_inputs,
    rms_norm_inputs,
    run_quantize,
    stepped,
)
from tests.portable.interpreter import SHARED_BYTES, compiled_for, interpreted


def _quantize(shape, options):
    inputs = quantize_inputs(shape, "cpu", **options)
    check_quantize(inputs)
    check_quantize(stepped(inputs), out_offset=1)


@pytest.mark.parametrize(
    "shape, options",
    [
        ((2, 4104), dict(norm_weight=FP32, eps=0.5)),
        ((3, 400), dict(granularity="tensor", x=FP16, dtype=E5M2)),
        ((2, 1160), dict(granularity="block", norm_weight=BF16, dtype=INT8)),
        ((2, 129), dict(granularity="block", x=FP32)),
    ],
    ids=case_name,
)
def test_quantize_matches_float64(shape, options):
    interpreted(_quantize, shape, options)


def _hard_rows(dtype):
    """`run_quantize` demands the reference's bits."""
    codes = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    values = codes[codes.isfinite()]
    ties = torch.cat([(values[:-1] + values[1:]) / 2, values[-1:]])
    saturating = torch.full_like(ties, -int(1.4 * LARGEST[dtype]) * 2.0**-149)
    rows = [ties, -3 * ties, 0.37 * ties, 0 * ties, saturating, ties.where(ties > 1, math.nan), 1 / (ties - ties[0])]
    run_quantize(dict(x=torch.stack(rows), dtype=dtype))


@pytest.mark.parametrize("dtype", LARGEST, ids=case_name)
def test_ties_zeros_and_extremes_have_the_references_bits(dtype):
    interpreted(_hard_rows, dtype)


def _zeros_for_the_pass():
    for granularity in ("row", "tensor", "block"):
        q, scale = torch.ops.cutlass_ops.quantize(torch.zeros(2, 128), E4M3, granularity, zero_scale=0.0)
        assert q.float().isnan().all() and not scale.any()


def test_zeros_can_keep_their_scale_of_zero():
    interpreted(_zeros_for_the_pass)


def _norm(options):
    inputs = rms_norm_inputs((3, 1032), "cpu", **options)
    check_rms_norm(inputs)
    check_rms_norm(stepped(inputs), out_offset=1)


@pytest.mark.parametrize("options", [{}, dict(x=FP16, weight=FP32, eps=0.5)], ids=case_name)
def test_rms_norm_matches_float64(options):
    interpreted(_norm, options)


@pytest.mark.parametrize(
    "arch, options",
    [
        ("sm80", dict(norm_weight=BF16, dtype=E4M3)),
        ("sm89", dict(granularity="tensor", dtype=E5M2)),
        ("sm120", dict(granularity="block", dtype=INT8)),
    ],
    ids=case_name,
)
def test_quantize_compiles_with_a_true_division(arch, options):
    kernels = compiled_for(arch, cutlass_ops.quantize, **quantize_inputs((2, 4096), "cpu", **options))
    assert all(kernel.metadata.shared <= SHARED_BYTES[arch] for kernel in kernels)
    assert "div.rn.f32" in kernels[-1].asm["ptx"]
    assert ".ftz" not in kernels[-1].asm["ptx"]  # Scales may be subnormal.


def test_rms_norm_compiles_to_wide_stores():
    (kernel,) = compiled_for("sm80", cutlass_ops.rms_norm, **rms_norm_inputs((2, 4096), "cpu"))
    assert "st.global.v4" in kernel.asm["ptx"]
