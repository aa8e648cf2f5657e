"""Shrunk to fit a CPU, the kernel suites pose the problems that their names say."""

import dataclasses
import functools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cutlass_ops.bench import reference
from cutlass_ops.bench.baselines import MAX_AUTOTUNE, compiled, deepgemm, max_autotune
from cutlass_ops.bench.cases import Result, Target
from cutlass_ops.bench.inputs import Inputs
from cutlass_ops.bench.kernel_case import KernelCase, check
from cutlass_ops.bench.suites import SUITES, attention, formats, grouped, large

LIMITS = dict(m=20, n=256, kv=128, k=384, tokens=8, groups=9, batch=2, length=64, heads=4, kv_heads=2, head_size=64)
LIMITS |= dict(queries=24, window=20, page=16)
ONE, TWO = Inputs("cpu"), Inputs("cpu", lambda nbytes: 2)


def shrunk(case):
    sizes = {name: min(size, limit) for name, limit in LIMITS.items() if (size := getattr(case, name, None))}
    return dataclasses.replace(case, **sizes | ({"heads": 4} if "heads" in sizes else {}))


CASES = dict.fromkeys(shrunk(x) for suite in SUITES.values() for x in suite.cases if isinstance(x, KernelCase))


def scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum=False):
    assert a.stride(1) == b.stride(0) == 1
    if scale_a.ndim and scale_a.shape[1] > 1:
        assert (scale_a.stride(), scale_b.stride()) == ((1, len(a)), (1, len(scale_b)))
    return reference.matmul(a, b, scale_a, scale_b).to(out_dtype)


def scaled_grouped_mm(a, b, scale_a, scale_b, offs, out_dtype, use_fast_accum):
    group = torch.repeat_interleave(offs.diff(prepend=offs.new_zeros(1)))
    return ((a.float()[:, None] @ b.float()[group])[:, 0] * scale_a[:, None] * scale_b[group]).to(out_dtype)


def tinygemm(a, pairs, group, scales_and_offsets):
    q = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)
    scales, offsets = scales_and_offsets.repeat_interleave(group, 0).permute(2, 1, 0)
    return F.linear(a, (q.bfloat16() - 8) * scales + offsets)


@pytest.fixture
def stock_on_the_cpu(monkeypatch):
    """PyTorch has these only for a GPU."""
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda pairs, k_tiles: pairs)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", tinygemm)
    monkeypatch.setattr(reference, "_SCORES_A_SLICE", 1)
    for backend in ("CUDNN_ATTENTION", "FLASH_ATTENTION"):
        monkeypatch.setattr(attention.SDPBackend, backend, attention.SDPBackend.MATH)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_column_gives_the_expected_result_on_each_copy(case, stock_on_the_cpu):
    problem = case.problem(TWO)
    tuned = {name: adapter for name, adapter in case.optional_baselines().items() if name == MAX_AUTOTUNE}
    result, timed = check(case, problem, tuned)
    assert (result.failure, result.left_out) == (None, {})
    for first, second in [problem.ours] if problem.deterministic else timed.values():
        assert torch.equal(problem.comparable(first()), problem.comparable(second()))


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_every_target_has_cases_and_every_case_has_a_target(suite):
    assert all(target.cases for target in suite.targets)
    assert {case for target in suite.targets for case in target.cases} == set(suite.cases)


def test_no_held_out_weight_is_fitted():
    fitted, held_out = (set(large.shapes(models, [1])) for models in (large.FITTED, large.HELD_OUT))
    assert not fitted & held_out and min(len(fitted), len(held_out)) > 20
    assert (3000, 3584, 18944) in {(case.m, case.n, case.k) for case in large.SUITE.targets[0].cases}


def test_one_slow_case_misses_a_target_for_the_worst():
    cases = large.SUITE.cases[:2]
    results = {x: Result(x, {"ours": 2, "torch": us}, ["torch"]) for x, us in zip(cases, (1, 16), strict=True)}
    scores = [Target("", cases, 0.97, is_worst=is_worst).score(results) for is_worst in (False, True)]
    assert [(score.value, score.met) for score in scores] == [(pytest.approx(2), True), (0.5, False)]


