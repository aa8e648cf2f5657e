"""What the launchers of the matmul share: from torch tensors to views that the kernel can read."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import ABSENT, View
from cutlass_ops.kernels.runtime import layout
from cutlass_ops.kernels.runtime.limits import MAX_SIZE

MAX_STRIDE = 2**31 - 2**12  # A gather and a list's record keep strides in 32 bits.


def check_sizes(m: int, n: int, k: int) -> None:
    if max(m, n, k) > MAX_SIZE:
        raise ValueError(f"a and b have M, N, K = {m}, {n}, {k}; each must be at most {MAX_SIZE}")


def is_readable(matrix: Tensor) -> bool:
    """Whether TMA can read it with its last dimension contiguous."""
    rows, columns = matrix.shape[-2:]
    stride = 0 if rows == 1 else matrix.stride(-2)
    return layout.has_aligned_rows(matrix) and (stride == 0 or columns <= stride < MAX_STRIDE // matrix.itemsize)


def is_k_major(operand: Tensor) -> bool:
    """How best to read `[..., rows, K]`. The tensor cores transpose 16-bit operands only."""
    return operand.itemsize == 1 or is_readable(operand) or not is_readable(operand.mT)


def readable(operand: Tensor, k_major: bool) -> Tensor:
    """`[..., rows, K]` in the given layout, copied only if need be."""
    matrix = operand if k_major else operand.mT
    if is_readable(matrix):
        return operand
    matrix = layout.copy_with_aligned_rows(matrix)
    return matrix if k_major else matrix.mT


def in_best_layout(operand: Tensor) -> tuple[Tensor, bool]:
    """`[..., rows, K]` as TMA can read it, and whether that is K-major."""
    if is_readable(operand):
        return operand, True
    k_major = is_k_major(operand)
    return readable(operand, k_major), k_major


def is_aligned_output(out: Tensor) -> bool:
    return is_readable(out) and out.shape[-1] * out.itemsize % layout.ALIGNMENT == 0


def matrix_view(matrix: Tensor | None) -> View:
    """Of `[rows, columns]` or `[groups, rows, columns]`."""
    if matrix is None:
        return ABSENT
    return View(matrix.data_ptr(), matrix.stride(-2), matrix.stride(-1), _group_stride(matrix, 3))


def by_row(vector: Tensor | None) -> View:
    """Of `[M]` or `[groups, M]`."""
    return ABSENT if vector is None else View(vector.data_ptr(), vector.stride(-1), 0, _group_stride(vector, 2))


def by_column(vector: Tensor | None) -> View:
    """Of `[N]` or `[groups, N]`."""
    return ABSENT if vector is None else View(vector.data_ptr(), 0, vector.stride(-1), _group_stride(vector, 2))


def by_columns(vector: Tensor | None, columns: slice) -> View:
    """Of one side's share of `[N]` or `[groups, N]`."""
    if vector is None:
        return ABSENT
    view = by_column(vector)
    address = view.at(vector.dtype, 0, columns.start, 0)
    return View(address, 0, view.column_stride * (columns.step or 1), view.group_stride)


def scale_views(scale_a: Tensor | None, scale_b: Tensor | None, blockwise: bool) -> tuple[View, View]:
    return (matrix_view(scale_a), matrix_view(scale_b)) if blockwise else (by_row(scale_a), by_column(scale_b))


def promotes(dtype: torch.dtype, fast_accum: bool) -> bool:
    """Only the FP8 tensor cores lose terms of a running sum."""
    return dtype.itemsize == 1 and dtype.is_floating_point and not fast_accum


def with_some_k(a: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Operands of zeros to stand for those of an empty K. A tensor map cannot be empty."""
    return a.new_zeros(*a.shape[:-1], 16), *(b.new_zeros(*b.shape[:-2], b.shape[-1], 16).mT for b in weights)


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _group_stride(tensor: Tensor, grouped_ndim: int) -> int:
    return tensor.stride(0) if tensor.ndim == grouped_ndim and tensor.shape[0] > 1 else 0
