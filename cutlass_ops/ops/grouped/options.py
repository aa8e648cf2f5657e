"""The rules for dtypes and options, which are the same for stacked groups and for lists."""

import torch
from torch import Tensor

from cutlass_ops.ops.checks import FP8, HALF, check_activation, check_scaling, checked_out_dtype

OPERAND_DTYPES = (*FP8, *HALF)
SCALE_DTYPES = (torch.float32,)


def partner_dtypes(a: Tensor) -> tuple[torch.dtype, ...]:
    """What `b` may be beside this `a`."""
    return FP8 if a.dtype in FP8 else (a.dtype,)


def result_dtype(operands: torch.dtype, out_dtype: torch.dtype | None) -> torch.dtype:
    return checked_out_dtype(operands, out_dtype)


def check_options(
    operands: torch.dtype,
    has_scale_a: bool,
    has_scale_b: bool,
    activation: str | None,
    out_dtype: torch.dtype | None,
    fast_accum: bool,
) -> torch.dtype:
    """Checks the options, and returns the result's dtype."""
    check_scaling(operands, fast_accum, scale_a=has_scale_a, scale_b=has_scale_b)
    check_activation(activation)
    return result_dtype(operands, out_dtype)
