"""Chooses each sequence's next token from its logits, and tests for its end, without the host.

Every setting is read from device memory, so one CUDA graph serves them all. The steps are transformers', in its order:
repetition penalty, suppressed tokens, temperature, top-k, top-p and min-p.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime import machine

ENDED, RUNNING, INVALID = 0, 1, 2  # a sequence's status; the last where its scores are no distribution
SUPPRESSED, LATE, STOP = 1, 2, 4  # the bits of a token's marks


class State(NamedTuple):
    """Contiguous tensors on one device. `layouts` gives all but the first, and `start` fills them."""

    tokens: Tensor  # int64 [B]: the last choice
    status: Tensor  # choice `i` and then each sequence's status, at `i % 2`: the host reads one while the next is made
    steps: Tensor  # the choices made so far
    seen: Tensor  # 1 for each token that the sequence has had
    marks: Tensor
    reals: Tensor  # penalty, temperature, top-p, log of min-p
    integers: Tensor  # top-k, the steps before a late token may come, the padding token, the seed


def layouts(batch: int, vocabulary: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {
        "status": ((2, 2, batch), torch.int64),
        "steps": ((batch,), torch.int32),
        "seen": ((batch, vocabulary), torch.uint8),
        "marks": ((vocabulary,), torch.uint8),
        "reals": ((4,), torch.float32),
        "integers": ((4,), torch.int64),
    }


def start(
    state: State,
    draws: bool,
    *,
    penalty: float = 1.0,
    seen: Tensor | None = None,
    suppressed: Sequence[int] = (),
    late: Sequence[int] = (),
    min_steps: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop: Sequence[int] = (),
    pad: int = 0,
) -> None:
    """Begins new sequences, without waiting for the device. To draw tokens, it takes a seed from its generator.

    `seen` holds each sequence's tokens so far, `[B, N]`. The `late` tokens are suppressed in the first `min_steps`.
    After a token in `stop`, a sequence has ended and gets `pad`. Ids outside the vocabulary match no token.
    """
    vocabulary = len(state.marks)
    state.status.fill_(RUNNING)
    state.steps.zero_()
    state.seen.zero_()
    if seen is not None:
        exists = (seen >= 0) & (seen < vocabulary)
        state.seen.scatter_reduce_(1, seen.long() * exists, exists.byte(), "amax")
    marks = defaultdict[int, int](int)
    for bit, tokens in ((SUPPRESSED, suppressed), (LATE, late), (STOP, stop)):
        for token in filter(range(vocabulary).__contains__, tokens):
            marks[token] |= bit
    state.marks.zero_()
    if marks:
        places, bits = _sent([list(marks), list(marks.values())], state.integers)
        state.marks.scatter_(0, places, bits.byte())
    state.reals.copy_(_sent([penalty, temperature, top_p, math.log(min_p) if min_p else -math.inf], state.reals))
    state.integers.copy_(_sent([top_k if top_k < vocabulary else 0, min_steps, pad, 0], state.integers))
    if draws:
        state.integers[3:].random_(2**62)


def choose(logits: Tensor, state: State, draws: bool) -> None:
    """Draws a token for each row of `logits`, `[B, V]`, or else takes the first of the likeliest."""
    if logits.is_cuda or machine.interprets_triton():
        from cutlass_ops.kernels.portable import sampling

        sampling.launch(logits.contiguous(), *state, draws)
    else:
        reference(logits, state, draws)


def reference(logits: Tensor, state: State, draws: bool) -> None:
    """The same in plain PyTorch, with other random numbers. It is what runs on a CPU."""
    penalty, temperature, top_p, log_min_p = state.reals.tolist()
    top_k, min_steps, pad, seed = state.integers.tolist()
    step, scores = int(state.steps[0]), logits.float()
    scores = torch.where(state.seen > 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    scores = scores.masked_fill(state.marks & (SUPPRESSED | LATE * (step < min_steps)) > 0, -math.inf) / temperature
    top = scores.amax(-1, keepdim=True)
    if draws:
        if top_k:
            scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -math.inf)
        ascending, order = scores.sort(stable=True)
        is_cut = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        is_cut[:, -1] = False
        scores = scores.masked_fill(is_cut.scatter(1, order, is_cut) | (scores < top + log_min_p), -math.inf)
        generator = torch.Generator(scores.device).manual_seed(seed + step)
        scores = scores - torch.empty_like(scores).exponential_(generator=generator).log()

    was_running = state.status[1 - step % 2, 1] == RUNNING
    chosen = scores.argmax(-1)
    status = torch.where(was_running & (state.marks[chosen] & STOP == 0), RUNNING, ENDED)
    state.seen.scatter_(1, chosen[:, None], 1)
    state.tokens.copy_(torch.where(was_running, chosen, pad))
    state.status[step % 2] = torch.stack([state.tokens, status.masked_fill(~top[:, 0].isfinite() & draws, INVALID)])
    state.steps.add_(1)


def _sent(values: list[Any], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
