"""Kernels of a compiled graph start before the earlier ones end, and read nothing that may still be written."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import cutlass_ops
from cutlass_ops.kernels.runtime import overlap
from cutlass_ops.kernels.runtime.overlap import Overlap
from cutlass_ops.ops.mm import OPERATOR as MM
from tests import fused
from tests.helpers import BF16, capture, same_bits, scaled_mm_inputs
from tests.kernels.dry_run import launches_on
from tests.lowering.helpers import compile_and_run, half, kernel_calls, worst_row_error
from tests.property.families import STREAMED, call_of, with_streamed_weights

REPLAYS = 10_000


def chain(x, first, second, third):
    return F.linear(F.linear(F.linear(x, first), second), third)


def writes_a_weight(x, first, second, third):
    x = F.linear(x, first)
    second.index_copy_(0, torch.arange(len(x), device=x.device), x)
    return F.linear(F.linear(x, second), third)


def computes_a_weight(x, first, second, third):
    return chain(x, first, F.linear(second, first), third)


def step(x, first, second, cache):
    q = F.linear(x, first).view(2, 1, 1, 64).cos()
    out = F.scaled_dot_product_attention(q, cache, cache).view(2, 64)
    return F.linear(out.float().softmax(-1).to(BF16), second)


def experts(x, first, second, third, offs, moved=lambda offs: offs):
    def product(x, weight, offs):
        return torch._grouped_mm(x, weight.view(-1, 64, 64).mT, offs=offs)

    return product(product(product(x, first, offs), second, later := moved(offs)), third, later)


def overlaps(function, target="sm90", *more):
    report = cutlass_ops.explain(function, half(2, 64), *(half(64, 64) for _ in range(3)), *more, target=target)
    return ["".join(re.findall(r"overlap='(\w+)'", call)) for call in kernel_calls(report)]


def early_kernels(target="sm90", function=step):
    """For each of Inductor's kernels, whether it is launched early, and whether it waits before all else."""
    code = cutlass_ops.explain(
        function, half(2, 64), half(64, 64), half(64, 64), half(2, 1, 32, 64), target=target
    ).code
    waits = r"\ndef triton_.*\):\n.*gdc_launch_dependents\(\)\n.*gdc_wait\(\)\n"
    kernels = code.split("async_compile.triton(")[1:]
    return [(re.findall(r"'launch_pdl': (\w+)", each) == ["True"], bool(re.search(waits, each))) for each in kernels]


def test_the_first_matmul_is_a_fence_and_the_others_stream():
    assert overlaps(chain) == ["fence", "stream", "stream"]


def test_a_weight_that_the_graph_writes_or_computes_is_not_streamed():
    assert overlaps(writes_a_weight) == ["fence", "", "stream"]
    assert overlaps(computes_a_weight) == ["fence", "stream", "", "stream"]


@pytest.mark.parametrize(
    ("moved", "second"),
    [
        (lambda offs: offs, "stream"),
        (lambda offs: offs - 1, "fence_offsets"),
        (lambda offs: offs.sub_(1), "fence_offsets"),
    ],
    ids=["the same", "new ones", "written in place"],
)
def test_experts_stream_only_behind_a_fence_on_their_own_offsets(moved, second):
    found = overlaps(partial(experts, moved=moved), "sm90", torch.tensor([2], dtype=torch.int32))
    assert found == ["fence_offsets", second, "stream"]


@torch.library.custom_op("overlap_test::refill", mutates_args=["weight"])
def refill(weight: torch.Tensor, x: torch.Tensor) -> None:
    weight.copy_(x[:1])


@pytest.mark.parametrize(
    "write",
    [lambda w, x: w.mul_(x[0]), lambda w, x: w[:2].copy_(x), refill, lambda w, x: refill(w[8:], x)],
    ids=["in place", "a slice", "a custom op", "a custom op on a view"],
)
def test_nor_is_one_that_is_written_in_any_other_way(write):
    def function(x, first, second, third):
        write(second, x := F.linear(x, first))
        return F.linear(F.linear(x, second), third)

    assert overlaps(function) == ["fence", "", "stream"]


def test_inductors_kernels_in_a_decode_step_start_early_and_wait():
    assert early_kernels() == [(True, True)] * 2


def test_inductors_own_option_waits_first_too(monkeypatch):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", "dependent_launch")
    with config.patch({"triton.enable_pdl": True}):
        assert early_kernels() == [(True, True)] * 2


