"""What every matmul does with its products, described once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_ops.kernels.common.activations import ACTIVATIONS, swish


@dataclass(frozen=True)
class Gate:
    """How a gate differs from `activation(first half) * second half`. A number that is None is left out."""

    interleaved: bool = False  # The sides are the even and the odd columns of one weight.
    limit: float | None = None  # The first side is clamped from above, and the second both ways.
    alpha: float | None = None  # The activation is silu, and becomes `swish`.
    offset: float | None = None  # is added to the second side, after its clamp

    def columns(self, n: int) -> tuple[slice, slice]:
        """Each side's share of a weight's `n` columns."""
        return (slice(0, n, 2), slice(1, n, 2)) if self.interleaved else (slice(0, n // 2), slice(n // 2, n))


PLAIN_GATE = Gate()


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
    gate: Gate = PLAIN_GATE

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


def finish(
    f: Any,
    sides: Sequence[Any],
    activation: str | None,
    residual: Any = None,
    factor: Any = None,
    gate: Gate = PLAIN_GATE,
) -> Any:
    """The output before it is rounded. `f` is a namespace of elementwise functions, as in `activations`."""
    if gate.limit is not None:
        sides = f.clamp(sides[0], None, gate.limit), f.clamp(sides[1], -gate.limit, gate.limit)
    if gate.alpha is not None:
        result = swish(f, sides[0], gate.alpha)
    else:
        result = sides[0] if activation is None else ACTIVATIONS[activation](f, sides[0])
    if len(sides) == 2:
        result = result * (sides[1] if gate.offset is None else sides[1] + gate.offset)
    if residual is not None:
        result = result + residual
    return result if factor is None else result * factor
