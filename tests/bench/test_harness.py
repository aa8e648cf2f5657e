"""A wrong result is never timed, a failure costs itself alone, and the targets sum up what was measured."""

import json
import math
import sys
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from cutlass_ops.bench import session
from cutlass_ops.bench.baselines import Baseline
from cutlass_ops.bench.cases import Result, Suite, Target
from cutlass_ops.bench.harness import Options
from cutlass_ops.bench.kernel_case import KernelCase, Problem, check
from cutlass_ops.bench.reference import worst_row_error
from cutlass_ops.bench.suites import host
from cutlass_ops.bench.suites.attention import Decode
from cutlass_ops.bench.suites.matmul import Matmul

RIGHT = torch.ones(4, 8)
GOOD = partial(torch.clone, RIGHT)


def throw(error):
    raise error


CRASH = partial(throw, SystemExit("the process died"))
OURS = {
    "right": GOOD,
    "crashes": CRASH,
    "interrupted": partial(throw, KeyboardInterrupt()),
    "nan": partial(torch.log, -RIGHT),
}
OPTIONAL = {
    "": Baseline,
    "ImportError: undefined symbol": lambda ours: throw(ImportError("undefined symbol")),
    "AssertionError: no such tile": lambda ours: Baseline([partial(throw, AssertionError("no such tile"))]),
    "its result is wrong": lambda ours: Baseline(ours, torch.neg),
    "in compiling, the process died": lambda ours: Baseline([CRASH]),
    "in timing, the process died": lambda ours: Baseline([GOOD, CRASH]),
}


@dataclass(frozen=True)
class Toy(KernelCase):
    ours: str = "right"
    fault: str = ""
    size: int = 1

    label = "toy"

    def optional_baselines(self):
        return {"max_autotune": Baseline, "other": OPTIONAL[self.fault], "quack": Baseline}

    def problem(self, make):
        return Problem([OURS[self.ours]], {"stock": [GOOD]}, GOOD, 0.01, 64, {"easier": [GOOD]})


def run(*cases, path=None, unwanted=frozenset({"quack"}), **options):
    suite = Suite("toy", "", [Target("all", cases, 1.5)])
    return list(session.run([suite], 2, path, unwanted=unwanted, **options).values())


@pytest.mark.parametrize("fault", [1.1, math.nan])
def test_one_wrong_row_fails_the_case(fault):
    right = torch.randn(1000, 8)
    wrong = right.clone()
    wrong[567] *= fault
    result, timed = check(Toy(), Problem([partial(torch.clone, wrong)], {}, lambda: right, 0.01, None))
    assert result.failure.startswith("wrong result")
    assert (result.ratio(), timed) == (None, {})


def test_a_baseline_that_refuses_or_is_wrong_is_left_out():
    baselines = {"good": [GOOD], "wrong": [partial(torch.neg, RIGHT)], "refuses": [partial(torch.mm, RIGHT, RIGHT)]}
    result, timed = check(Toy(), Problem([GOOD], baselines, GOOD, 0.01, None))
    assert (result.baselines, list(result.left_out), list(timed)) == (["good"], ["wrong", "refuses"], ["ours", "good"])


def test_a_result_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        worst_row_error(torch.ones(1, 8), torch.ones(4, 8))


def test_optional_baselines_get_columns_and_count_only_where_the_case_says(log, capsys, monkeypatch):
    (result,) = run(Toy())
    assert set(result.microseconds) == {"ours", "easier", "stock", "max_autotune", "other", "read"}
    assert result.baselines == ["stock"]
    assert "Over max_autotune in 1 of 1 cases: 2.00×" in capsys.readouterr().out
    monkeypatch.setattr(Toy, "counted", ["other"])
    (result,) = run(Toy(), unwanted=Options.unwanted)
    assert result.baselines == ["stock", "other"] and "max_autotune" not in result.microseconds


def test_ours_alone_is_still_checked(log):
    good, wrong = run(Toy(), Toy("nan"), ours_only=True)
    assert (good.microseconds, good.left_out) == ({"ours": 10}, {})
    assert wrong.failure.startswith("wrong result")


