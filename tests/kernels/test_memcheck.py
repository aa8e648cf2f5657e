"""One call of each kind of kernel under compute-sanitizer, with every tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import cutlass_ops
from tests.grouped import grouped_inputs, list_inputs
from tests.helpers import attention_inputs, scaled_mm_inputs
from tests.kernels.cases import BF16, E4M3
from tests.layer import dual_inputs, merged_inputs, quantize_inputs
from tests.mixed import mixed_inputs, public_arguments
from tests.prefill import prefill_inputs

pytestmark = pytest.mark.gpu


def run_matmuls():
    for m, n, k in [(3, 72, 1552), (33, 4100, 272), (129, 520, 2064), (1100, 4104, 144), (131, 67, 40)]:
        cutlass_ops.scaled_mm(**scaled_mm_inputs(m, n, k, "cuda", bias=BF16, residual=BF16))


def run_variants():
    for m in (3, 131):
        cutlass_ops.scaled_mm(**scaled_mm_inputs(m, 200, 272, "cuda", scale_a="block", scale_b="block"))
        cutlass_ops.merged_mm(**merged_inputs(m, (72, 8, 200), 136, "cuda", biases=(BF16, None)))
        cutlass_ops.mixed_mm(**public_arguments(mixed_inputs(m, 200, 192, "cuda", group=64, zeros=torch.int8)))
    cutlass_ops.scaled_mm(**scaled_mm_inputs(3, 72, 272, "cuda", a=torch.int8, b=torch.int8, azp="row"))
    cutlass_ops.dual_mm(**dual_inputs(33, 72, 136, "cuda", widths=(72, 1)))
    cutlass_ops.quantize(**quantize_inputs((3, 1000), "cuda", norm_weight=BF16, granularity="block"))
    cutlass_ops.quantize(**quantize_inputs((3, 77), "cuda", granularity="tensor"))


def run_grouped():
    for sizes in ([1, 0, 9], [1, 130, 0, 165]):
        inputs = grouped_inputs("2Dx3D", sizes, "cuda", a=E4M3, gather=torch.int64, row_weight=BF16, bias=BF16)
        inputs["gather"][::3] += 10**6
        inputs["offs"][1:3] = torch.tensor([10**6, -5])
        cutlass_ops.grouped_mm(**inputs)
    cutlass_ops.grouped_mm(**grouped_inputs("2Dx2D", [1, 130, 0, 65], "cuda"))
    cutlass_ops.grouped_mm(**list_inputs([(1, 8, 8), (130, 72, 200), (0, 8, 8), (165, 264, 24)], "cuda"))


def run_attention():
    inputs = attention_inputs(
        "cuda", lengths=[1, 300, 77], page_size=4, head_size=72, cache=E4M3, queries=3, sinks=BF16
    )
    inputs["seqlens"][:2] = torch.tensor([-4, 10**6])
    inputs["page_table"][:, ::3] = torch.tensor([[-1], [10**6], [2**31 - 1]])
    cutlass_ops.decode_attention(**inputs, return_lse=True)
    for capacity in (333, 336):
        cutlass_ops.decode_attention(**attention_inputs("cuda", capacity=capacity, mask=torch.bool))
    cutlass_ops.decode_attention(**attention_inputs("cuda", capacity=333), num_splits=5)


def run_prefill():
    inputs = prefill_inputs("cuda", lengths=[1, 300, 177], page_size=4, head_size=72, causal=True)
    inputs["seqlens"][:2] = torch.tensor([-4, 10**6])
    inputs["page_table"][:, ::3] = torch.tensor([[-1], [10**6], [2**31 - 1]])
    cutlass_ops.attention(**inputs, dropout_p=0.1, return_lse=True)
    for capacity in (333, 336):
        cutlass_ops.attention(**prefill_inputs("cuda", heads=40, capacity=capacity, bias=torch.bool))


@pytest.mark.parametrize("calls", [run_matmuls, run_variants, run_grouped, run_attention, run_prefill])
def test_no_access_is_out_of_bounds(cuda, calls):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    code = f"import torch, tests.kernels.test_memcheck as test; test.{calls.__name__}(); torch.cuda.synchronize()"
    # Failed driver calls are left out: libraries make them to probe, and a failed launch raises anyway.
    options = ["--tool=memcheck", "--report-api-errors=no", "--error-exitcode=1", "--kernel-name=kns=cutlass_ops"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    run = subprocess.run(
        [sanitizer, *options, sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in run.stdout
