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
    compile_a_kernel_of_each_family()
