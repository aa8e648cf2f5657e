"""Finds the kernels that a program can need at any size, so that they compile side by side and ahead."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.hf.generation.program import Program
from cutlass_ops.kernels.runtime import plan
from cutlass_ops.lowering.capturable import NotCapturableError, Sizes, Spec
from cutlass_ops.ops import sampling

# A matmul's config changes with its rows at each few of them at first, then with the number of tiles.
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# The first is also the size on which Inductor tunes its own kernels.
_PROMPTS = (2048, 32, 64, 128, *range(256, 1024, 64), *range(1024, 4097, 128))


def wanted_kernels(program: Program, weights: list[list[Tensor]]) -> set[Any]:
    """Runs each kind of layer, and the head, on zeros. Our CuTe kernels are only noted, and not launched."""
    kernels: set[Any] = set()
    token = plan.wanted.set(kernels)
    try:
        for piece, own in dict(zip([*program.layers, program.exit], weights, strict=True)).items():
            for sizes in _sizes(program.form.is_step or piece is program.exit):
                start, stop = piece.weights.start, piece.weights.stop
                inputs = [_filled(spec, sizes) for spec in (*piece.specs[:start], *piece.specs[stop:])]
                piece.for_sizes(sizes)(sizes, [*inputs[:start], *own, *inputs[start:]])
    except (NotCapturableError, torch.OutOfMemoryError):
        pass  # No request may ever have that size. If one does, its kernels compile then.
    finally:
        plan.wanted.reset(token)
    return kernels


def load_sampling(logits: Spec) -> None:
    """Compiles the sampling kernels, and draws no seed."""
    scores = _filled(logits, {"batch": 1, "queries": 1})
    layouts = sampling.layouts(1, scores.shape[1]).items()
    tensors = {name: scores.new_ones(shape, dtype=dtype) for name, (shape, dtype) in layouts}
    for draws in (False, True):
        sampling.choose(scores, sampling.State(scores.new_zeros(1, dtype=torch.int64), **tensors), draws)


def _sizes(is_step: bool) -> Iterator[Sizes]:
    if is_step:
        yield from ({"batch": batch, "queries": 1, "slots": 256} for batch in _BATCHES)
    else:
        yield from ({"batch": 1, "queries": queries, "slots": queries} for queries in _PROMPTS)


def _filled(spec: Spec, sizes: Sizes) -> Tensor:
    """The lengths and the counts, the only int32 inputs, say that every token is new and real."""
    value = sizes["queries"] if spec.dtype == torch.int32 else 0
    return torch.full(spec.sized(sizes), value, dtype=spec.dtype, device=spec.device)
