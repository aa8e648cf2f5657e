"""Computes pointers into tensors inside a kernel."""

import triton
import triton.language as tl

from cutlass_ops.kernels.common.attention.arguments import Strided
from cutlass_ops.kernels.portable.arithmetic import to_fp32


@triton.jit
def at(tensor: Strided, i: tl.tensor, j: tl.tensor = 0, k: tl.tensor = 0) -> tl.tensor:
    """Returns pointers into a `Strided`, by its first three indices."""
    offset = tl.cast(i, tl.int64) * tensor.stride0 + tl.cast(j, tl.int64) * tensor.stride1
    return tensor.address + (offset + tl.cast(k, tl.int64) * tensor.stride2)


@triton.jit
def is_given(tensor: Strided) -> tl.tensor:
    return tensor.address.to(tl.int64) != 0


@triton.jit
def entry_or(tensor: Strided, i: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Loads entries of an optional vector in fp32, or returns `default` if it is absent."""
    return tl.where(is_given(tensor), to_fp32(tl.load(at(tensor, i), mask=is_given(tensor))), default)


@triton.jit
def row_pointers(
    rows: tl.tensor, wanted: tl.tensor, head_size: tl.tensor, dims: tl.constexpr, alignment: tl.constexpr
) -> tl.tuple:
    """Returns pointers to the elements of rows whose starts are aligned to `alignment` bytes, and their mask."""
    run: tl.constexpr = alignment * 8 // rows.dtype.element_ty.primitive_bitwidth
    starts, dim = tl.multiple_of(rows[:, None], [alignment, alignment]), tl.arange(0, dims)[None, :]
    return starts + dim, wanted[:, None] & (dim < head_size // run * run)
