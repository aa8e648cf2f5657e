"""Argument checks whose errors name the argument, what came and what is accepted."""

from collections.abc import Collection
from typing import Any, NoReturn

import torch

from cutlass_ops.kernels.gemm.epilogue.activation import ACTIVATIONS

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
    for name, value in required.items():
        if not isinstance(value, torch.Tensor):
            refuse_type(name, value, "a tensor")
    for name, value in optional.items():
        if value is not None and not isinstance(value, torch.Tensor):
            refuse_type(name, value, "a tensor or None")


def either(options: Collection[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def as_list(name: str, value: object, may_hold_none: bool = False, accepted: str = "a list of tensors") -> list[Any]:
    if not isinstance(value, (list, tuple, torch.nn.ParameterList)):
        refuse_type(name, value, accepted)
    for i, entry in enumerate(value):
        if not isinstance(entry, torch.Tensor) and not (may_hold_none and entry is None):
            refuse_type(f"{name}[{i}]", entry, "a tensor or None" if may_hold_none else "a tensor")
    return list(value)


def partner_dtypes(a: torch.Tensor) -> tuple[torch.dtype, ...]:
    """Returns the dtypes that a weight may have beside this `a`."""
    return FP8 if a.dtype in FP8 else (a.dtype,)


def check_scaling(operands: torch.dtype, fast_accum: bool, **is_given: bool) -> None:
    """Checks that FP8 operands have each of these scales, and that others have none, and no fast accumulation."""
    is_scaled = operands in FP8
    for name, given in is_given.items():
        if is_scaled and not given:
            raise ValueError(f"{name} is None; it must be given with {operands} operands")
        if given and not is_scaled:
            raise ValueError(f"{name} was given, but {operands} operands take no scales; it must be None")
    if fast_accum and not is_scaled:
        raise ValueError(f"fast_accum is True; it must be False with {operands} operands, which always sum in fp32")


def checked_out_dtype(operands: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return torch.bfloat16 if operands in FP8 else operands
    if out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {either(FLOATS)}")
    return out_dtype


def checked_width(name: str, b: torch.Tensor, k: int, a_name: str = "a") -> int:
    """Returns N of a weight that must be `[K, N]`."""
    if b.ndim != 2 or b.shape[0] != k:
        refuse_shape(name, b, f"[K, N] with K = {k}, as in {a_name}")
    return b.shape[1]


def check_bias(name: str, bias: torch.Tensor | None, n: int, device: torch.device) -> None:
    if bias is not None:
        check_tensor(name, bias, FLOATS, device)
        if bias.ndim > 2 or bias.shape != ((n,) if bias.ndim == 1 else (1, n)):
            refuse_shape(name, bias, f"[N] or [1, N] with N = {n}")


def check_residual(residual: torch.Tensor | None, m: int, n: int, device: torch.device) -> None:
    if residual is not None:
        check_tensor("residual", residual, FLOATS, device)
        if residual.shape != (m, n):
            refuse_shape("residual", residual, f"[M, N] = [{m}, {n}]")
