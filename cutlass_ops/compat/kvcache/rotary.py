"""Rotary position embeddings."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Works in fp32 and rounds once. `positions` is `[B, S or 1]`, and is clamped to the tables."""
    half = cos.shape[1]
    rows = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = cos[rows][:, :, None], sin[rows][:, :, None]
    axis = -1 if interleaved else -2
    real, imaginary = x[..., : 2 * half].float().unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis).flatten(-2).to(x.dtype)
    return turned if 2 * half == x.shape[3] else torch.cat([turned, x[..., 2 * half :]], -1)
