"""Merges peft's adapters into prepared linears whose scale is a parameter beside the weight.

peft adds an adapter to the stored values, which for int8 rounds it away. So it is given the weight that they stand for,
and the sum is quantized again, as peft itself does for torchao. A packed weight refuses to merge.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutlass_ops.hf.routes import LinearRoute, PackedRoute
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.ops.scales import BLOCK


def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Takes over the merging of `parent`, if it is an adapter around a prepared linear."""
    is_ours = isinstance(getattr(child, "cutlass_ops", None), (LinearRoute, PackedRoute))
    if name == "base_layer" and hasattr(parent, "merge") and is_ours:
        merger = _Merger(parent)
        vars(parent).update(merge=merger.merge, unmerge=merger.unmerge)


nn.modules.module.register_module_module_registration_hook(adopt)  # for the adapters that come after `prepare`


class _Merger:
    def __init__(self, adapter: Any) -> None:
        self.adapter = adapter

    def merge(self, *args: Any, **kwargs: Any) -> None:
        with _dequantized(self.adapter.get_base_layer()):
            type(self.adapter).merge(self.adapter, *args, **kwargs)

    def unmerge(self, *args: Any, **kwargs: Any) -> None:
        with _dequantized(self.adapter.get_base_layer()):
            type(self.adapter).unmerge(self.adapter, *args, **kwargs)


@contextmanager
def _dequantized(layer: Any) -> Iterator[None]:
    """Gives the layer its weight in fp32, and afterwards writes that back in the layer's format."""
    route, stored = layer.cutlass_ops, layer.weight
    if isinstance(stored, PackedWeight):
        raise ValueError(
            "an adapter cannot be merged into a packed weight, whose rounding would lose it; keep it apart"
        )
    if stored.dtype.itemsize > 1:
        yield
        return
    scale, (n, k) = getattr(layer, route.weight_scale).data, stored.shape
    tile = {"tensor": (n, k), "row": (1, k), "block": (BLOCK, BLOCK)}[route.scheme.weights]

    def for_each_weight(scale: Tensor) -> Tensor:
        grid = scale.float().reshape(ceil_div(n, tile[0]), -1)
        return grid.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[:n, :k]

    before = stored.data.float() * for_each_weight(scale)
    layer.weight = nn.Parameter(before.clone(), requires_grad=False)
    try:
        yield
    finally:  # After an error too, as peft may have merged some of its adapters by then.
        merged, layer.weight = layer.weight.data, stored
        if not torch.equal(merged, before):
            largest = torch.finfo(stored.dtype).max if stored.is_floating_point() else 127
            padded = F.pad(merged.abs(), (0, -k % tile[1], 0, -n % tile[0]))
            amax = padded.unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0])).amax((1, 3))
            scale.copy_(_rounded_up(amax.where(amax > 0, largest) / largest, scale.dtype).view_as(scale))
            values = (merged / for_each_weight(scale)).clamp(-largest, largest)
            stored.data.copy_(values if stored.is_floating_point() else values.round())


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale that was rounded down would clip the largest weights of its tile."""
    nearest = scale.to(dtype).float()
    return nearest.where(nearest >= scale, nearest * (1 + torch.finfo(dtype).eps)).to(dtype)
