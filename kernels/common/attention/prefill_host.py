"""What the launchers of `attention` share, whatever the family of their kernel."""

import math

import torch
from torch import Tensor

_DROPOUT_LEVELS = 2**16


def write_no_keys(out: Tensor, lse: Tensor | None) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-math.inf)


def is_worth_planning(dtype: torch.dtype, head_stride: int, row_stride: int) -> bool:
    """A plan reads the bias once more, which an additive one is worth only if heads or rows share it."""
    return dtype == torch.bool or not (head_stride and row_stride)


def dropout_terms(dropout_p: float) -> tuple[int, float]:
    """The threshold and the factor of `Dropping`."""
    threshold = round(dropout_p * _DROPOUT_LEVELS)
    return threshold, 0.0 if threshold == _DROPOUT_LEVELS else 1 / (1 - dropout_p)
