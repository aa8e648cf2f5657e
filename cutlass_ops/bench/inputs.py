"""Random operands for the kernel suites."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_ops.bench.reference import BLOCK
from cutlass_ops.tuning.timing import rotated

# N and K of one side of Llama-3-8B's MLP, and the rows that it is measured at.
MLP, MLP_ROWS = (14336, 4096), (1, 32, 256, 4096)
_MAX_ROWS_WITH_FLOOR = 256  # Beyond this, arithmetic is the limit.


@dataclass(frozen=True)
class Inputs:
    """Makes a case's tensors. A `mode` is "bf16", or FP8's accumulation: "fast" or "exact"."""

    device: str
    copies: Callable[[int], int] = lambda nbytes: 1  # of an operand, given the bytes that a call reads of it

    def activations(self, m: int, k: int, mode: str) -> Tensor:
        """Returns `[M, K]`. With a weight and the scales, a product is about 1."""
        values = torch.randn(m, k, device=self.device)
        return (values * k**-0.5 if mode == "bf16" else values).to(dtype_of(mode))

    def weight(self, k: int, n: int, mode: str) -> Tensor:
        """Returns `[K, N]` with K innermost, as a linear layer keeps it."""
        return torch.randn(n, k, device=self.device).to(dtype_of(mode)).T

    def around(self, middle: float, *shape: int) -> Tensor:
        return (0.5 + torch.rand(shape, device=self.device)) * middle

    def scales(self, k: int, *shape: int) -> Tensor:
        return self.around(k**-0.25, *shape)

    def rotation(self, *tensors: Tensor, nbytes: int | None = None) -> list[tuple[Tensor, ...]]:
        """Returns the tensors and their copies, to take in turn. A call reads `nbytes` of them, by default all."""
        count = self.copies(nbytes or sum(tensor.nbytes for tensor in tensors))
        return list(zip(*(rotated(tensor, count) for tensor in tensors), strict=True))


def dtype_of(mode: str) -> torch.dtype:
    return torch.bfloat16 if mode == "bf16" else torch.float8_e4m3fn


def tolerance(mode: str, k: int) -> float:
    """Allows for rounding to bf16, and for the FP8 tensor cores' 13 bits over the terms that they sum by themselves."""
    return 2**-8 + math.sqrt({"bf16": 0, "fast": k, "exact": BLOCK}[mode]) * 2**-13


def floor_bytes(a: Tensor, weight_bytes: int, n: int) -> int | None:
    """Returns the bytes that a product with `n` columns of bf16 must move, or None where memory is not the limit."""
    return a.nbytes + weight_bytes + 2 * len(a) * n if len(a) <= _MAX_ROWS_WITH_FLOOR else None
