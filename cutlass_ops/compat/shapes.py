"""vLLM and FBGEMM take any leading dimensions, and know a vector by its count of values, whatever its shape."""

import math

from torch import Tensor

from cutlass_ops.ops.checks import refuse_shape


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """`[..., K]` as `[M, K]`."""
    if tensor.ndim == 0:
        refuse_shape(name, tensor, "[..., K]")
    return tensor[None] if tensor.ndim == 1 else tensor.flatten(0, -2)


def with_leading_shape(out: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_rows` on the result."""
    return out if like.ndim == 2 else out.view(*like.shape[:-1], out.shape[1])


def as_vector(name: str, tensor: Tensor, shape: tuple[int, ...], each: str) -> Tensor:
    count = math.prod(shape)
    if tensor.numel() != count:
        refuse_shape(name, tensor, f"{count} values, one for each {each}")
    return tensor.reshape(shape)


def as_scale(name: str, scale: Tensor, shape: tuple[int, ...], each: str) -> Tensor:
    count = math.prod(shape)
    if scale.numel() == count:
        return scale.reshape(shape)
    if scale.numel() != 1:
        refuse_shape(name, scale, f"one value, or {count}, one for each {each}")
    return scale.reshape(())
