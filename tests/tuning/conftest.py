"""A card that is not there. The launchers are real; the references do the sums, and a table gives the times."""

import json
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import cutlass_ops
from cutlass_ops import tuning
from cutlass_ops.cli import app
from cutlass_ops.cli import tune as command
from cutlass_ops.kernels.common.attention import decode_host
from cutlass_ops.kernels.portable import program
from cutlass_ops.kernels.portable.attend import decode
from cutlass_ops.kernels.portable.gemm import launch as triton_launch
from cutlass_ops.kernels.runtime import compiler, dispatch, machine, tuning_file
from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.lowering import autotune, cache_key, routing
from cutlass_ops.ops.operator import Operator
from cutlass_ops.tuning import compiling, timing, trials
from cutlass_ops.tuning.tuner import Tuner
from tests.lowering.helpers import plain_scaled_mm

H100 = Target("sm90", 132, "NVIDIA H100 80GB HBM3")


@pytest.fixture(autouse=True)
def no_results(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_file, "folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(autotune, "_tuner", Tuner())
    for name in ("CUTLASS_OPS_KERNELS", "CUTLASS_OPS_ROUTE", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    tuning.reload()
    yield
    cutlass_ops.disable()
    torch.compiler.reset()
    tuning.reload()


@pytest.fixture
def tune():
    return lambda words: CliRunner().invoke(app, ["tune", *words.split()], catch_exceptions=False)


@pytest.fixture
def card(monkeypatch):
    """`launched` has the name of each config that ran. `times` and `faults` go by name; a time is otherwise 10."""
    card = SimpleNamespace(target=H100, launched=[], times={}, faults={}, timings=[], is_capturing=False, computes=True)
    card.stored = lambda section: json.loads(tuning_file.path_of(card.target).read_text())[section]

    note = card.launched.append

    def share_out(*arguments, real=decode_host._share_out):
        note(f"split{arguments[-1]}" if arguments[-1] else "default")
        return real(*arguments)

    def partials_for(plan, q, splits, real=decode.partials_for):
        note(f"split{splits}")
        return real(plan, q, splits)

    def load(spec):
        return lambda arguments, stream: hasattr(spec, "epilogue") and note(spec.config.name)

    def time_interleaved(contenders):
        assert not card.is_capturing
        for calls in contenders.values():
            calls[-1]()
        card.timings.append(list(contenders))
        times = {name: card.times.get(name, 10) for name in contenders}
        return {name: time.pop(0) if isinstance(time, list) else time for name, time in times.items()}

    def execute(self, args, outs, *overlap, real=Operator._execute):
        before = len(card.launched)
        outs = real(self, args, outs, *overlap)
        if card.computes and len(card.launched) > before:
            fault = card.faults.get(card.launched[-1], lambda out, compute: compute())
            fault(outs[0], lambda: self.call(*args).reference(*outs))
        return outs

    monkeypatch.setattr(Operator, "_execute", execute)
    card.keep_plan = Operator._keep
    monkeypatch.setattr(Operator, "_keep", lambda *_: None)  # Splits are noted as a plan is made.
    for module in (dispatch, routing, command):
        monkeypatch.setattr(module, "target_of", lambda device: card.target)
    monkeypatch.setattr(cache_key, "_cards", lambda: [card.target])
    monkeypatch.setattr(machine, "why_no_dsl", lambda: None)
    monkeypatch.setattr(compiler, "load", load)
    monkeypatch.setattr(compiling, "in_parallel", lambda specs: None)
    monkeypatch.setattr(decode_host, "_share_out", share_out)
    monkeypatch.setattr(triton_launch, "_add_launches", lambda plan, spec, *_: note(spec.config.name))
    monkeypatch.setattr(program, "run", lambda *_: None)
    monkeypatch.setattr(triton_launch.compiler, "run", lambda *_: None)
    monkeypatch.setattr(decode, "partials_for", partials_for)
    monkeypatch.setattr(timing, "time_interleaved", time_interleaved)
    monkeypatch.setattr(timing, "copies_needed", lambda nbytes: 2)
    monkeypatch.setattr(trials, "why_no_timing", lambda _, real=trials.why_no_timing: real(torch.device("cuda")))
    monkeypatch.setattr(torch, "_scaled_mm", plain_scaled_mm)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: card.is_capturing)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    dispatch.forget()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads make these many small ops far slower.
    yield card
    torch.set_num_threads(threads)
    dispatch.forget()