def test_names_are_unique():
    names = [case.name for suite in SUITES.values() for case in suite.cases]
    assert len(set(names)) == len(names)


def test_a_copy_has_its_own_memory_and_the_same_layout():
    first, second = (call.args[1] for call in shrunk(SUITES["matmul"].cases[0]).problem(TWO).ours)
    assert first.data_ptr() != second.data_ptr() and first.stride() == second.stride()
    weights = [b for x in grouped.Experts(8, 32, 64, 128, "fast", "list").problem(TWO).ours for b in x.keywords["b"]]
    assert len({b.untyped_storage().data_ptr() for b in weights}) == 16
    assert {b.stride() for b in weights} == {(1, 64)}


def test_the_floor_counts_only_the_bytes_that_are_needed():
    whole = attention.Decode(8, 8192)
    assert whole.bytes_read == 256 * 2**20
    for change in (dict(mask_keeps=0.25), dict(window=2048), dict(fp8_cache=True, head_size=64)):
        assert dataclasses.replace(whole, **change).bytes_read == 64 * 2**20
    assert grouped.Experts(128, 32, 64, 1, "bf16").problem(ONE).floor_bytes == 2 * 8 * (32 * 64 + 64 + 32)
    assert grouped.Experts(128, 32, 64, 1, "fast", "fused").problem(ONE).floor_bytes == 8 * 32 * 64 + 64 + 2 * 8 * 16


def test_dropout_is_timed_on_both_sides_and_ours_is_checked_with_it(stock_on_the_cpu):
    case = attention.Fmha(2, 64, heads=4, bias=True, dropout=0.1)
    problem = case.problem(ONE)
    (ours,), (baseline,) = problem.ours, problem.baselines["cudnn"]
    assert not torch.equal(baseline(), baseline())
    problem.ours = [partial(ours, seed=ours.keywords["seed"] + 1)]
    assert check(case, problem)[0].failure.startswith("wrong result")


@pytest.mark.parametrize("on_sm100", [False, True])
@pytest.mark.parametrize("case", [formats.Blockwise(4, 256, 384), formats.BlockwiseExperts(8, 256, 384, 4)], ids=repr)
def test_blockwise_scales_are_powers_of_two_where_deepgemm_needs_them(case, on_sm100, monkeypatch, stock_on_the_cpu):
    monkeypatch.setattr(deepgemm, "_takes_exponents", lambda scale: on_sm100)
    problem = case.problem(ONE)
    (call,) = problem.ours
    scale_a, scale_b = call.args[2:] if len(call.args) == 4 else (call.keywords[f"scale_{x}"] for x in "ab")
    assert (scale_a.shape[1], scale_b.shape[-2:]) == (3, (3, 2))
    assert [bool((torch.frexp(scale).mantissa == 0.5).all()) for scale in (scale_a, scale_b)] == [on_sm100] * 2
    assert check(case, problem)[0].failure is None


def test_max_autotune_is_stock_in_that_mode(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda: options)
    (call,) = max_autotune(lambda: None)[MAX_AUTOTUNE]([partial(print)]).calls
    assert call() == dict(mode="max-autotune-no-cudagraphs", fullgraph=True, dynamic=False)


def test_every_case_gets_a_static_graph_however_many_there_are(monkeypatch):
    shapes = []

    def backend(graph, inputs):
        shapes.append([tuple(x.shape) for x in inputs])
        return graph

    def double(x):
        return 2 * x

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    sizes = range(2, 4 + torch._dynamo.config.recompile_limit)
    for size in sizes:
        baseline = compiled(double)
        assert [baseline(torch.ones(size)).sum() for _ in range(2)] == [2 * size] * 2
    assert shapes == [[(size,)] for size in sizes]
