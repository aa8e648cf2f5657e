"""In the suites of the fused, 16-bit and quantized kernels, ours and every rival solve the same problem."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from cutlass_ops.bench.compiled import compiled
from cutlass_ops.bench.contest import check
from cutlass_ops.bench.suites import SUITES


def shrunk(case):
    sizes = dict(m=min(getattr(case, "m", 1), 20), n=256, kv=128, k=384, tokens=4, groups=8)
    return dataclasses.replace(case, **{name: size for name, size in sizes.items() if hasattr(case, name)})


NAMES = ("dual", "merged", "mm", "quantize", "int8", "blockwise", "mixed")
CASES = dict.fromkeys(shrunk(case) for name in NAMES for case in SUITES[name].table if getattr(case, "m", 1) != 16)


def scaled_mm(a, b, scale_a, scale_b, out_dtype, use_fast_accum=False):
    assert a.stride(1) == b.stride(0) == 1
    if scale_a.shape[1] > 1:
        assert (scale_a.stride(), scale_b.stride()) == ((1, len(a)), (1, len(scale_b)))
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


def tinygemm(a, pairs, group, scales_and_offsets):
    q = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)
    scales, offsets = scales_and_offsets.repeat_interleave(group, 0).permute(2, 1, 0)
    return F.linear(a, (q.bfloat16() - 8) * scales + offsets)


@pytest.fixture
def rivals_on_the_cpu(monkeypatch):
    """PyTorch has these only for a GPU."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda pairs, k_tiles: pairs)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", tinygemm)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_contender_gives_the_expected_result(case, rivals_on_the_cpu):
    torch.manual_seed(0)
    contest = case.contest("cpu", lambda nbytes: 2)
    result = check(case, contest)
    assert (result.failure, result.details["left_out"]) == (None, {})
    for first, second in (contest.ours, *contest.rivals.values(), *contest.baselines.values()):
        assert torch.equal(contest.comparable(first()), contest.comparable(second()))


@pytest.mark.parametrize("case", [case for case in CASES if case.label.startswith("blockwise_")], ids=repr)
def test_the_blockwise_calls_have_a_scale_for_each_block(case, rivals_on_the_cpu):
    contest = case.contest("cpu", lambda nbytes: 1)
    scales = {name: x for name, x in contest.ours[0].keywords.items() if name.startswith("scale_")}
    assert scales.pop("scale_a").shape[1] == 3
    assert {scale.shape[-2:] for scale in scales.values()} == {(3, 2)}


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
        rival = compiled(double)
        assert [rival(torch.ones(size)).sum() for _ in range(2)] == [2 * size] * 2
    assert shapes == [[(size,)] for size in sizes]
