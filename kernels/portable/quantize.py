"""Launches `quantize` in Triton, on any card."""

import torch
from torch import Tensor

from cutlass_ops.kernels.portable import rows
from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, m: int, k: int, granularity: str, norm: bool) -> str:
    return f"portable{'_norm' * norm}_quantize_{granularity}"


def loses_to_stock(target: Target, m: int, k: int, granularity: str, norm: bool) -> str | None:
    return "Inductor writes a Triton kernel like ours, and may fuse it with its neighbours"


def launch(
    q: Tensor,
    scale: Tensor,
    x: Tensor,
    granularity: str,
    norm_weight: Tensor | None,
    eps: float,
    zero_scale: float = 1.0,
) -> None:
    """All are 2D and not empty, and `q` and `scale` are contiguous."""
    if granularity != "tensor" or len(x) == 1:
        rows.launch("block" if granularity == "block" else "row", q, x, norm_weight, eps, scale, zero_scale=zero_scale)
        return
    peaks = torch.empty(min(len(x), rows.MAX_PEAKS), dtype=torch.float32, device=x.device)
    for scales in ("measure", "tensor"):
        rows.launch(scales, q, x, None, eps, scale, peaks, zero_scale)
