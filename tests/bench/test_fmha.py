"""The cases of the prefill attention suite, shrunk to fit a CPU."""

import dataclasses
from functools import partial

import pytest
import torch

from cutlass_ops.bench import fmha
from cutlass_ops.bench.contest import check


def shrunk(case):
    sizes = dict(batch=2, length=64, heads=4, kv_heads=case.kv_heads and 2, head_size=64)
    return dataclasses.replace(case, **sizes, queries=case.queries and 24, page=case.page and 16)


@pytest.fixture(autouse=True)
def small_slices_and_a_rival_that_runs_anywhere(monkeypatch):
    monkeypatch.setattr(fmha, "_SCORES_A_SLICE", 1)
    for backend in ("CUDNN_ATTENTION", "FLASH_ATTENTION"):
        monkeypatch.setattr(fmha.SDPBackend, backend, fmha.SDPBackend.MATH)


@pytest.mark.parametrize("case", dict.fromkeys(map(shrunk, fmha.SUITE.table)), ids=lambda case: case.name)
def test_ours_and_the_rivals_solve_the_same_problem(case):
    contest = case.contest("cpu", lambda nbytes: 2)
    result = check(case, contest)
    assert (result.failure, result.details["left_out"]) == (None, {})
    first, second = contest.ours
    assert torch.equal(first(), second())


def test_dropout_is_timed_on_both_sides_and_ours_is_checked_with_it():
    case = shrunk(fmha.BIAS_AND_DROPOUT)
    contest = case.contest("cpu", lambda nbytes: 1)
    (ours,), (rival,) = contest.ours, contest.rivals["cudnn"]
    assert not torch.equal(rival(), rival())
    contest.ours = [partial(ours, seed=ours.keywords["seed"] + 1)]
    assert check(case, contest).failure.startswith("wrong result")
