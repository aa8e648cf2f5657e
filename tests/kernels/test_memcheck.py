"""One call of each kind of kernel under compute-sanitizer, with every tensor in an allocation of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.property.families import ON_THIS_CARD, STREAMED, call_of, with_streamed_weights

pytestmark = pytest.mark.gpu

_SECONDS = int(os.environ.get("CUTLASS_OPS_SANITIZER_SECONDS") or 600)


def run_families(tool):
    """The two tools go opposite ways, so that side by side each compiles half of the kernels."""
    for family in ON_THIS_CARD if tool == "memcheck" else reversed(ON_THIS_CARD):
        print("running", family, flush=True)
        call = call_of(family, "cuda")
        with_streamed_weights(call) if family in STREAMED else call()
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
