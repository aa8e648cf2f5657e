"""Dropout in `attention`: its generator, its exact result, and its statistics."""

import math

import pytest
import torch

import cutlass_ops
from cutlass_ops.ops.attend.dropout import keep_mask, philox
from tests.helpers import BF16, assert_differs, assert_matches, capture, case_name, same_bits
from tests.prefill import check_prefill, prefill_inputs, prefill_oracle

ONES = 0xFFFFFFFF


@pytest.mark.parametrize(
    "counter, key, expected",
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
    ids=["zeros", "ones", "pi"],
)
def test_philox_gives_random123s_known_answers(device, counter, key, expected):
    words = philox(torch.tensor(counter, device=device).unbind(), torch.tensor(key, device=device).unbind())
    assert tuple(map(int, words)) == expected


def test_each_weight_takes_its_own_half_word():
    shape, key = (2, 3, 2, 70), (0xA4093822, 0x899F31D0)
    seed = torch.tensor([(key[1] << 32 | key[0]) - 2**64])
    b, h, i, j = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    words = torch.stack(philox((j // 32 * 4 + j % 8 // 2, i, h, b), torch.tensor(key).unbind()), dim=-1)
    word = words.gather(-1, (j % 32 // 8)[..., None]).squeeze(-1)
    level = torch.where(j % 2 == 0, word % 65536, word // 65536)
    for threshold in (0, int(level[0, 0, 0, 0]), int(level[0, 0, 0, 0]) + 1, 65536):
        assert torch.equal(keep_mask(seed, shape, threshold / 65536), level >= threshold)
    assert torch.equal(keep_mask(seed, (1, 1, 2, 70), 0.5, origin=(1, 2)), level[1:, 2:] >= 32768)


@pytest.mark.parametrize(
    "options",
    [
        dict(dropout_p=0.1),
        dict(dropout_p=0.9, causal=True),
        dict(dropout_p=0.5, causal=True, window=70, heads=10, queries=129, capacity=513),
        dict(dropout_p=1e-9),
        dict(dropout_p=0.3, bias=BF16),
        dict(dropout_p=0.3, head_size=64),
        dict(dropout_p=0.3, head_size=256),
        dict(dropout_p=0.3, lengths=[300, 0, 77], page_size=16, causal=True),
    ],
    ids=case_name,
)
def test_matches_float64_with_the_same_keep_mask(device, options):
    check_prefill(prefill_inputs(device, **options))


@pytest.mark.parametrize("change", ["low word", "high word", "dropout_p"])
def test_the_seed_and_the_probability_change_the_output_but_not_the_lse(device, change):
    inputs = prefill_inputs(device, dropout_p=0.3)
    changed = {
        "low word": {"seed": inputs["seed"] + 1},
        "high word": {"seed": inputs["seed"] + 2**32},
        "dropout_p": {"dropout_p": 0.31},
    }[change]
    out, lse = check_prefill(inputs | changed)
    assert_differs(out, prefill_oracle(**inputs)[0])
    assert_matches(lse, prefill_oracle(**inputs | {"dropout_p": 0.0})[1])


def test_a_probability_of_one_gives_zeros(device):
    out, lse = check_prefill(prefill_inputs(device, dropout_p=1.0))
    assert (out == 0).all()
    assert lse.isfinite().all()


def _weights_as_output(device):
    """With equal logits and V the identity, the output is the softmax's weights: 1/128 before dropout."""
    inputs = prefill_inputs(device, queries=256, capacity=128)
    inputs["q"].zero_()
    inputs["v"].copy_(torch.eye(128))
    return inputs


@pytest.mark.parametrize("p", [0.1, 0.5], ids="p={}".format)
def test_weights_are_dropped_at_the_rate_and_independently(device, p):
    inputs = _weights_as_output(device)
    torch.manual_seed(0)
    weights = torch.stack([cutlass_ops.attention(**inputs, dropout_p=p) for _ in range(2)]).double()
    kept = weights != 0
    assert weights[kept].unique().tolist() == [pytest.approx(1 / 128 / (1 - p), rel=2**-7)]

    def assert_averages_zero(samples):  # of unit variance, to five standard deviations
        assert abs(samples.mean()) < 5 / math.sqrt(samples.numel())

    noise = (kept.double() - (1 - p)) / math.sqrt(p * (1 - p))
    assert_averages_zero(noise)
    for column in noise.unbind(-1):
        assert_averages_zero(column)
    for dim, size in enumerate(noise.shape):  # calls, sequences, heads, queries and keys
        for lag in (lag for lag in (1, 2, 8, 32, 64, 128) if lag < size):
            assert_averages_zero(noise.narrow(dim, 0, size - lag) * noise.narrow(dim, lag, size - lag))


def test_follows_manual_seed_and_advances_on_each_call(device):
    inputs = _weights_as_output(device)

    def two_calls(seed):
        torch.manual_seed(seed)
        return tuple(cutlass_ops.attention(**inputs, dropout_p=0.5) for _ in range(2))

    first, second = two_calls(1)
    assert same_bits(two_calls(1), (first, second))
    assert not same_bits(first, second)
    assert not same_bits(first, two_calls(2)[0])


def test_without_dropout_no_random_number_is_drawn(device):
    inputs = prefill_inputs(device)
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    cutlass_ops.attention(**inputs, dropout_p=0)
    assert torch.equal(state(), before)


@pytest.mark.gpu
def test_advances_on_each_replay_of_a_graph(cuda):
    inputs = _weights_as_output(cuda)
    graph, out = capture(lambda: cutlass_ops.attention(**inputs, dropout_p=0.5))

    def two_replays():
        torch.manual_seed(1)
        return tuple(graph.replay() or out.clone() for _ in range(2))

    first, second = two_replays()
    assert (first != second).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert same_bits(two_replays(), (first, second))
