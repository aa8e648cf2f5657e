"""Launches `rms_norm` on Hopper."""

from torch import Tensor

from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.rows import config


def describe(target: Target, m: int, k: int) -> str:
    return "sm90_norm"


def loses_to_stock(target: Target, m: int, k: int) -> str | None:
    return None


def launch(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """`x` is 2D, and `out` is contiguous."""
    if x.numel() > 0:
        config.launch(config.Scales.NONE, out, x, weight, eps)
