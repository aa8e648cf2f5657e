"""What every matmul does with its products, described once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_ops.kernels.common.activations import ACTIVATIONS


@dataclass(frozen=True)
class Epilogue:
    """Which terms there are. An optional operand is named by its dtype."""

    out: torch.dtype
    scaled: bool = False
    bias: torch.dtype | None = None
    activation: str | None = None
    gated: bool = False
    residual: torch.dtype | None = None
    row_weight: torch.dtype | None = None
    out_scale: bool = False
    zero_point: bool = False
    channel_scale: torch.dtype | None = None  # a scale_b with no scale_a

    @property
    def sides(self) -> int:
        """How many products make one output."""
        return 2 if self.gated else 1

    @property
    def row_vectors(self) -> dict[str, torch.dtype]:
        """The terms with a value for each row."""
        return _present(
            scale_a=self.scaled and torch.float32, azp=self.zero_point and torch.int32, row_weight=self.row_weight
        )

    @property
    def column_vectors(self) -> dict[str, torch.dtype]:
        """The terms with a value for each column of each side."""
        scale = torch.float32 if self.scaled else self.channel_scale
        return _present(scale_b=scale, azp_adj=self.zero_point and torch.int32, bias=self.bias)


def _present(**dtypes: Any) -> dict[str, torch.dtype]:
    return {name: dtype for name, dtype in dtypes.items() if dtype}


def without_zero_point(product: Any, azp: Any, azp_adj: Any) -> Any:
    """The product of `a - azp`, from that of `a`. It is exact in 64-bit integers, and comes before `affine`."""
    return product - azp * azp_adj


def affine(product: Any, scale_a: Any = None, scale_b: Any = None, bias: Any = None) -> Any:
    """One side, from its product. Here and in `finish`, a term that is None is left out."""
    for scale in (scale_a, scale_b):
        if scale is not None:
            product = product * scale
    return product if bias is None else product + bias


def finish(f: Any, sides: Sequence[Any], activation: str | None, residual: Any = None, factor: Any = None) -> Any:
    """The output before it is rounded. `f` is a namespace of elementwise functions, as in `activations`."""
    result = sides[0] if activation is None else ACTIVATIONS[activation](f, sides[0])
    if len(sides) == 2:
        result = result * sides[1]
    if residual is not None:
        result = result + residual
    return result if factor is None else result * factor
