"""Picks the rows of `a` by index, as an expert picks its tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gather:
    """Row `i` of the output reads row `index[i]` of `a`, and of the operands that follow the rows of `a`.

    A negative index counts from the end, and one that is still out of range reads zeros. CuTe kernels stage the rows
    by `cp.async` (`cute/gather.py`), and Triton's by their pointers.
    """

    index: Tensor  # [M], int32 or int64

    def source_rows(self, rows: int) -> Tensor:
        """Returns the indices counted from the start, with `rows` for every one that is out of range."""
        index = self.index.long()
        index = index.where(index >= 0, index + rows)
        return index.where((index >= 0) & (index < rows), rows)

    def apply(self, tensor: Tensor) -> Tensor:
        """Returns the gathered rows of `tensor`, in plain PyTorch."""
        return torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])[self.source_rows(tensor.shape[0])]