@pytest.mark.parametrize(("target", "disabled"), [("sm89", ""), ("sm90", "streaming,dependent_launch")])
def test_neither_is_on_when_disabled_or_on_another_card(monkeypatch, target, disabled):
    monkeypatch.setenv("CUTLASS_OPS_DISABLE", disabled)
    assert overlaps(chain, target) == [""] * 3
    assert early_kernels(target) == [(False, False)] * 2


def test_the_launch_gets_the_overlap_unless_it_copies_the_weight():
    run = partial(MM.run_into, torch.empty(2, 64, dtype=BF16), a=half(2, 64))
    aligned, unaligned = half(64, 64).T, half(64, 65)[:, 1:].T
    with launches_on() as launches:
        for name, b in [("", aligned), ("fence", aligned), ("stream", aligned), ("stream", unaligned)]:
            run(b=b, overlap=name)
        with overlap.fenced():
            run(b=aligned, overlap="fence")
            run(b=aligned, overlap="fence_offsets")
    expected = [Overlap.PREFETCH, Overlap.FENCE, Overlap.STREAM, Overlap.FENCE, Overlap.STREAM, Overlap.FENCE]
    assert [launch.arguments[2] for launch in launches] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("family", STREAMED)
def test_streaming_changes_no_bit(cuda, family):
    assert same_bits(*with_streamed_weights(call_of(family, cuda)))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 20000, 256), (8, 20000, 3072), (1, 4096, 14336), (16, 2048, 8192)])
def test_streaming_with_more_tiles_than_ctas_and_more_steps_than_stages(cuda, m, n, k):
    inputs = scaled_mm_inputs(m, n, k, cuda)
    assert same_bits(*with_streamed_weights(lambda: (cutlass_ops.scaled_mm(**inputs),)))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("tokens", "groups", "n", "k"), [(1, 128, 2048, 768), (2, 300, 1024, 2048), (24, 33, 4096, 256)]
)
def test_streaming_experts_in_any_window_of_groups(cuda, tokens, groups, n, k):
    fused.check_experts(fused.experts_inputs(cuda, tokens, 4, groups, k, n, lost=1), overlap="stream")


@pytest.mark.gpu
@pytest.mark.parametrize("function", [chain, writes_a_weight, computes_a_weight])
def test_weights_that_our_own_kernel_has_only_just_written(cuda, function):
    """The writer is slow and leaves most of the card free, so the graph's kernels could all start beside it."""
    x, right, lefts = half(2, 64).cuda(), half(64, 2**14).cuda().T / 8, [half(192, 2**14).cuda() for _ in range(2)]
    compiled = torch.compile(function, backend="cutlass_ops", fullgraph=True)
    weights = torch.zeros(192, 64, dtype=BF16, device=cuda)
    parts = weights.split(64) if function is not writes_a_weight else (weights[:64], half(64, 64).cuda(), weights[128:])

    def run(left, pause=lambda: None):
        MM.run_into(weights, a=left, b=right)
        pause()
        return compiled(x, *parts)

    with torch.no_grad():
        expected = torch.stack([[run(left, torch.cuda.synchronize) for _ in range(2)][1] for left in lefts])
        assert not torch.equal(*expected) and expected.isfinite().all()
        wrong = torch.zeros((), dtype=torch.int64, device=cuda)
        graph, _ = capture(lambda: wrong.add_((torch.stack([run(left) for left in lefts]) != expected).sum()))
    for _ in range(REPLAYS):
        graph.replay()
    assert wrong.item() == 0


@pytest.mark.gpu
def test_a_decode_step_follows_its_input_at_every_replay(cuda):
    xs, given = [half(2, 64).cuda() for _ in range(2)], [half(*shape).cuda() for shape in [(64, 64)] * 2]
    given.append(half(2, 1, 4096, 64).cuda())
    with torch.no_grad():
        result, report = compile_and_run(step, xs[0], *given)
        assert worst_row_error(result, step(xs[0], *given)) < 0.02
        assert "gdc_wait" in report.code or torch.cuda.get_device_capability() != (9, 0)
        compiled = torch.compile(step, backend="cutlass_ops", fullgraph=True)
        expected = torch.stack([compiled(x, *given).cpu() for x in xs]).cuda()
        wrong = torch.zeros((), dtype=torch.int64, device=cuda)
        graph, _ = capture(lambda: wrong.add_((torch.stack([compiled(x, *given) for x in xs]) != expected).sum()))
    for _ in range(REPLAYS):
        graph.replay()
    assert wrong.item() == 0
