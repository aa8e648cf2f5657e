"""Puts tensors into the layouts that the copy engines can read."""

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def has_aligned_rows(tensor: Tensor, alignment: int = ALIGNMENT) -> bool:
    """Whether the last dimension is contiguous, and every run of it starts on an aligned byte."""
    *outer, inner = tensor.stride()
    shape = tensor.shape
    if inner != 1 and shape[-1] != 1:
        return False
    offsets = 0
    for size, stride in zip(shape, outer):  # noqa: B905
        if size != 1:
            offsets |= stride
    return not (tensor.data_ptr() | offsets * tensor.element_size()) % alignment


def copy_with_aligned_rows(tensor: Tensor) -> Tensor:
    *outer, width = tensor.shape
    padded = round_up(max(width, 1), ALIGNMENT // tensor.element_size())
    return torch.empty((*outer, padded), dtype=tensor.dtype, device=tensor.device)[..., :width].copy_(tensor)


def with_aligned_rows(tensor: Tensor, alignment: int = ALIGNMENT) -> Tensor:
    return tensor if has_aligned_rows(tensor, alignment) else copy_with_aligned_rows(tensor)
