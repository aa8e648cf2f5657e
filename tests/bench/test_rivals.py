"""Optional rivals solve our problem, leave the goals alone, and cost nothing else when they fail."""

import dataclasses
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from cutlass_ops.bench import contest, grouped, mm, session
from cutlass_ops.bench.blockwise import BlockwiseExperts
from cutlass_ops.bench.cases import Limits, Result
from cutlass_ops.bench.contest import admit, run_contests
from cutlass_ops.bench.decoder import Decoder, Prefiller
from cutlass_ops.bench.rivals import flashinfer, inductor, quack
from cutlass_ops.bench.rivals.entry import LIBRARIES, Entry
from cutlass_ops.bench.suites import SUITES
from cutlass_ops.bench.workload import Workload
from cutlass_ops.utils.worker import WorkerError
from tests.bench.test_other_kernels import scaled_mm

SIZES = dict(m=20, n=256, k=384, tokens=8, groups=8, batch=2, length=64, heads=4, kv_heads=2, head_size=32)
SIZES |= dict(queries=24, window=20, page=16)


def shrunk(case):
    sizes = {name: size for name, size in SIZES.items() if getattr(case, name, None) not in (None, 1)}
    return dataclasses.replace(case, **sizes | ({"batch": 2} if hasattr(case, "batch") else {}))


CASES = [shrunk(case) for suite in SUITES.values() if suite.runner is run_contests for case in suite.table]
CASES = dict.fromkeys(case for case in [*CASES, BlockwiseExperts(8, 256, 384, 600)] if case.optional_rivals)
PLAIN = mm.Plain(4, 16, 16)


def scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype, use_fast_accum):
    group = torch.repeat_interleave(offs.diff(prepend=offs.new_zeros(1)))
    return ((a.float()[:, None] @ b.float()[group])[:, 0] * scale_a[:, None] * scale_b[group]).to(out_dtype)


@pytest.fixture
def stand_ins(monkeypatch):
    modules = {library.module for library in LIBRARIES.values()}

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in modules]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(Path(__file__).with_name("stand_ins"))
    monkeypatch.setattr(flashinfer, "_WORKSPACE_BYTES", 16)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, *scales, **options: scaled_mm(a, b, *torch.atleast_2d(scales), **options)
    )
    yield
    for name in loaded():
        del sys.modules[name]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_optional_rival_gives_the_expected_result_on_copies_of_its_own(case, stand_ins):
    torch.manual_seed(0)
    posed = case.contest("cpu", lambda nbytes: 2)
    result = Result(case, rivals=["stock"], details={"worst_row_error": {}})
    admitted = admit(case, posed, result, list(case.optional_rivals))
    assert list(admitted) == list(case.optional_rivals), result.details
    is_named = type(case) is grouped.Experts and case.mode == "bf16"
    assert result.rivals == (["stock", "quack"] if is_named else ["stock"])
    for calls in admitted.values():
        first, second = ({x.data_ptr() for x in tensors(call.args)} for call in calls)
        assert first != second


