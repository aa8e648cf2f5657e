"""The activations, each written once for every backend.

A formula takes a namespace of elementwise functions and a value. `torch` is such a namespace, and so is
`device_math` inside a kernel; this file imports neither.
"""

import math
from collections.abc import Callable
from typing import Any

Activation = Callable[[Any, Any], Any]


def swish(f: Any, x: Any, alpha: float) -> Any:
    """silu, with a sigmoid that is `alpha` times as steep."""
    return x * f.sigmoid(alpha * x)


ACTIVATIONS: dict[str, Activation] = {
    "relu": lambda f, x: f.relu(x),
    "gelu": lambda f, x: 0.5 * x * (1.0 + f.erf(x * math.sqrt(0.5))),
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    "gelu_tanh": lambda f, x: x * f.sigmoid(math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)),
    "silu": lambda f, x: x * f.sigmoid(x),
}
