"""Torch tensors as the plain tuples that stand for a `Strided`."""

from torch import Tensor

ABSENT = (0, 0, 0, 0, 0)


def view(tensor: Tensor | None) -> tuple[int, ...]:
    return ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride(), 0, 0, 0)[:5]


def broadcast_view(tensor: Tensor) -> tuple[int, ...]:
    """With four dimensions, and stride 0 in those of one entry."""
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.data_ptr(), *[0] * (4 - len(strides)), *strides
