import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from cutlass_ops import cli


def bench(*arguments):
    return CliRunner().invoke(cli.app, ["bench", *map(str, arguments)], env={"COLUMNS": "200", "NO_COLOR": "1"})


def test_the_module_lists_the_cases_that_a_filter_finds():
    command = [sys.executable, "-m", "cutlass_ops", "bench", "matmul", "--list", "-k", "m=16,n=8192"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    expected = ["matmul m=16,n=8192,k=8192,accum=fast", "matmul m=16,n=8192,k=8192,accum=exact"]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["gemm"], "'gemm' is no suite"),
        (["-k", "("], "no regular expression"),
        (["-k", "m=-1"], "no case matches"),
        (["mm", "model", "--ours-only"], "cannot go with the suite model"),
        (["mm", "--ours-only", "--max-autotune"], "cannot go with --max-autotune"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = bench("matmul")
    assert result.exit_code == 2
    assert "needs an NVIDIA GPU" in result.output


@pytest.mark.gpu
def test_a_case_of_each_kernel_is_checked_and_timed(tmp_path):
    pattern = "^m=16,n=4096,k=4096,accum=fast$|^batch=1,length=1024$"
    result = bench(
        "matmul",
        "attention",
        "-k",
        pattern,
        "--jobs",
        1,
        "--without",
        "flashinfer",
        "--json",
        tmp_path / "results.json",
    )
    assert result.exit_code == 0, result.output
    suites = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert [set(case["microseconds"]) for suite in suites.values() for case in suite["cases"]] == [
        {"ours", "torch", "read"},
        {"ours", "cudnn", "flash", "read"},
    ]


@pytest.mark.gpu
def test_max_autotune_is_timed_when_asked_for(tmp_path):
    path = tmp_path / "results.json"
    result = bench("mm", "-k", "^mm,m=1,n=1024,k=4096$", "--max-autotune", "--without", "quack", "--json", path)
    assert result.exit_code == 0, result.output
    (case,) = json.loads(path.read_text())["suites"]["mm"]["cases"]
    assert {"ours", "max_autotune"} <= set(case["microseconds"]), result.output
