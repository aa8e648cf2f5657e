"""Launches `rms_norm` in Triton, on any card."""

from torch import Tensor

from cutlass_ops.kernels.portable import rows
from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, m: int, k: int) -> str:
    return "portable_norm"


def loses_to_stock(target: Target, m: int, k: int) -> str | None:
    return "Inductor writes a Triton kernel like ours, and may fuse it with its neighbours"


def launch(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """`x` is 2D, and `out` is contiguous."""
    if x.numel() > 0:
        rows.launch("none", out, x, weight, eps)