def tensors(value):
    if isinstance(value, tuple):
        return [x for each in value for x in tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


@pytest.mark.parametrize("tokens, layout", [(8, "masked"), (600, "contiguous")])
def test_deepgemm_gets_its_layout_for_decoding_where_the_groups_are_small(tokens, layout, stand_ins):
    case = BlockwiseExperts(8, 128, 128, tokens)
    (call,) = case.optional_rivals["deepgemm"](case.contest("cpu", lambda nbytes: 1).ours).calls
    assert call.func.__name__ == f"m_grouped_fp8_gemm_nt_{layout}"


def test_max_autotune_is_stock_in_that_mode(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda: options)
    (call,) = inductor.max_autotune(lambda: None)([partial(print)]).calls
    assert call() == dict(mode="max-autotune-no-cudagraphs", fullgraph=True, dynamic=False)


@pytest.mark.parametrize("workload, mode", [(Decoder, "max-autotune"), (Prefiller, "max-autotune-no-cudagraphs")])
def test_a_tuned_model_is_stock_and_has_cuda_graphs_where_the_others_do(workload, mode, monkeypatch):
    seen = {}
    monkeypatch.setattr(torch, "compile", lambda function, **options: seen.update(options))
    monkeypatch.setattr(workload, "_make_model", lambda self: torch.nn.Identity())
    Workload.__init__(object.__new__(workload), None, "max_autotune")
    assert seen == dict(backend="inductor", mode=mode, fullgraph=True)


class Crash(BaseException):
    pass


@pytest.fixture
def log(monkeypatch, stand_ins):
    """Runs the kernel suites in this process and on the CPU, and lists what each worker was asked."""
    events = []

    class InThisProcess:
        def __init__(self, environment):
            self.environment = environment

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            pass

        def close(self):
            events.append(("close", self))

        def call(self, function, *args, timeout):
            events.append((function.__name__, self))
            try:
                return function(*args)
            except Crash:
                raise WorkerError("the process died with exit code -11") from None

    def time_interleaved(contenders):
        for calls in contenders.values():
            calls[-1]()
        return {name: {"ours": 10.0, "cublas": 20.0}.get(name, 5.0) for name in contenders}

    on_gpu = mm.Plain.contest
    monkeypatch.setattr(mm.Plain, "contest", lambda case, device, copies: on_gpu(case, "cpu", lambda nbytes: 2))
    monkeypatch.setattr(mm.operands, "floor_bytes", lambda *sizes: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(contest, "Worker", InThisProcess)
    monkeypatch.setattr(contest, "time_interleaved", time_interleaved)
    return events


def run(jobs=2, unwanted=frozenset()):
    suite = dataclasses.replace(mm.SUITE, table=[PLAIN, mm.Plain(8, 16, 16)])
    return session.run([suite], jobs, None, unwanted=unwanted)[PLAIN]


def test_faster_optional_rivals_get_columns_and_leave_the_ratio_alone(log, capsys):
    result = run()
    assert (list(result.microseconds), result.ratio()) == (["ours", "cublas", "max_autotune", "quack"], 2)
    assert "Over max_autotune: 0.50× in 2 cases" in capsys.readouterr().out
    assert list(run(unwanted=Limits.unwanted).microseconds) == ["ours", "cublas", "quack"]


def test_timing_starts_when_all_else_has_ended_and_takes_no_choice_from_a_shared_card(log):
    run()
    assert [what for what, _ in log] == ["_compile"] * 2 + ["_compile_optional"] * 4 + ["close"] + ["measure"] * 2
    (helper,), timer = {worker for _, worker in log[2:7]}, log[-1][1]
    assert helper.environment["TRITON_CACHE_DIR"] == timer.environment["TRITON_CACHE_DIR"]
    assert helper.environment["TORCHINDUCTOR_CACHE_DIR"] != timer.environment.get("TORCHINDUCTOR_CACHE_DIR")


def throw(error):
    raise error


FAULTS = {
    "ImportError: undefined symbol": lambda ours: throw(ImportError("undefined symbol")),
    "AssertionError: no such tile": lambda ours: Entry([partial(throw, AssertionError("no such tile"))]),
    "its result is wrong": lambda ours: Entry(ours, torch.neg),
    "in compiling, the process died": lambda ours: Entry([partial(throw, Crash())]),
    "in timing, the process died": lambda ours: Entry([ours[0], partial(throw, Crash())]),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_failing_rival_is_named_with_its_reason_and_the_others_are_timed(reason, log, monkeypatch, capsys):
    monkeypatch.setattr(quack, "mm", FAULTS[reason])
    result = run()
    assert (result.failure, result.note) == (None, "without quack")
    assert list(result.microseconds) == ["ours", "cublas", "max_autotune"]
    assert f"Without quack in 2 cases: {reason}" in capsys.readouterr().out


def test_a_missing_library_is_named_once(log, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "quack", None)
    result = run(jobs=1)
    assert (result.note, result.details["left_out"]) == ("", {"quack": "it is not installed"})
    assert capsys.readouterr().out.count("Without quack in 2 cases: it is not installed") == 1


def test_a_crash_of_ours_still_fails_the_case(log, monkeypatch):
    monkeypatch.setattr(mm.cutlass_ops, "mm", lambda a, b: throw(Crash()))
    assert run(jobs=1).failure == "the process died with exit code -11"
