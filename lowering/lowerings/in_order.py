"""An op that tells the graph's fake tensors of the layout that a lowering gives its output.

Inductor's own `force_stride_order` cannot sort symbolic strides on torch 2.11.
"""

import torch
from torch._inductor.lowering import register_lowering

from cutlass_ops.lowering.lowerings.extern import require_order


def _in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The tensor, dense with its dimensions in this order from the outermost."""
    dense = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(len(order))])


_LIBRARY = torch.library.Library("cutlass_ops", "FRAGMENT")
_LIBRARY.define("_in_order(Tensor tensor, int[] order) -> Tensor")
_LIBRARY.impl("_in_order", _in_order, "CompositeExplicitAutograd")
IN_ORDER = torch.ops.cutlass_ops._in_order.default
torch.library.register_fake(IN_ORDER, _in_order, lib=_LIBRARY)
register_lowering(IN_ORDER, type_promotion_kind=None)(require_order)
