"""Joins the two sides of a gated matmul: `activation(gate) * up`. The terms before it apply to each side."""

from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.activation import ACTIVATIONS, swish
from cutlass_ops.kernels.gemm.epilogue.term import Term


@dataclass(frozen=True)
class Gate(Term):
    """The sides are two weights, or the halves of one. A field that is None is left out."""

    interleaved: bool = False  # The sides are the even and the odd columns of one weight.
    limit: float | None = None  # The gate is clamped from above, and up both ways.
    alpha: float | None = None  # The activation is silu, and becomes `swish`.
    offset: float | None = None  # is added to up, after its clamp
    activation: str | None = None

    def columns(self, n: int) -> tuple[slice, slice]:
        """Returns each side's share of the `n` columns of one weight."""
        return (slice(0, n, 2), slice(1, n, 2)) if self.interleaved else (slice(0, n // 2), slice(n // 2, n))

    def apply(self, f: Any, gate: Any, up: Any) -> Any:
        if self.limit is not None:
            gate, up = f.clamp(gate, None, self.limit), f.clamp(up, -self.limit, self.limit)
        if self.alpha is not None:
            gate = swish(f, gate, self.alpha)
        elif self.activation is not None:
            gate = ACTIVATIONS[self.activation](f, gate)
        return gate * (up if self.offset is None else up + self.offset)


PLAIN_GATE = Gate()
