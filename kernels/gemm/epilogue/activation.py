"""The activations, each written once for every backend. A formula takes a namespace, such as `torch`, and a value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass_ops.kernels.gemm.epilogue.term import Term

ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda f, x: f.relu(x),
    "gelu": lambda f, x: 0.5 * x * (1.0 + f.erf(x * math.sqrt(0.5))),
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    "gelu_tanh": lambda f, x: x * f.sigmoid(math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)),
    "silu": lambda f, x: x * f.sigmoid(x),
}


def swish(f: Any, x: Any, alpha: float) -> Any:
    """Returns silu of `x`, with a sigmoid that is `alpha` times as steep."""
    return x * f.sigmoid(alpha * x)


@dataclass(frozen=True)
class Activation(Term):
    name: str

    def apply(self, f: Any, x: Any) -> Any:
        return ACTIVATIONS[self.name](f, x)
