"""The weighted sum over each token's experts, which ends the last grouped matmul of a layer.

One token's experts differ, so a cluster can take a tile of each and add them up, as it does the parts of a split K.
Several tokens share experts, whose weights would then be read again for each. Their sum is a launch of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_CLUSTER = 8


def fits_a_cluster(tokens: int, terms: int) -> bool:
    return tokens == 1 and 1 < terms <= MAX_CLUSTER


class CombineVariant(NamedTuple):
    """What the sum is compiled for."""

    terms: int
    rows: torch.dtype
    out: torch.dtype
    weights: torch.dtype
    residual: torch.dtype | None


class CombineArguments(NamedTuple):
    """All but the residual are contiguous."""

    tokens: Any = 0
    pairs: Any = 0
    n: Any = 0
    rows: Any = 0
    out: Any = 0
    places: Any = 0
    weights: Any = 0
    residual: Any = 0
    residual_stride: Any = 0


@dataclass(frozen=True)
class Combine:
    """`out[t] = sum(weights[t, j] * rows[places[t, j]] for j) + residual[t]`. A place that is no row adds nothing."""

    out: Tensor  # [T, N]
    rows: Tensor  # [pairs, N]: the matmul's own output
    places: Tensor  # int64 [T, terms]
    weights: Tensor
    residual: Tensor | None

    @property
    def variant(self) -> CombineVariant:
        residual = None if self.residual is None else self.residual.dtype
        return CombineVariant(self.places.shape[1], self.rows.dtype, self.out.dtype, self.weights.dtype, residual)

    @property
    def arguments(self) -> CombineArguments:
        residual = (0, 0) if self.residual is None else (self.residual, self.residual.stride(0))
        tensors = self.rows, self.out, self.places, self.weights
        return CombineArguments._make([len(self.out), *self.rows.shape, *tensors, *residual])
