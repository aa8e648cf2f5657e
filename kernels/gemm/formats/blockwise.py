"""FP8 operands with a scale for each 1×128 of `a` and each 128×128 of a weight."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128


class Blockwise(NamedTuple):
    """The scales travel with the pipeline's stages, and multiply each block's sum as it is promoted to fp32.

    `a_scales` is `[..., M, K/128]`, and a weight's `scales` is `[..., K/128, N/128]`. The launch sets the fields.
    """

    continued: bool = False  # The second side's columns follow the first's, in one tensor of scales.
    aligned: bool = True  # The second side begins where a block does.


def product(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    """Returns `[..., M, K]` by `[..., K, N]` in plain PyTorch, in fp32. Each block of K is summed and then scaled."""
    by_column = b_scales.repeat_interleave(BLOCK, dim=-1)[..., : b.shape[-1]]
    a, b = a.float(), b.float()
    with torch.autocast(a.device.type, enabled=False):
        total = a[..., :0] @ b[..., :0, :]
        for block in range(a_scales.shape[-1]):
            span = slice(block * BLOCK, (block + 1) * BLOCK)
            scale = a_scales[..., :, block, None] * by_column[..., block, None, :]
            total = total + (a[..., span] @ b[..., span, :]) * scale
    return total
