"""Tells per-tensor, rowwise and blockwise scales apart by their shapes.

    blockwise = is_blockwise(of_rows("scale_a", scale_a, a), of_columns("scale_b", scale_b, b))

A shape may have two readings, as `[M, 1]` has where K is one block. They give the same result, and rowwise wins.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from cutlass_ops.kernels.gemm.formats.blockwise import BLOCK
from cutlass_ops.ops.checks import either, refuse_shape

DTYPES = (torch.float32,)

Shapes = dict[str, tuple[int, ...]]  # by the name that an error gives each


class Scale(NamedTuple):
    """A scale argument, with the shapes that it may have besides one value."""

    name: str
    tensor: Tensor
    rowwise: Shapes
    blockwise: Shapes
    batch: tuple[int, ...] = ()  # Dimensions before those shapes must broadcast to these.
    note: str = ""  # ends an error's list of shapes

    def without_blocks(self, reason: str) -> "Scale":
        return self._replace(blockwise={}, note=f" ({reason})")


def block_count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def of_rows(name: str, scale: Tensor, a: Tensor) -> Scale:
    """Describes the scale of `a`, which is `[..., M, K]`."""
    *batch, m, k = a.shape
    rowwise: Shapes = {"[M, 1]": (m, 1), **_one_for_each(batch)}
    return Scale(name, scale, rowwise, {"[M, K/128]": (m, block_count(k))}, tuple(batch))


def of_columns(name: str, scale: Tensor, b: Tensor) -> Scale:
    """Describes the scale of `b`, which is `[..., K, N]`."""
    *batch, k, n = b.shape
    rowwise: Shapes = {"[1, N]": (1, n), **_one_for_each(batch)}
    return Scale(name, scale, rowwise, {"[K/128, N/128]": (block_count(k), block_count(n))}, tuple(batch))


def _one_for_each(batch: Sequence[int]) -> Shapes:
    return {"one for each matrix": (1, 1)} if batch else {}


def is_blockwise(*scales: Scale) -> bool:
    """Returns whether the scales of one call are blockwise. They all are or none is; anything else raises by name."""
    if all(map(_is_rowwise, scales)):
        return False
    if all(map(_is_in_blocks, scales)):
        return True
    _refuse(scales)


def check(scales: Sequence[Scale], fast_accum: bool) -> None:
    if is_blockwise(*scales) and fast_accum:
        raise ValueError("fast_accum is True; it must be False with blockwise scales, which are applied in fp32")


def is_plainly(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Returns whether a tensor has this shape or is one value."""
    count = tensor.numel()
    # A symbolic count is never asked whether it is 1: that would be a guard, or an error if it has no hint.
    return (type(count) is int and count == 1) or (len(given := tensor.shape) == len(shape) and given == shape)


def _is_rowwise(scale: Scale) -> bool:
    return is_plainly(scale.tensor, ()) or _has_one_of(scale, scale.rowwise)


def _is_in_blocks(scale: Scale) -> bool:
    return _has_one_of(scale, scale.blockwise)


def _has_one_of(scale: Scale, shapes: Shapes) -> bool:
    return any(_fits(scale.tensor.shape, shape, scale.batch) for shape in shapes.values())


def _fits(given: Sequence[int], shape: Sequence[int], batch: Sequence[int]) -> bool:
    leading = len(given) - len(shape)
    if not 0 <= leading <= len(batch):
        return False
    # Where plain integers settle it, no symbolic size is compared.
    pairs = sorted(zip(given[leading:], shape, strict=True), key=lambda pair: not isinstance(pair[1], int))
    outer = zip(given[:leading], batch[len(batch) - leading :], strict=True)
    return all(size == wanted for size, wanted in pairs) and all(size == full or size == 1 for size, full in outer)


def _refuse(scales: Sequence[Scale]) -> NoReturn:
    for scale in scales:
        if not _is_rowwise(scale) and not _is_in_blocks(scale):
            is_ambiguous = _could_be_rows_or_columns(scale.tensor, scales)
            note = " (a 1D scale is ambiguous where M = N)" if is_ambiguous else scale.note
            refuse_shape(scale.name, scale.tensor, _accepted(scale) + note)
    in_blocks = next(scale for scale in scales if not _is_rowwise(scale))
    other = next(scale for scale in scales if not _is_in_blocks(scale))
    blocks = either(_named(other.blockwise)) if other.blockwise else "in blocks too"
    refuse_shape(other.name, other.tensor, f"{blocks}, as {in_blocks.name} is blockwise: the two kinds do not mix")


def _could_be_rows_or_columns(tensor: Tensor, scales: Sequence[Scale]) -> bool:
    if tensor.ndim != 1:
        return False
    shapes = [shape for scale in scales for shape in scale.rowwise.values()]
    return (len(tensor), 1) in shapes and (1, len(tensor)) in shapes


def _accepted(scale: Scale) -> str:
    text = either(["one value", *_named(scale.rowwise)])
    if scale.blockwise:
        text += f", or in blocks {either(_named(scale.blockwise))}"
    return f"{text}, after dimensions that broadcast to {list(scale.batch)}" if scale.batch else text


def _named(shapes: Shapes) -> list[str]:
    return [f"{name} = {list(shape)}" for name, shape in shapes.items()]
