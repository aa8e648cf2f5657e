"""An op that tells the graph's fake tensors of the padded rows that PyTorch's grouped matmuls return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch.utils._sympy.functions import FloorDiv

from cutlass_ops.kernels.runtime.layout import ALIGNMENT

# A key of a `grouped_mm` node's meta: its lowering pads the rows, and this op then has nothing to copy.
PADS_ROWS = "cutlass_ops_pads_rows"


def padded_layout(device: torch.device, dtype: torch.dtype, sizes: Sequence[Any]) -> ir.FixedLayout:
    step = ALIGNMENT // dtype.itemsize
    pitch = FloorDiv(sizes[-1] + step - 1, step) * step
    return ir.FixedLayout(device, dtype, sizes, ir.FlexibleLayout.contiguous_strides([*sizes[:-1], pitch]))


def _with_padded_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The 2D or 3D tensor, with each row starting a multiple of 16 bytes after the last."""
    step = ALIGNMENT // tensor.itemsize
    pitch = (tensor.shape[-1] + step - 1) // step * step
    strides = (tensor.shape[-2] * pitch, pitch, 1)[-tensor.ndim :]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _lower(tensor: Any) -> Any:
    layout = padded_layout(tensor.get_device(), tensor.get_dtype(), tensor.get_size())
    return ir.ExternKernel.require_exact_strides(tensor, layout.stride)


_LIBRARY = torch.library.Library("cutlass_ops", "FRAGMENT")
_LIBRARY.define("_with_padded_rows(Tensor tensor) -> Tensor")
_LIBRARY.impl("_with_padded_rows", _with_padded_rows, "CompositeExplicitAutograd")
WITH_PADDED_ROWS = torch.ops.cutlass_ops._with_padded_rows.default
torch.library.register_fake(WITH_PADDED_ROWS, _with_padded_rows, lib=_LIBRARY)
register_lowering(WITH_PADDED_ROWS, type_promotion_kind=None)(_lower)
