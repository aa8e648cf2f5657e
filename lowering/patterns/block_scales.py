"""Scales for each 1x128 of `a` and each 128x128 of `b`.

Dynamic sizes are read by their hints: what ties a scale's size to an operand's is a guard, which no symbol shows.
"""

import torch
from torch import Tensor

from cutlass_ops.lowering.nodes import hints
from cutlass_ops.ops.scales import block_count

_PADDING = 4  # `_scaled_mm_v2` wants each column of the weight's scales to start on 16 bytes.


def are_in_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, may_be_padded: bool = False) -> bool:
    (m, k), (_, n) = hints(a.shape), hints(b.shape)
    depth = block_count(k)
    depths = (depth, depth + -depth % _PADDING) if may_be_padded else (depth,)
    return (
        scale_a.dtype == scale_b.dtype == torch.float32
        and hints(scale_a.shape) == (m, depth)
        and hints(scale_b.shape) in [(rows, block_count(n)) for rows in depths]
    )


def has_block_scales(scale_b: Tensor, b: Tensor) -> bool:
    """Returns whether the scales of a valid call of `scaled_mm` are blockwise."""
    return scale_b.ndim == 2 and hints(scale_b.shape) not in ((1, 1), (1, hints(b.shape)[1]))
