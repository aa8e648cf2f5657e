"""Lets a Triton kernel call the plain Python of `common.epilogue`, and so every activation in `common.activations`.

Triton compiles only its own functions, but it runs a builtin as Python while it traces. A builtin must hand the
tracer to each operation, which the wrappers here do.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from cutlass_ops.kernels.common import epilogue


def _operator(name: str) -> Callable[..., "_Value"]:
    return lambda value, *others: value.apply(getattr(tl.tensor, name), *others)


class _Value:
    def __init__(self, tensor: Any, tracer: Any) -> None:
        self.tensor, self.tracer = tensor, tracer

    def apply(self, function: Callable[..., Any], *others: Any, **options: Any) -> "_Value":
        operands = (other.tensor if isinstance(other, _Value) else other for other in others)
        return _Value(function(self.tensor, *operands, **options, _semantic=self.tracer), self.tracer)

    __add__, __radd__ = _operator("__add__"), _operator("__radd__")
    __sub__, __rsub__ = _operator("__sub__"), _operator("__rsub__")
    __mul__, __rmul__ = _operator("__mul__"), _operator("__rmul__")
    __truediv__, __rtruediv__ = _operator("__truediv__"), _operator("__rtruediv__")
    __neg__ = _operator("__neg__")


class _Functions:
    """The same as `common.device_math` has."""

    @staticmethod
    def relu(x: _Value) -> _Value:
        return x.apply(tl.maximum, 0.0, propagate_nan=tl.PropagateNan.ALL)

    @staticmethod
    def clamp(x: _Value, low: float | None, high: float) -> _Value:
        x = x if low is None else x.apply(tl.maximum, low, propagate_nan=tl.PropagateNan.ALL)
        return x.apply(tl.minimum, high, propagate_nan=tl.PropagateNan.ALL)

    @staticmethod
    def erf(x: _Value) -> _Value:
        return x.apply(tl.erf)

    @staticmethod
    def exp(x: _Value) -> _Value:
        return x.apply(tl.exp)

    @staticmethod
    def sigmoid(x: _Value) -> _Value:
        return 1.0 / (1.0 + _Functions.exp(-x))

    @staticmethod
    def tanh(x: _Value) -> _Value:
        return 1.0 - 2.0 * _Functions.sigmoid(-2.0 * x)


def _builtin(formula: Callable[..., _Value]) -> Any:
    def traced(*arguments: Any, _semantic: Any = None) -> Any:
        plain = (x.value if isinstance(x, tl.constexpr) else x for x in arguments)
        return formula(*(_Value(x, _semantic) if isinstance(x, tl.tensor) else x for x in plain)).tensor

    traced.__dict__[tl.core.TRITON_BUILTIN] = True
    return traced


def _finish(first: _Value, second: _Value | None, *terms: Any) -> _Value:
    return epilogue.finish(_Functions, [first] if second is None else [first, second], *terms)


without_zero_point = _builtin(epilogue.without_zero_point)
affine = _builtin(epilogue.affine)
finish = _builtin(_finish)
