"""The run-time arguments of a matmul. The fields are ints on the host, and Int64 values inside a kernel.

The host may pass plain tuples of the same shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class View(NamedTuple):
    """A strided tensor of up to three dimensions. Strides count elements, and 0 broadcasts."""

    address: Any = 0
    row_stride: Any = 0
    column_stride: Any = 0
    group_stride: Any = 0

    def at(self, dtype: torch.dtype, row: Any, column: Any, group: Any) -> Any:
        """The address of an element."""
        offset = self.row_stride * row + self.column_stride * column + self.group_stride * group
        return self.address + offset * dtype.itemsize


ABSENT = View()


class Side(NamedTuple):
    """A weight `[K, N]` with what belongs to it. A gated matmul has two."""

    b: View = ABSENT
    scale: View = ABSENT
    bias: View = ABSENT


class GemmArguments(NamedTuple):
    """`a` is `[M, K]`. The epilogue's operands are all views of `[M, N]`, where N is the output's width."""

    m: Any = 0
    n: Any = 0
    k: Any = 0
    groups: Any = 0
    clusters: Any = 0  # how many are launched
    a: View = ABSENT
    scale_a: View = ABSENT
    sides: Sequence[Side] = (Side(),)
    out: View = ABSENT
    residual: View = ABSENT
    out_scale: Any = 0  # an address
