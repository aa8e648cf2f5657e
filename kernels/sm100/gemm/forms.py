"""The forms of a matmul that have no Blackwell kernel."""

import torch

from cutlass_ops.kernels.runtime.unsupported import UnsupportedError


def why_unsupported(dtype: torch.dtype, blockwise: bool) -> str | None:
    if blockwise:
        return "the Blackwell matmul has no blockwise scales"
    return None if dtype.is_floating_point else "the Blackwell matmul has no int8 operands"


def check_supported(dtype: torch.dtype, blockwise: bool) -> None:
    if reason := why_unsupported(dtype, blockwise):
        raise UnsupportedError(reason)
