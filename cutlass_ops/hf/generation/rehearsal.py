"""Finds the kernels that a program can need at any size, so that they compile side by side and ahead."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.hf.generation.program import Piece, Program
from cutlass_ops.kernels.runtime import plan
from cutlass_ops.lowering.capturable import NotCapturableError, Sizes, Spec, Trace
from cutlass_ops.ops import sampling

# A matmul's config changes with its rows at each few of them at first, then with the number of tiles.
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# Attention splits a long cache among the SMs, as far as the batch leaves them idle.
_SLOTS, _MOST_SLOTS = (2304, 8192, 256), 20_000  # of one sequence, and of the batch
# The first is also the size on which Inductor tunes its own kernels.
_PROMPTS = (2048, 32, 64, 128, *range(256, 1024, 64), *range(1024, 4097, 128))
# Large groups of rows have configs of their own, which only a long prompt reaches when there are many experts.
_TOKENS_AN_EXPERT, _LONGEST_PROMPT = 256, 32768


def finish(program: Program, piece: Piece, weights: list[list[Tensor]], want: Callable[[set[Any]], None]) -> None:
    """Compiles the piece, and runs it on zeros at each size. Its CuTe kernels are not launched, but given to `want`."""
    own = dict(zip([*program.layers, program.exit], weights, strict=True)).get(piece)
    all_sizes = [] if own is None else list(_sizes(program.form.is_step, piece is program.exit, own))
    start, stop = piece.weights.start, piece.weights.stop

    def rehearse(trace: Trace) -> None:
        for sizes in filter(trace.takes, all_sizes):
            token = plan.wanted.set(kernels := set[Any]())
            try:
                with suppress(torch.OutOfMemoryError):  # If a request ever has that size, its kernels compile then.
                    inputs = [_filled(spec, sizes) for spec in (*piece.specs[:start], *piece.specs[stop:])]
                    trace(sizes, [*inputs[:start], *(own or ()), *inputs[start:]])
            finally:
                plan.wanted.reset(token)
            want(kernels)

    piece.finish(rehearse)
    with suppress(NotCapturableError):
        for sizes in all_sizes:
            piece.for_sizes(sizes, rehearse)


def load_sampling(logits: Spec) -> None:
    """Compiles the sampling kernels, and draws no seed."""
    scores = _filled(logits, {"batch": 1, "queries": 1})
    layouts = sampling.layouts(1, scores.shape[1]).items()
    tensors = {name: scores.new_ones(shape, dtype=dtype) for name, (shape, dtype) in layouts}
    for draws in (False, True):
        sampling.choose(scores, sampling.State(scores.new_zeros(1, dtype=torch.int64), **tensors), draws)


def _sizes(is_step: bool, is_head: bool, weights: list[Tensor]) -> Iterator[Sizes]:
    if is_step or is_head:
        caches = [(batch, slots) for batch in _BATCHES for slots in _SLOTS if batch * slots <= _MOST_SLOTS]
        yield from ({"batch": x, "queries": 1, "slots": y} for x, y in caches if y == _SLOTS[-1] or not is_head)
    else:
        experts = max((len(weight) for weight in weights if weight.ndim >= 3 and weight.shape[1] > 1), default=0)
        longest = min(_TOKENS_AN_EXPERT * experts, _LONGEST_PROMPT)
        prompts = (*_PROMPTS, longest) if longest > _PROMPTS[-1] else _PROMPTS
        yield from ({"batch": 1, "queries": queries, "slots": queries} for queries in prompts)


def _filled(spec: Spec, sizes: Sizes) -> Tensor:
    """The lengths and the counts, the only int32 inputs, say that every token is new and real."""
    value = sizes["queries"] if spec.dtype == torch.int32 else 0
    return torch.full(spec.sized(sizes), value, dtype=spec.dtype, device=spec.device)
