"""Launches `quantize` on Hopper."""

import torch
from torch import Tensor

from cutlass_ops.kernels.runtime.target import Target
from cutlass_ops.kernels.sm90.rows import config
from cutlass_ops.kernels.sm90.rows.config import MAX_PEAKS, Scales


def describe(target: Target, m: int, k: int, granularity: str, norm: bool) -> str:
    return f"sm90{'_norm' * norm}_quantize_{granularity}"


def loses_to_stock(target: Target, m: int, k: int, granularity: str, norm: bool) -> str | None:
    if granularity == "tensor" and m > 128:
        return "Inductor's two passes over a whole tensor are as fast with more than 128 rows"
    return None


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
        config.launch(
            Scales.BLOCK if granularity == "block" else Scales.ROW, q, x, norm_weight, eps, scale, zero_scale=zero_scale
        )
        return
    peaks = torch.empty(min(len(x), MAX_PEAKS), dtype=torch.float32, device=x.device)
    for scales in (Scales.MEASURE, Scales.TENSOR):
        config.launch(scales, q, x, None, eps, scale, peaks, zero_scale)
