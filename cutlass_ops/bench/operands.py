"""Random inputs for the matmul suites, and what may be expected of their products."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

BLOCK = 128
# N and K of one side of Llama-3-8B's MLP, and the rows that it is measured at.
MLP, MLP_ROWS = (14336, 4096), (1, 32, 256, 4096)
# Beyond this many rows arithmetic is the limit, and a bare read says nothing.
_MAX_ROWS_WITH_FLOOR = 256


def activations(m: int, k: int, mode: str, device: str) -> Tensor:
    """`mode` is "bf16", or FP8's accumulation: "fast" or "exact". With its scales, a product is about 1."""
    values = torch.randn(m, k, device=device)
    return (values * k**-0.5).bfloat16() if mode == "bf16" else values.to(torch.float8_e4m3fn)


def weight(k: int, n: int, mode: str, device: str) -> Tensor:
    """`[K, N]` with K innermost, as a linear layer keeps it."""
    return torch.randn(n, k, device=device).to(torch.bfloat16 if mode == "bf16" else torch.float8_e4m3fn).T


def scales(shape: Sequence[int], k: int, device: str) -> Tensor:
    return (0.5 + torch.rand(shape, device=device)) * k**-0.25


def tolerance(mode: str, k: int) -> float:
    """Rounding to bf16, and the FP8 tensor cores' 13 bits over the terms that they sum by themselves."""
    return 2**-8 + math.sqrt({"bf16": 0, "fast": k, "exact": BLOCK}[mode]) * 2**-13


def floor_bytes(a: Tensor, weight_bytes: int, n: int) -> int | None:
    """What a product with `n` columns of bf16 must move."""
    return a.nbytes + weight_bytes + 2 * len(a) * n if len(a) <= _MAX_ROWS_WITH_FLOOR else None
