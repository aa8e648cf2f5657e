"""What the launchers of the matmul share: from torch tensors to views that the kernel can read."""

import torch
from torch import Tensor

from cutlass_ops.kernels.common.gemm_arguments import ABSENT, View
from cutlass_ops.kernels.runtime import layout

MAX_SIZE = 2**31 - 2**12  # Coordinates are 32-bit, and run a few tiles past the end.


def check_sizes(m: int, n: int, k: int) -> None:
    if max(m, n, k) > MAX_SIZE:
        raise ValueError(f"a and b have M, N, K = {m}, {n}, {k}; each must be at most {MAX_SIZE}")


def is_readable(matrix: Tensor) -> bool:
    """Whether TMA can read it with its last dimension contiguous."""
    rows, columns = matrix.shape[-2:]
    return layout.has_aligned_rows(matrix) and (rows == 1 or columns <= matrix.stride(-2) < MAX_SIZE // matrix.itemsize)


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


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _group_stride(tensor: Tensor, grouped_ndim: int) -> int:
    return tensor.stride(0) if tensor.ndim == grouped_ndim and tensor.shape[0] > 1 else 0
