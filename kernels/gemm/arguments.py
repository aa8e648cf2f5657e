"""The run-time arguments of a matmul kernel, in CuTe and in Triton.

On the host an address is a tensor, which the launch plan replaces. Inside a kernel every field is a 64-bit integer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.kernels.common.rows import RowRequest
from cutlass_ops.kernels.gemm.combine import CombineArguments
from cutlass_ops.kernels.gemm.epilogue import Epilogue
from cutlass_ops.kernels.gemm.request import Form, Request


class View(NamedTuple):
    """A strided tensor of up to three dimensions. Strides count elements, and 0 broadcasts."""

    address: Any = 0
    row_stride: Any = 0
    column_stride: Any = 0
    group_stride: Any = 0

    def at(self, dtype: torch.dtype, row: Any, column: Any, group: Any) -> Any:
        """Returns the address of an element."""
        offset = self.row_stride * row + self.column_stride * column + self.group_stride * group
        return self.address + offset * dtype.itemsize


ABSENT = View()


class WeightViews(NamedTuple):
    b: View = ABSENT  # [N, K]
    scales: View = ABSENT  # These two belong to the format.
    zeros: View = ABSENT
    operands: tuple[View, ...] = ()  # the epilogue's `column_operands`


class Grouping(NamedTuple):
    """What a grouped matmul adds. The views are of one row."""

    offsets: View = ABSENT
    gather: View = ABSENT
    a_rows: Any = 0  # that a gather picks from
    table: Any = 0  # the address of a list's records


class RowViews(NamedTuple):
    """One step of a prologue. Its outputs are contiguous."""

    x: View = ABSENT
    weight: View = ABSENT
    residual: View = ABSENT
    out: Any = 0
    scale: Any = 0
    eps: Any = 0.0
    zero_scale: Any = 1.0


class GemmArguments(NamedTuple):
    m: Any = 0
    n: Any = 0  # of the output
    k: Any = 0
    groups: Any = 0
    a: View = ABSENT  # [M, K]
    a_scales: View = ABSENT  # belongs to the format
    weights: tuple[WeightViews, ...] = (WeightViews(),)
    out: View = ABSENT
    operands: tuple[View, ...] = ()  # the epilogue's `shared_operands`
    grouping: Grouping = Grouping()
    widths: tuple[Any, ...] = ()  # of the members of a merged matmul
    prologue: tuple[RowViews, ...] = ()
    combine: tuple[CombineArguments, ...] = ()  # one at most


def blank_arguments(epilogue: Epilogue, weights: int = 1, widths: int = 0) -> GemmArguments:
    """Returns arguments of the structure that a kernel with this epilogue reads, with every field 0."""
    weight = WeightViews(operands=(ABSENT,) * len(epilogue.column_operands))
    operands = (ABSENT,) * len(epilogue.shared_operands)
    return GemmArguments(weights=(weight,) * weights, operands=operands, widths=(0,) * widths)


def view_of(tensor: Tensor | None) -> View:
    """Returns the view of a tensor that is broadcast to `[groups, rows, columns]`."""
    if tensor is None:
        return ABSENT
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    group_stride, row_stride, column_stride = [0, 0, 0, *strides][-3:]
    return View(tensor, row_stride, column_stride, group_stride)


def arguments_of(request: Request) -> GemmArguments:
    epilogue = request.epilogue
    weights = tuple(
        WeightViews(
            view_of(weight.data.mT),
            view_of(weight.scales),
            view_of(weight.zeros),
            tuple(view_of(operand.content[index]) for operand in epilogue.column_operands),
        )
        for index, weight in enumerate(request.weights)
    )
    index = request.gather.index if request.gather else None
    return GemmArguments(
        *request.sizes,
        groups=request.groups,
        a=view_of(request.a),
        a_scales=view_of(request.a_scales),
        weights=weights,
        out=view_of(request.out),
        operands=tuple(view_of(operand.content) for operand in epilogue.shared_operands),
        grouping=Grouping(view_of(request.offsets), view_of(index), request.a.shape[-2]),
        widths=request.widths if request.form == Form.MERGED else (),
        prologue=tuple(map(_row_views, request.prologue)),
        combine=(request.combine.arguments,) if request.combine else (),
    )


def _row_views(step: RowRequest) -> RowViews:
    inputs, scale = (view_of(step.x), view_of(step.weight), view_of(step.residual)), step.scale
    return RowViews(*inputs, step.out, 0 if scale is None else scale, float(step.eps), float(step.zero_scale))
