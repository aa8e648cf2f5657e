"""The benchmark's cases pose the problems that their names say, and a wrong result is never timed."""

import dataclasses
import math
import re
from functools import partial

import pytest
import torch

from cutlass_ops.bench import attention, host, matmul
from cutlass_ops.bench.attention import Decode
from cutlass_ops.bench.cases import Result, Suite, Target
from cutlass_ops.bench.contest import Contest, check, worst_row_error
from cutlass_ops.bench.matmul import Matmul
from cutlass_ops.bench.suites import SUITES


def shrunk(case):
    if isinstance(case, Matmul):
        return dataclasses.replace(case, m=min(case.m, 3), n=32, k=64)
    return dataclasses.replace(case, batch=2, length=256, window=case.window and 100)


KERNEL_CASES = dict.fromkeys(shrunk(case) for name in ("matmul", "attention", "routing") for case in SUITES[name].table)


@pytest.mark.parametrize("case", KERNEL_CASES, ids=lambda case: case.name)
def test_every_copy_gives_the_expected_result(case, monkeypatch):
    monkeypatch.setattr(attention.SDPBackend, "CUDNN_ATTENTION", attention.SDPBackend.MATH)
    contest = case.contest("cpu", lambda nbytes: 2)
    result = check(case, contest)
    assert result.failure is None
    if isinstance(case, Decode):
        assert result.details["left_out"] == {}
    first, second = contest.ours
    assert first.args[1].data_ptr() != second.args[1].data_ptr()
    assert first.args[1].stride() == second.args[1].stride()
    assert torch.equal(first(), second())


def test_the_floor_counts_only_the_bytes_that_are_needed():
    whole = Decode(8, 8192)
    assert whole.bytes_read == 256 * 2**20
    for change in (dict(mask_keeps=0.25), dict(window=2048), dict(fp8_cache=True, head_size=64)):
        assert dataclasses.replace(whole, **change).bytes_read == 64 * 2**20


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_every_target_covers_a_case_and_every_case_has_a_target(suite):
    assert all(any(map(target.covers, suite.table)) for target in suite.targets)
    assert all(any(target.covers(case) for target in suite.targets) for case in suite.table)


def test_names_are_unique():
    names = [case.name for suite in SUITES.values() for case in suite.table]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("fault", [1.1, math.nan])
def test_one_wrong_row_fails_the_case(fault):
    right = torch.randn(1000, 8)
    wrong = right.clone()
    wrong[567] *= fault
    result = check(Decode(1, 1), Contest([partial(torch.clone, wrong)], {}, lambda: right, 0.01, None))
    assert result.failure.startswith("wrong result")
    assert result.ratio() is None


def test_a_rival_that_refuses_or_is_wrong_is_left_out():
    right = torch.randn(4, 8)
    good = [partial(torch.clone, right)]
    rivals = {"good": good, "wrong": [partial(torch.neg, right)], "refuses": [partial(torch.mm, right, right)]}
    result = check(Decode(1, 1), Contest(good, rivals, lambda: right, 0.01, None))
    assert (result.failure, result.rivals, result.note) == (None, ["good"], "without wrong, refuses")


def test_a_result_of_another_shape_is_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        worst_row_error(torch.ones(1, 8), torch.ones(4, 8))


CASES = matmul.SUITE.table[:2]
SUITE = Suite("example", "", None, CASES, [Target("both", lambda case: True, 3.9)])
RESULTS = {
    CASES[0]: Result(CASES[0], {"ours": 10, "slow": 90, "quick": 20, "dense": 1, "read": 5}, ["slow", "quick"]),
    CASES[1]: Result(CASES[1], {"ours": 10, "slow": 80, "read": 5}, ["slow"]),
}


def test_a_score_is_the_geometric_mean_over_the_fastest_rival():
    (score,) = SUITE.scores(RESULTS)
    assert (score.value, score.floor_share, score.met) == (pytest.approx(4), pytest.approx(0.5), True)


def test_no_target_is_met_on_a_part_of_its_cases():
    (failed,) = SUITE.scores(RESULTS | {CASES[0]: Result(CASES[0], failure="crashed")})
    (filtered,) = SUITE.only(re.compile("m=16,")).scores({CASES[1]: RESULTS[CASES[1]]})
    for score in (failed, filtered):
        assert (score.value, score.measured, score.of, score.met) == (pytest.approx(8), 1, 2, None)


@pytest.mark.parametrize("microseconds, met", [(49_000, True), (51_000, False)])
def test_a_limit_is_judged_by_our_own_time(microseconds, met):
    case = host.SUITE.table[0]
    (score,) = host.SUITE.scores({case: Result(case, {"ours": microseconds})})
    assert score.met is met
