"""The floor where memory is the limit: a kernel that reads as many bytes, and does nothing else."""

import functools
import math

import torch
import triton
import triton.language as tl

from cutlass_ops.tuning.timing import Call, rotated

WORDS_PER_BLOCK = 4096


@triton.jit
def bare_read(words, sums, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0).to(tl.int64)
    # The sum keeps the loads from being optimized away.
    tl.store(sums + block, tl.sum(tl.load(words + block * BLOCK + tl.arange(0, BLOCK))))


def read_calls(nbytes: int) -> list[Call]:
    """Returns calls for `time_interleaved` that each read `nbytes`."""
    blocks = math.ceil(nbytes / (4 * WORDS_PER_BLOCK))
    words = torch.randn(blocks * WORDS_PER_BLOCK, dtype=torch.float32, device="cuda")
    sums = torch.empty(blocks, dtype=torch.float32, device="cuda")
    return [functools.partial(bare_read[(blocks,)], copy, sums, WORDS_PER_BLOCK) for copy in rotated(words)]
