import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from cutlass_ops import cli
from cutlass_ops.bench import matmul, session
from cutlass_ops.bench.cases import Result


def bench(*arguments):
    return CliRunner().invoke(cli.app, ["bench", *map(str, arguments)], env={"COLUMNS": "200", "NO_COLOR": "1"})


def test_the_module_lists_the_cases_that_a_filter_finds():
    command = [sys.executable, "-m", "cutlass_ops", "bench", "matmul", "--list", "-k", "m=16,n=8192"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    expected = ["matmul m=16,n=8192,k=8192,accum=fast", "matmul m=16,n=8192,k=8192,accum=exact"]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [(["gemm"], "'gemm' is no suite"), (["-k", "("], "no regular expression"), (["-k", "m=-1"], "no case matches")],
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


def test_a_failure_or_an_interruption_loses_no_other_result(tmp_path, capsys):
    def runner(cases, jobs, say):
        yield Result(cases[0], failure="RuntimeError: [/] no luck", details={"error": {"ours": float("inf")}})
        yield Result(cases[1], {"ours": 10.0, "torch": 15.0, "read": 8.0}, ["torch"])
        raise KeyboardInterrupt

    path = tmp_path / "new" / "results.json"
    with pytest.raises(KeyboardInterrupt):
        session.run([dataclasses.replace(matmul.SUITE, runner=runner)], 1, path)

    saved = json.loads(path.read_text(), parse_constant=pytest.fail)["suites"]["matmul"]
    assert [(case["ratio"], case["share_of_floor"]) for case in saved["cases"]] == [(None, None), (1.5, 0.8)]
    assert (saved["targets"][0]["cases_measured"], saved["targets"][0]["met"]) == (1, None)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("FAILED", "[/] no luck", "1.50×", "80%", "≥ 1.35×", "1 of 15"))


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
