"""The run-time arguments of a matmul. The fields are ints on the host, and Int64 values inside a kernel.

The host may pass plain tuples of the same shape.
"""

import enum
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
    """A weight `[K, N]` with what belongs to it. A gated matmul has two, and a merged one has one a member."""

    b: View = ABSENT
    scale: View = ABSENT
    bias: View = ABSENT


class Grouping(NamedTuple):
    """What a grouped matmul adds. The views are columns."""

    offsets: View = ABSENT
    gather: View = ABSENT
    a_rows: Any = 0  # that a gather picks from
    row_weight: View = ABSENT
    table: Any = 0  # the address of a list's records


class Form(enum.Enum):
    """What tells one group's matmul from another's."""

    DENSE = "nothing: there is one"
    BATCHED = "an index"
    MERGED = "a weight of its own, and its place along N"
    RAGGED_M = "offsets along M"
    RAGGED_K = "offsets along K"
    LIST = "a record with its own sizes and addresses"


class Record(NamedTuple):
    """One group of a list. A gated weight's second side follows the first along N."""

    m_n: Any = 0  # The fields with two names hold the first in their low 32 bits.
    k_a_stride: Any = 0
    b_stride_out_stride: Any = 0
    scale_strides: Any = 0
    scale_k_strides: Any = 0  # of blockwise scales
    bias_stride: Any = 0
    a: Any = 0
    b: Any = 0
    out: Any = 0
    scale_a: Any = 0
    scale_b: Any = 0
    bias: Any = 0


TENSOR_MAP_BYTES = 128
RECORD_BYTES = 4 * TENSOR_MAP_BYTES  # the fields, then the tensor maps of a and of each side's b


class GemmArguments(NamedTuple):
    """`a` is `[M, K]`. The epilogue's operands are all views of `[M, N]`, where N is the output's width.

    Scales that vary along K are instead `[M, blocks of K]` and `[blocks of K, blocks of N]`.
    """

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
    grouping: Any = ()  # a Grouping, the members' widths if merged, or nothing if dense or batched
    zeros: Sequence[View] = ()  # azp and azp_adj, or the zeros of a packed weight
