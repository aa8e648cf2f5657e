"""The TritonBench example, on a stand-in for the parts of a checkout that it touches."""

import runpy
import sys

import pytest
import torch

from tests.helpers import assert_matches, attention_oracle
from tests.test_examples import ROOT

CHECKOUT = {
    "tritonbench/utils/triton_op.py": """
ENTRIES, RUNS = {}, []

def register_benchmark(operator_name=None, func_name=None, baseline=False, enabled=True, fwd_only=False, label=None):
    def decorate(function):
        ENTRIES.setdefault(operator_name, []).append(func_name or function.__name__)
        return function
    return decorate
""",
    "tritonbench/operators/decoding_attention/operator.py": """
import torch
from gen_ai.llm_inference.fb.llm.quantization.kv_quantize import quantize_kv_fp8

torch.ops.load_library("//a/build:target")
CAUSAL = True

class Operator:
    def get_input_iter(self, device):
        q, k, v = (torch.randn(2, *shape, 64).to(device, torch.bfloat16) for shape in [(4, 4), (96, 2), (96, 2)])
        yield q, k, v, torch.tensor([70, 70], dtype=torch.int32, device=device)
""",
    "run.py": """
import argparse, importlib
from tritonbench.utils.triton_op import ENTRIES, RUNS

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--op")
    parser.add_argument("--device")
    args = parser.parse_args()
    operator = importlib.import_module(f"tritonbench.operators.{args.op}.operator").Operator()
    for inputs in operator.get_input_iter(args.device):
        for name in ENTRIES[args.op]:
            timed = getattr(operator, name)(*inputs)
            timed._name = name
            RUNS.append((name, inputs, timed()))
""",
    "xformers.py": "",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name, text in CHECKOUT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *options])
        runpy.run_path(str(ROOT / "examples/tritonbench_decode.py"), run_name="__main__")

    yield run
    for name in [name for name in sys.modules if name.split(".")[0] in ("tritonbench", "gen_ai")]:
        del sys.modules[name]


def test_our_entry_runs_in_the_operator(device, run):
    torch.manual_seed(0)
    load_library = torch.ops.load_library
    run("--device", device)
    ((name, (*tensors, lengths), out),) = sys.modules["tritonbench.utils.triton_op"].RUNS
    expected, _ = attention_oracle(*(x.transpose(1, 2) for x in tensors), seqlens=lengths, causal=True)
    assert_matches(out.transpose(1, 2), expected)
    assert name == "cutlass_ops"
    assert torch.ops.load_library == load_library


def test_isolation_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("--isolate")
    assert "--isolate runs" in capsys.readouterr().err
