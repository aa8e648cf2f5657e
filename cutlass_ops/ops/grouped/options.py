"""The rules for dtypes and options, which are the same for stacked groups and for lists."""

import torch
from torch import Tensor

from cutlass_ops.ops.checks import FLOATS, FP8, HALF, check_activation, either

OPERAND_DTYPES = (*FP8, *HALF)
SCALE_DTYPES = (torch.float32,)


def partner_dtypes(a: Tensor) -> tuple[torch.dtype, ...]:
    """What `b` may be beside this `a`."""
    return FP8 if a.dtype in FP8 else (a.dtype,)


def result_dtype(operands: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (torch.bfloat16 if operands in FP8 else operands)


def check_options(
    operands: torch.dtype,
    has_scale_a: bool,
    has_scale_b: bool,
    activation: str | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> None:
    is_scaled = operands in FP8
    for name, is_given in (("scale_a", has_scale_a), ("scale_b", has_scale_b)):
        if is_scaled and not is_given:
            raise ValueError(f"{name} is None; it must be given with {operands} operands")
        if is_given and not is_scaled:
            raise ValueError(f"{name} was given, but {operands} operands take no scales; it must be None")
    if fast_accum and not is_scaled:
        raise ValueError(f"fast_accum is True; it must be False with {operands} operands, which always sum in fp32")
    check_activation(activation)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {either(FLOATS)}")
