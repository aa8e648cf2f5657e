"""The forms of a matmul that have no Blackwell kernel."""

import torch

from cutlass_ops.kernels.runtime.unsupported import UnsupportedError


def check_supported(dtype: torch.dtype, blockwise: bool) -> None:
    if blockwise:
        raise UnsupportedError("the Blackwell matmul has no blockwise scales")
    if not dtype.is_floating_point:
        raise UnsupportedError("the Blackwell matmul has no int8 operands")
