"""The layouts that the copy engines can read."""

from torch import Tensor

ALIGNMENT = 16  # bytes
COUNTER_BYTES = 8  # of the scratch memory in which CTAs count each other


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def has_aligned_rows(tensor: Tensor, alignment: int = ALIGNMENT) -> bool:
    """Returns whether the last dimension is contiguous, and every run of it starts on an aligned byte."""
    *outer, inner = tensor.stride()
    shape = tensor.shape
    if inner != 1 and shape[-1] != 1:
        return False
    offsets = 0
    for size, stride in zip(shape, outer):  # noqa: B905
        if size != 1:
            offsets |= stride
    return not (tensor.data_ptr() | offsets * tensor.element_size()) % alignment