def test_timing_starts_when_all_else_has_ended_and_takes_no_choice_from_a_shared_card(log):
    run(Toy(), Toy(size=2))
    helpers, timer = {event.worker for event in log if event.what.startswith("_compile")}, log[-1].worker
    assert [event.what for event in log[6:]] == ["close"] * len(helpers) + ["_measure"] * 2
    for helper in helpers:
        assert helper.environment["TRITON_CACHE_DIR"] == timer.environment["TRITON_CACHE_DIR"]
        assert helper.environment["TORCHINDUCTOR_CACHE_DIR"] != timer.environment.get("TORCHINDUCTOR_CACHE_DIR")


@pytest.mark.parametrize("reason", list(OPTIONAL)[1:])
def test_a_failing_optional_baseline_is_named_with_its_reason_and_the_others_are_timed(reason, log, capsys):
    (result,) = run(Toy(fault=reason))
    assert (result.failure, result.left_out, result.optional_baselines) == (None, {"other": reason}, ["max_autotune"])
    assert f"Without other in 1 of 1 cases: {reason}" in capsys.readouterr().out


def test_a_missing_library_is_named(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "quack", None)
    assert run(Toy(), unwanted=frozenset())[0].left_out == {"quack": "it is not installed"}


def test_a_failure_or_an_interruption_loses_no_other_result(log, tmp_path, capsys, monkeypatch):
    path = tmp_path / "new" / "results.json"
    monkeypatch.setattr(Toy, "compile_jobs", lambda self, harness: {})
    with pytest.raises(KeyboardInterrupt):
        run(Toy("crashes"), Toy("nan"), Toy(), Toy("interrupted"), path=path)
    saved = json.loads(path.read_text(), parse_constant=pytest.fail)["suites"]["toy"]
    assert [(case["ratio"], case["share_of_floor"]) for case in saved["cases"]] == [(None, None)] * 2 + [(2, 0.8)]
    assert (saved["targets"][0]["cases_measured"], saved["targets"][0]["met"]) == (1, None)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("FAILED", "the process died", "2.00×", "80%", "≥ 1.50×", "1 of 4"))


def test_the_old_json_stays_until_there_is_a_result(log, tmp_path):
    path = tmp_path / "results.json"
    path.write_text("yesterday's figures")
    with pytest.raises(KeyboardInterrupt):
        run(Toy("interrupted"), path=path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("yesterday's figures", [path])


def test_the_host_suite_times_calls_and_loads(log, monkeypatch):
    small = {"scaled_mm": (Matmul(16, 16, 16, "fast"), ""), "decode_attention": (Decode(1, 4), "")}
    monkeypatch.setattr(host, "_CALLS", small)
    monkeypatch.setattr(host, "_CALLS_A_ROUND", 1)
    results = session.run([replace(host.SUITE, cases=host.SUITE.cases[1:4:2])], 1, None)
    assert [list(result.microseconds) for result in results.values()] == [["ours", "compile"], ["ours", "torch"]]
    assert [event.worker.environment["CUTLASS_OPS_KERNELS"] for event in log] == ["cute"] * 3
    assert log[0].worker is not log[1].worker


FIRST, SECOND = Toy(), Toy(size=2)
TARGET = Target("both", [FIRST, SECOND], 3.9)
RESULTS = {
    FIRST: Result(FIRST, {"ours": 10, "slow": 90, "quick": 20, "dense": 1, "read": 5}, ["slow", "quick"]),
    SECOND: Result(SECOND, {"ours": 10, "slow": 80, "read": 5}, ["slow"]),
}


def test_a_score_is_the_geometric_mean_over_the_fastest_baseline():
    score = TARGET.score(RESULTS)
    assert (score.value, score.share_of_floor, score.met) == (pytest.approx(4), pytest.approx(0.5), True)


@pytest.mark.parametrize("first", [{}, {FIRST: Result(FIRST, failure="crashed")}])
def test_no_target_is_met_on_a_part_of_its_cases(first):
    score = TARGET.score(first | {SECOND: RESULTS[SECOND]})
    assert (score.value, score.cases_measured, score.met) == (pytest.approx(8), 1, None)


@pytest.mark.parametrize("microseconds, met", [(49_000, True), (51_000, False)])
def test_a_limit_is_judged_by_our_own_time(microseconds, met):
    assert Target("load", [FIRST], limit_ms=50).score({FIRST: Result(FIRST, {"ours": microseconds})}).met is met
