"""Scalar arguments. The other libraries' bindings convert a NumPy value or a tensor of one element, and so do these."""

import operator
from typing import Any

import torch

from cutlass_ops.ops.checks import refuse_type


def as_integer(name: str, value: Any, accepted: str = "an integer") -> Any:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    try:
        return int(operator.index(value))
    except TypeError:
        pass
    refuse_type(name, value, accepted)


def as_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, (str, bytes)):
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            pass
    refuse_type(name, value, "a number")


def as_flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    is_numpy_bool = str(getattr(value, "dtype", None)) == "bool" and value.ndim == 0  # It is no integer.
    return bool(value if is_numpy_bool else as_integer(name, value, "True or False"))


def as_pair(name: str, pair: Any) -> tuple[int, int]:
    try:
        first, second = pair
        return as_integer(name, first), as_integer(name, second)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {pair!r}; it must be two integers") from None
