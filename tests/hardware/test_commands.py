import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from cutlass_ops import cli
from cutlass_ops.bench import harness, session
from cutlass_ops.cli import warm
from cutlass_ops.cli.doctor import verify
from cutlass_ops.kernels.runtime import compiler, dispatch, table, verified
from cutlass_ops.utils import worker
from tests.hardware import stand_ins


def run(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), env={"COLUMNS": "200", "NO_COLOR": "1"})


def uses(output):
    return dict(re.findall(rf"(?m)^({'|'.join(table.OPS)}) +(\w+)", output))


def test_doctor_works_without_a_gpu(host):
    host.cuda = None
    result = run("doctor")

    assert result.exit_code == 0
    assert all(text in result.output for text in (torch.__version__, "No NVIDIA GPU", "install its driver"))


@pytest.mark.parametrize(
    "arch, fault, family, advice",
    [
        ("sm90", {}, "CuTe", "Nothing to mend"),
        ("sm89", {"missing": {"cutlass"}}, "Triton", "Nothing to mend"),
        ("sm90", {"missing": {"cutlass"}}, "Triton", "pip install 'nvidia-cutlass-dsl"),
        ("sm90", {"cuda": (12, 4)}, "Triton", "update the driver: the driver supports CUDA 12.4"),
        ("sm100", {}, "Triton", "Run `cutlass-ops doctor --verify`"),
        ("sm80", {"missing": {"triton"}}, "reference", "Install the Triton"),
        ("sm75", {}, "reference", "Tesla T4 is sm75; the kernels need a card of sm80"),
    ],
)
def test_doctor_says_what_each_op_uses_and_what_to_mend(host, arch, fault, family, advice):
    card = host.plug(arch)
    vars(host).update(fault)
    result = run("doctor")

    assert result.exit_code == 0
    assert uses(result.output) == dict.fromkeys(table.OPS, family)
    assert all(text in result.output for text in (card.name, host.release, advice))


@pytest.mark.parametrize("setting, verb", [("KERNELS", "is"), ("ROUTE", "is"), ("DISABLE", "names"), ("CHECK", "is")])
@pytest.mark.parametrize("command", ["doctor", "bench", "explain job.py", "tune job.py"])
def test_a_command_names_a_bad_setting(host, monkeypatch, command, setting, verb):
    monkeypatch.setenv(f"CUTLASS_OPS_{setting}", "fastest")
    result = run(*command.split())

    assert result.exit_code == 2
    assert f"CUTLASS_OPS_{setting} {verb} 'fastest'" in result.output


@pytest.mark.parametrize("archs, missing", [((), set()), (("sm80",), set()), (("sm100",), {"cutlass"})])
def test_verifying_nothing_is_no_pass(host, archs, missing):
    host.missing = missing
    if archs:
        host.plug(*archs)
    result = run("doctor", "--verify")

    assert result.exit_code == 2
    assert "Nothing was verified" in result.output


def test_verify_survives_hangs_and_crashes_and_records_each_op(host, monkeypatch):
    card = host.plug("sm100")
    verified.record(card, {"mm": True})
    fates = {"scaled_mm": "hangs", "mm": "crashes", "grouped_mm": "is wrong"}

    def checks_for(op, target):
        names = ("passes", fates.get(op, "passes")) if op in table.BLACKWELL.ops else ()
        return [SimpleNamespace(op=op, name=name) for name in names]

    real_call = worker.Worker.call

    def call(self, function, check, timeout):  # Only the hang has to wait for its limit, so only it has a short one.
        assert timeout == 77
        return real_call(self, function, check, timeout=0.5 if check.name == "hangs" else timeout)

    monkeypatch.setattr(verify, "checks_for", checks_for)
    monkeypatch.setattr(verify, "run_check", stand_ins.run_check)
    monkeypatch.setattr(worker.Worker, "call", call)
    result = run("doctor", "--verify", "--jobs", 1, "--timeout", 77)

    assert result.exit_code == 1
    assert verified.outcomes(card) == {op: op not in fates for op in table.BLACKWELL.ops}
    assert all(text in result.output for text in ("no answer within", "exit code 11", "2 values differ"))
    cute = [op for op, family in uses(result.output).items() if family == "CuTe"]
    assert cute == ["grouped_mm_list", "decode_attention"]
    assert "Verification of mm, scaled_mm, grouped_mm failed" in result.output


@pytest.mark.parametrize("command", [["doctor", "--verify"], ["warm"]])
def test_a_cache_that_cannot_be_written_stops_the_work(host, command, tmp_path):
    host.plug("sm100")
    (tmp_path / "cache").touch()
    result = run(*command)

    assert result.exit_code == 2
    assert "set CUTLASS_OPS_CACHE_DIR" in result.output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("warm --arch sm80", "'sm80' has no CuTe kernels"),
        ("warm --op gemm", "'gemm' is no op"),
        ("warm --arch sm100 --op quantize", "sm100 has no CuTe kernel for quantize"),
        ("doctor --op mm", "need --verify"),
        ("doctor --verify --op gemm", "'gemm' is no op"),
        ("bench --kernels reference", "choose cute or triton"),
    ],
)
def test_bad_arguments_are_explained(host, arguments, message):
    result = run(*arguments.split())

    assert result.exit_code == 2
    assert message in result.output


def test_warm_takes_the_cards_here_or_else_all(host):
    def archs(*more):
        return {line.split()[0] for line in run("warm", "--list", "--op", "scaled_mm", *more).output.splitlines()}

    assert archs() == {"sm_90a", "sm_100a", "sm_103a", "sm_110a"}
    host.plug("sm103", "sm80")
    assert archs() == {"sm_103a"}
    assert archs("--arch", "sm100") == {"sm_100a"}
    host.plug("sm80")
    assert run("warm").exit_code == 0


def test_warm_fills_the_cache_that_launches_read_and_reports_a_failure(host, monkeypatch):
    (spec, *_) = warm.specs_for(["sm90"], ["rms_norm"])
    monkeypatch.setattr(warm, "specs_for", lambda archs, ops: [stand_ins.BrokenSpec(), spec])
    result = run("warm", "--arch", "sm90", "--op", "rms_norm", "--jobs", 1)

    assert result.exit_code == 1
    assert all(text in result.output for text in ("no such instruction", "1 of 2 kernels", "compiling"))
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("it was compiled again")):
        assert compiler.build(spec).exists()


@pytest.mark.parametrize(
    "arch, option, family", [("sm90", [], "cute"), ("sm89", [], "triton"), ("sm90", ["--kernels", "triton"], "triton")]
)
def test_bench_forces_the_chosen_family_or_the_best(host, arch, option, family, monkeypatch):
    card, seen = host.plug(arch), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(harness, "target_of", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card.name)
    monkeypatch.setattr(session, "run", lambda *_: seen.append(harness.forced_kernels()) or {})

    assert run("bench", "matmul", *option).exit_code == 0
    assert seen == [{"CUTLASS_OPS_KERNELS": family}]
    assert dispatch.choose("mm", card).kernels is table.kernels_for("mm", arch)[0]


@pytest.mark.gpu
@pytest.mark.hopper
def test_verify_passes_on_the_real_card(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_CACHE_DIR", str(tmp_path))
    result = run("doctor", "--verify", "--op", "rms_norm", "--jobs", 1)

    assert result.exit_code == 0, result.output
    assert "the CuTe kernel is verified" in result.output
