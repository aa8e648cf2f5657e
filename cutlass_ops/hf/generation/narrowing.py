"""The cache in FP8. It has no scales: e4m3 keeps the same four bits from 2^-6 up to 448, where it saturates."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def converted(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns keys or values as a cache of this dtype holds them, or as a model of this dtype reads them."""
    if dtype == FP8 and tokens.dtype != FP8:
        return tokens.float().clamp(-LARGEST, LARGEST).to(FP8)
    return tokens.to(dtype) if tokens.dtype == FP8 else tokens


def as_bytes(tokens: Tensor) -> Tensor:
    """Returns FP8 as a view of bytes, since PyTorch's kernels that only move or clear values may lack it."""
    return tokens.view(torch.uint8) if tokens.dtype == FP8 else tokens
