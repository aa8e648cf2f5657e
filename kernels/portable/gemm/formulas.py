"""Lets a Triton kernel call the plain Python of the epilogue's terms.

Triton compiles only its own functions, but it runs a builtin as Python while it traces. A builtin must hand the
tracer to each operation, which the wrappers here do.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from cutlass_ops.kernels.gemm.epilogue.term import Operand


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
    """The namespace of `common.device_math`, in Triton."""

    @staticmethod
    def to_float32(x: _Value) -> _Value:
        return x.apply(tl.cast, tl.float32)

    @staticmethod
    def to_int64(x: _Value) -> _Value:
        return x.apply(tl.cast, tl.int64)

    @staticmethod
    def reciprocal(x: _Value) -> _Value:
        return x.apply(lambda tensor, **tracer: tl.div_rn(1.0, tensor, **tracer))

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


def apply_epilogue(epilogue: Any, products: Any, shared: Any, columns: Any, _semantic: Any = None) -> Any:
    """Returns the output in fp32. `shared` has the shared operands, and `columns` the column operands of each side."""
    epilogue = epilogue.value if isinstance(epilogue, tl.constexpr) else epilogue

    def load(operand: Operand, side: int) -> _Value:
        if not operand.is_by_column:
            return _Value(shared[epilogue.shared_operands.index(operand)], _semantic)
        return _Value(
            columns[side * len(epilogue.column_operands) + epilogue.column_operands.index(operand)], _semantic
        )

    return epilogue.apply(_Functions, [_Value(x, _semantic) for x in products][: epilogue.sides], load).tensor


apply_epilogue.__dict__[tl.core.TRITON_BUILTIN] = True
