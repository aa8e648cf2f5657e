"""Sampling against transformers' processors: the reference, the kernels in Triton's interpreter, and on a GPU."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import generation as stock

from cutlass_ops.ops import sampling
from tests.portable.interpreter import interpreted

SETTINGS = {
    "plain": {},
    "top_k": {"top_k": 5, "temperature": 0.7},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.2, "temperature": 1.5},
    "wide top_k": {"top_k": 300, "top_p": 0.8, "temperature": 3.0},
    "all": {"penalty": 1.8, "suppressed": [3, 70], "top_k": 40, "top_p": 0.9, "min_p": 0.02, "temperature": 1.3},
}


def started(logits, draws, **options):
    layouts = sampling.layouts(*logits.shape).items()
    tensors = {name: logits.new_full(shape, 77, dtype=dtype) for name, (shape, dtype) in layouts}
    state = sampling.State(logits.new_empty(len(logits), dtype=torch.int64), **tensors)
    sampling.start(state, draws, **options)
    return state


def expected(logits, seen, penalty=1.0, suppressed=(), temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    steps = [stock.RepetitionPenaltyLogitsProcessor(penalty), stock.SuppressTokensLogitsProcessor([-1, *suppressed])]
    steps += [stock.TemperatureLogitsWarper(temperature), stock.TopKLogitsWarper(top_k or logits.shape[1])]
    steps += [stock.TopPLogitsWarper(top_p), stock.MinPLogitsWarper(min_p)]
    # Where top-p cuts through equal scores, transformers' sort decides. It is stable on a GPU alone.
    with mock.patch("torch.sort", partial(torch.sort, stable=True)):
        for step in steps:
            logits = step(seen, logits.float())
    return logits.softmax(-1)[0].double().cpu()


def check_distribution(device, vocabulary, rows, rounds, name):
    """Rounded to bf16, many logits are equal."""
    torch.manual_seed(0)
    logits = (3 * torch.randn(1, vocabulary)).bfloat16().to(device)
    seen = logits.topk(6).indices[:, ::2]
    counts = torch.zeros(vocabulary, dtype=torch.float64)
    for _ in range(rounds):
        state = started(logits.expand(rows, -1), True, seen=seen.expand(rows, -1), **SETTINGS[name])
        sampling.choose(logits.expand(rows, -1), state, True)
        counts += state.tokens.bincount(minlength=vocabulary).cpu()
    mean = expected(logits, seen, **SETTINGS[name]) * rows * rounds
    # Float32 sums may move top-p's edge by a few tokens, where each has a share of a millionth.
    assert counts[mean == 0].sum() <= (vocabulary > 10**5 and "top_p" in name)

    # Pearson's test, on bins of neighbours in rank that each expect about 20 draws
    order = mean.argsort(descending=True)
    bins = ((mean[order].cumsum(0) - mean[order] / 2) / 20).long().clamp(max=max(rows * rounds // 20 - 1, 0))
    got, want = (bins.bincount(each[order]) for each in (counts, mean))
    got, want = got[want > 0], want[want > 0]
    assert ((got - want) ** 2 / want).sum() < len(want) + 5 * math.sqrt(2 * len(want))


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_have_transformers_distribution(device, name):
    sizes = (1000, 2000, 1) if device == "cpu" else (128256, 1000, 100)
    check_distribution(device, *sizes, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_draws_from_a_small_odd_vocabulary(cuda, name):
    check_distribution(cuda, 1001, 70000, 3, name)


def test_the_interpreted_kernels_draw_only_what_is_kept():
    interpreted(check_distribution, "cpu", 9000, 4, 1, "all")


def check_greedy_choice_and_the_end(device):
    logits = torch.zeros(3, 1100, device=device)
    logits[0, [9, 1099]], logits[1, 1099], logits[1, 70], logits[2, 500] = 2.0, 3.0, 2.0, math.nan
    state = started(logits, False, penalty=4.0, late=[1099], min_steps=1, stop=[1099, 5000], pad=7)
    history = []
    for _ in range(3):
        sampling.choose(logits, state, False)
        history.append(state.tokens.tolist())
    assert history == [[9, 70, 500], [1099, 1099, 500], [7, 7, 500]]
    statuses = [sampling.ENDED, sampling.ENDED, sampling.RUNNING]
    assert state.status.tolist() == [[history[2], statuses], [history[1], statuses]]

    state = started(logits, True, top_p=0.0)
    sampling.choose(logits, state, True)
    assert state.tokens[:2].tolist() == [1099, 1099] and state.status[0, 1, 2] == sampling.INVALID


def test_greedy_choice_and_the_end(device):
    check_greedy_choice_and_the_end(device)
    if device == "cpu":
        interpreted(check_greedy_choice_and_the_end, device)


@pytest.mark.gpu
def test_starting_does_not_wait_for_the_gpu(cuda):
    logits, seen = torch.zeros(2, 150_000, device=cuda), torch.tensor([[0, -1, 5], [-1, 7, 150_000]], device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        state = started(logits, True, seen=seen, suppressed=[3], late=[3, 4], stop=[4])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.seen.nonzero().tolist() == [[0, 0], [0, 5], [1, 7]]
    assert state.marks[2:6].tolist() == [0, sampling.SUPPRESSED | sampling.LATE, sampling.LATE | sampling.STOP, 0]


def test_each_step_draws_afresh(device):
    logits = torch.zeros(1, 5000, device=device)
    state, drawn = started(logits, True, top_k=50), set()  # All tie, so top-k keeps all.
    for _ in range(20):
        sampling.choose(logits, state, True)
        drawn.add(int(state.tokens))
    assert len(drawn) >= 18 and max(drawn) > 1000
