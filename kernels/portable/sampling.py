"""The kernels of `ops.sampling`, which has the meaning of their arguments. Nothing is sorted.

The first scores every token, over the whole chip, and notes the best score of each group of 64. The second, one program
a sequence, then reads only the groups that top-k can reach.

A draw is the token with the highest score plus Gumbel noise. Top-p keeps a token if the mass that outranks it is below
p. If the draw fails that test, every kept token outranks it, so the best of those is tested next, with the same noise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GROUP = tl.constexpr(64)
_SCORED_GROUPS = tl.constexpr(16)  # by a program of the first kernel
_TILE_GROUPS = tl.constexpr(128)  # that the second reads at once
_INF = tl.constexpr(float("inf"))
_LOWEST_RANK = tl.constexpr(-0x7F800001)  # that of -inf


def launch(
    logits: Tensor,
    tokens: Tensor,
    status: Tensor,
    steps: Tensor,
    seen: Tensor,
    marks: Tensor,
    reals: Tensor,
    integers: Tensor,
    draws: bool,
) -> None:
    batch, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, _GROUP.value * _SCORED_GROUPS.value)
    groups = blocks * _SCORED_GROUPS.value
    scores = logits.new_empty(batch, groups * _GROUP.value, dtype=torch.float32)
    noisy = torch.empty_like(scores) if draws else scores
    maxima, listed = scores.new_empty(batch, groups), scores.new_empty(batch, groups, dtype=torch.int32)
    shared = scores, noisy, maxima, steps, seen, marks, reals, integers
    _score[(batch * blocks,)](logits, *shared, vocabulary, groups, draws)
    padded = triton.next_power_of_2(groups)
    _choose[(batch,)](tokens, status, listed, *shared, vocabulary, groups, padded, draws, num_warps=16)


@triton.jit
def _score(
    logits: tl.tensor, scores: tl.tensor, noisy: tl.tensor, maxima: tl.tensor, steps: tl.tensor, seen: tl.tensor,
    marks: tl.tensor, reals: tl.tensor, integers: tl.tensor, VOCABULARY: tl.constexpr, GROUPS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = GROUPS // _SCORED_GROUPS
    row = (tl.program_id(0) // blocks).to(tl.int64)
    group = tl.program_id(0) % blocks * _SCORED_GROUPS + tl.arange(0, _SCORED_GROUPS)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    exists, step = token < VOCABULARY, tl.load(steps + row)

    x = tl.load(logits + row * VOCABULARY + token, exists, 0.0).to(tl.float32)
    penalty = tl.load(reals)
    is_seen = tl.load(seen + row * VOCABULARY + token, exists, 0) != 0
    x = tl.where(is_seen, tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)), x)
    banned = tl.where(step < tl.load(integers + 1), 3, 1)
    is_allowed = exists & (tl.load(marks + token, exists, 0).to(tl.int32) & banned == 0)
    x = tl.div_rn(tl.where(is_allowed, x, -_INF), tl.load(reals + 1))
    x = tl.where(x != x, _INF, x)  # NaN wins an argmax, and no draw is valid beside it.
    tl.store(scores + row * GROUPS * _GROUP + token, x)
    tl.store(maxima + row * GROUPS + group, tl.max(x, 1))

    if DRAWS:
        zero = token * 0
        bits, _, _, _ = tl.philox(tl.load(integers + 3), token, zero + row.to(tl.int32), zero + step, zero)
        # Small values decide the draw, and keep their precision. The largest stays below 1.
        uniform = tl.minimum((bits.to(tl.uint32).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        exponential = tl.where(uniform < 2.0**-10, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
        tl.store(noisy + row * GROUPS * _GROUP + token, x - tl.log(exponential))


@triton.jit
def _choose(
    tokens: tl.tensor, status: tl.tensor, listed: tl.tensor, scores: tl.tensor, noisy: tl.tensor, maxima: tl.tensor,
    steps: tl.tensor, seen: tl.tensor, marks: tl.tensor, reals: tl.tensor, integers: tl.tensor,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, DRAWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    scores, noisy, listed = scores + row * GROUPS * _GROUP, noisy + row * GROUPS * _GROUP, listed + row * GROUPS
    group = tl.arange(0, PADDED_GROUPS)
    best = tl.load(maxima + row * GROUPS + group, group < GROUPS, -_INF)
    top = tl.max(best)
    is_valid = (top > -_INF) & (top < _INF)

    token = tl.min(tl.where(best == top, group, GROUPS)) * _GROUP + tl.arange(0, _GROUP)
    chosen = tl.min(tl.where(tl.load(scores + token) == top, token, VOCABULARY - 1))
    if DRAWS:
        if is_valid:
            chosen = _draw(scores, noisy, listed, group, best, top, reals, tl.load(integers).to(tl.int32))

    batch, step = tl.num_programs(0), tl.load(steps + row)
    own, last = status + step % 2 * 2 * batch + row, status + (step + 1) % 2 * 2 * batch + row
    was_running = tl.load(last + batch) == 1
    outcome = (was_running & (tl.load(marks + chosen) & 4 == 0)).to(tl.int64)
    if DRAWS:
        outcome = tl.where(is_valid, outcome, 2)
    result = tl.where(was_running, chosen.to(tl.int64), tl.load(integers + 2))
    tl.debug_barrier()  # Every thread has read what one now overwrites.
    tl.store(seen + row * VOCABULARY + chosen, 1)
    tl.store(tokens + row, result)
    tl.store(own, result)
    tl.store(own + batch, outcome)
    tl.store(steps + row, step + 1)


@triton.jit
def _draw(
    scores: tl.tensor, noisy: tl.tensor, listed: tl.tensor, group: tl.tensor, best: tl.tensor, top: tl.tensor,
    reals: tl.tensor, top_k: tl.tensor,
) -> tl.tensor:  # fmt: skip
    # A bound that top_k groups reach, and so at least as many tokens
    low, high = tl.full((), _LOWEST_RANK, tl.int64), _rank(top) + 1
    is_open = top_k > 0
    while is_open:
        middle = (low + high) >> 1
        count = tl.sum((best >= _value(middle)).to(tl.int32))
        low, high = tl.where(count >= top_k, middle, low), tl.where(count >= top_k, high, middle)
        is_open = (high - low > 1) & ((count < top_k) | (count > _TILE_GROUPS))

    is_listed = ((best >= _value(low)) & (best > -_INF)).to(tl.int32)
    tl.store(listed + tl.cumsum(is_listed, 0) - 1, group, is_listed != 0)
    length = tl.sum(is_listed)
    tl.debug_barrier()

    # The top_k-th highest score, or any value that parts the same tokens from the rest
    _, first = _tile(scores, listed, 0, length)
    high, is_open = _rank(top) + 1, top_k > 0
    while is_open:
        middle = (low + high) >> 1
        count, start = tl.sum((first >= _value(middle)).to(tl.int32)), tl.full((), _TILE_GROUPS, tl.int32)
        while start < length:
            count += tl.sum((_tile(scores, listed, start, length)[1] >= _value(middle)).to(tl.int32))
            start += _TILE_GROUPS
        low, high = tl.where(count >= top_k, middle, low), tl.where(count >= top_k, high, middle)
        is_open = (high - low > 1) & (count != top_k)

    cut, floor, top_p = _value(low), top + tl.load(reals + 3), tl.load(reals + 2)
    total, chosen = _best_above(scores, noisy, listed, length, top, cut, floor, -_INF, -1)
    is_open = top_p < 1
    while is_open:
        mass, better = _best_above(scores, noisy, listed, length, top, cut, floor, tl.load(scores + chosen), chosen)
        is_open = (mass >= top_p * total) & (better >= 0)
        chosen = tl.where(is_open, better, chosen)
    return chosen


@triton.jit
def _best_above(
    scores: tl.tensor, noisy: tl.tensor, listed: tl.tensor, length: tl.tensor, top: tl.tensor, cut: tl.tensor,
    floor: tl.tensor, pivot_score: tl.tensor, pivot: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Of the tokens from `cut` up that outrank `pivot`: their mass, and the draw among those from `floor` up, or -1.

    Of two equal scores the later token ranks higher, as in transformers' ascending sort.
    """
    mass, winning = tl.zeros((_TILE_GROUPS, _GROUP), tl.float32), tl.full((_TILE_GROUPS, _GROUP), -_INF, tl.float32)
    winner, start = tl.full((_TILE_GROUPS, _GROUP), -1, tl.int32), tl.full((), 0, tl.int32)
    while start < length:
        token, x = _tile(scores, listed, start, length)
        key = tl.load(noisy + token)
        counts = (x >= cut) & ((x > pivot_score) | ((x == pivot_score) & (token > pivot))) & (x > -_INF)
        mass += tl.where(counts, tl.exp(x - top), 0.0)
        wins = counts & (x >= floor) & (key > winning)
        winning, winner = tl.where(wins, key, winning), tl.where(wins, token, winner)
        start += _TILE_GROUPS
    return tl.sum(mass), tl.max(tl.where(winning == tl.max(winning), winner, -1))


@triton.jit
def _tile(scores: tl.tensor, listed: tl.tensor, start: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The tokens and the scores of the listed groups from `start` on."""
    place = start + tl.arange(0, _TILE_GROUPS)
    token = tl.load(listed + place, place < length, 0)[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return token, tl.load(scores + token, (place < length)[:, None], -_INF)


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """An integer that orders floats as their values do."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _value(rank: tl.tensor) -> tl.tensor:
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
