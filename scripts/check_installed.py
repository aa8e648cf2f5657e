"""The part of `check-install` that runs in each fresh environment."""

import os
import subprocess
import sys
from importlib.metadata import version

UNEDITED = """
import torch

assert "cutlass_ops.ops" not in __import__("sys").modules
x, w = torch.randn(4, 64, dtype=torch.bfloat16), torch.randn(32, 64, dtype=torch.bfloat16)
layer = lambda x, w: torch.relu(x @ w.T)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(layer)(x, w), layer(x, w))
"""

OPTIMIZED = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutlass_ops

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), AutoTokenizer.from_pretrained(name)
summary = cutlass_ops.optimize(model)
assert not summary.off, summary
with cutlass_ops.record() as report:
    tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=4)
assert "Paris" in tokenizer.decode(tokens[0]) and report.rewrites
"""


def run_with_the_variable(script: str) -> str:
    settings = {"CUTLASS_OPS": "1", "CUTLASS_OPS_ROUTE": "always", "TORCH_LOGS": "output_code"}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def check_the_variable() -> None:
    log = run_with_the_variable(UNEDITED)
    assert "extern_kernels.cutlass_ops_mm(" in log and "no graph reached" not in log, log
    log = run_with_the_variable("import torch")
    assert log.count("no graph reached") == 1, log
    print("CUTLASS_OPS=1 routes a script that does not import cutlass_ops, and warns where no graph came.")


def optimize_a_pretrained_model() -> None:
    subprocess.run([sys.executable, "-c", OPTIMIZED], env=os.environ | {"CUTLASS_OPS_ROUTE": "always"}, check=True)
    print("optimize compiles SmolLM2, which then answers rightly.")


def compile_a_kernel_of_each_family() -> None:
    import cutlass_ops
    from cutlass_ops.cli.warm import specs_for
    from cutlass_ops.kernels.runtime import compiler, table

    assert cutlass_ops.__file__.startswith(sys.prefix), cutlass_ops.__file__
    for arch in ("sm90", "sm100"):
        for op in table.OPS:
            specs = specs_for([arch], [op])
            for spec in dict.fromkeys(specs[:1] + specs[-1:]):
                assert compiler.build(spec).stat().st_size
                print(f"nvidia-cutlass-dsl {version('nvidia-cutlass-dsl')} compiles {op} for {arch}: {spec.name}")


if __name__ == "__main__":
    check_the_variable()
    optimize_a_pretrained_model()
    compile_a_kernel_of_each_family()
