"""Argument checks whose errors name the argument, what came and what is accepted."""

from collections.abc import Collection
from typing import NoReturn

import torch

from cutlass_ops.kernels.common.activations import ACTIVATIONS

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)
INDICES = (torch.int32, torch.int64)


def check_tensor(name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype], device: torch.device) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {either(dtypes)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}, with the first argument")


def check_activation(activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it must be None, {either(ACTIVATIONS)}")


def refuse_shape(name: str, tensor: torch.Tensor, accepted: str) -> NoReturn:
    raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {accepted}")


def refuse_type(name: str, value: object, accepted: str) -> NoReturn:
    raise TypeError(f"{name} is of type {type(value).__name__}; it must be {accepted}")


def check_are_tensors(required: dict[str, object], optional: dict[str, object]) -> None:
    """The dispatcher's own error for these is a RuntimeError that quotes the whole schema."""
    for name, value in required.items():
        if not isinstance(value, torch.Tensor):
            refuse_type(name, value, "a tensor")
    for name, value in optional.items():
        if value is not None and not isinstance(value, torch.Tensor):
            refuse_type(name, value, "a tensor or None")


def either(options: Collection[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last
