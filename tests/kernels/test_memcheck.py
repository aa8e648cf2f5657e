"""One call of each kind of kernel under compute-sanitizer, with every tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

import cutlass_ops
from tests import delta_net, packed
from tests.card import RUNS_HOPPER_KERNELS
from tests.helpers import attention_inputs, check_attention
from tests.latent import latent_inputs
from tests.lowering.helpers import compile_and_run, half, worst_row_error
from tests.lowering.test_overlap import writes_a_weight
from tests.ops import test_delta_rule, test_sampling
from tests.prefill import check_prefill, prefill_inputs
from tests.property.families import ON_THIS_CARD, STREAMED, call_of, with_streamed_weights

pytestmark = pytest.mark.gpu

_SECONDS = int(os.environ.get("CUTLASS_OPS_SANITIZER_SECONDS") or 600)


def run_family(family):
    call = call_of(family, "cuda")
    with_streamed_weights(call) if family in STREAMED else call()


@mock.patch.dict(os.environ, CUTLASS_OPS_KERNELS="triton")
def run_wide_heads():
    for make, check in (attention_inputs, check_attention), (prefill_inputs, check_prefill):
        check(make("cuda", head_size=512, lengths=[300, 170], causal=True))


@torch.no_grad()
def run_graph_that_writes_a_weight():
    given = [half(rows, 64).cuda() for rows in (2, 64, 64, 64)]
    expected = writes_a_weight(*(tensor.cpu() for tensor in given)).cuda()  # Stock's matmul faults under racecheck.
    result, report = compile_and_run(writes_a_weight, *given)
    assert "overlap='stream'" in report.code and worst_row_error(result, expected) < 0.02


CALLS = {family: partial(run_family, family) for family in ON_THIS_CARD} | {
    "wide-heads": run_wide_heads,
    "latent-many-heads": lambda: cutlass_ops.latent_attention(**latent_inputs("cuda", heads=72, lengths=[300, 17])),
    "delta_rule": partial(test_delta_rule.check, "cuda", 70, (70, 0, 32), 1, 2, 24, 20),
    "gated_delta_step": lambda: delta_net.check_steps(delta_net.step_inputs("cuda", sizes=(24, 20))),
    "sampling-greedy": partial(test_sampling.check_greedy_choice_and_the_end, "cuda"),
    "sampling-draws": partial(test_sampling.check_distribution, "cuda", 9001, 3, 1, "all"),
}
if RUNS_HOPPER_KERNELS:
    CALLS["fused_mm-int4"] = partial(packed.check_after_norm, "cuda", "int4", "gated", 2, 1152)
    CALLS["fused_grouped_mm-mxfp4"] = partial(packed.check_combined, "cuda", "mxfp4", (1, 2, 0, 1), 4, k=1152)
    CALLS["graph-writes-a-weight"] = run_graph_that_writes_a_weight


def run_families(tool):
    """The two tools go opposite ways, so that side by side each compiles half of the kernels."""
    for name in CALLS if tool == "memcheck" else reversed(CALLS):
        print("running", name, flush=True)
        CALLS[name]()
        torch.cuda.synchronize()
    print("ran them all", flush=True)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(cuda, tool):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    code = f"import tests.kernels.test_memcheck as test; test.run_families({tool!r})"
    # Failed driver calls are left out: libraries make them to probe, and a failed launch raises anyway.
    options = [f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=1", "--kernel-name=kns=cutlass_ops"]
    command = ["timeout", "--kill-after=5", str(_SECONDS), sanitizer, *options, sys.executable, "-c", code]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    print(run.stdout)
    assert run.returncode == 0, "it timed out" if run.returncode == 124 else "see the captured output"
    assert "ran them all" in run.stdout
    assert ("ERROR SUMMARY: 0 errors" if tool == "memcheck" else "(0 errors, 0 warnings)") in run.stdout
