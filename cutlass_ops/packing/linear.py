"""`MixedLinear`: an `nn.Linear` whose weight is packed."""

from typing import Self

import torch
from torch import Tensor, nn

from cutlass_ops.ops import fusable, packed_layout
from cutlass_ops.ops.checks import FLOATS, check_are_tensors, check_tensor, either, refuse_shape, refuse_type
from cutlass_ops.ops.mixed_mm import call_with, mixed_mm
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.pack import pack_weight


class MixedLinear(nn.Module):
    """Stands in for an `nn.Linear` on bf16 or fp16 input, for inference.

    A new one holds zeros, to be replaced by `load_state_dict`: that also sets the bits, the groups and the zero points.
    `dtype` is that of the bias.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
    ) -> None:
        super().__init__()
        packed_layout.check_bits(bits)
        self.in_features, self.out_features = in_features, out_features
        shape, data_dtype = packed_layout.data_like(in_features, out_features, bits, True)
        data = torch.zeros(shape, dtype=data_dtype, device=device)
        scales = torch.zeros(_groups(in_features, group_size), out_features, dtype=torch.float32, device=device)
        self.weight = PackedWeight(data, scales, k=in_features, bits=bits, signed=True)
        self._set_bias(torch.zeros(out_features, dtype=dtype, device=device) if bias else None)

    @classmethod
    def from_packed(cls, weight: PackedWeight, bias: Tensor | None = None) -> Self:
        """A layer that uses this weight and this bias `[N]`, without copying them."""
        if not isinstance(weight, PackedWeight):
            refuse_type("weight", weight, "a PackedWeight")
        if weight.experts:
            raise ValueError(f"weight is a stack of {weight.experts}; it must be [K, N]")
        check_are_tensors({}, {"bias": bias})
        if bias is not None:
            check_tensor("bias", bias, FLOATS, weight.device)
            if bias.shape != (weight.n,):
                refuse_shape("bias", bias, f"[N] = [{weight.n}]")
        layer = cls(weight.k, weight.n, bias=False, device="meta")
        layer.weight = weight.to(weight.device)  # Its own handle on the tensors: moving the layer leaves `weight` be.
        layer._set_bias(bias)
        return layer

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, bits: int = 4, group_size: int | None = 128, symmetric: bool = True
    ) -> Self:
        """Rounds each weight to the nearest step of its group. A `group_size` of None gives a scale a channel."""
        if not isinstance(linear, nn.Linear):
            refuse_type("linear", linear, "an nn.Linear")
        packed_layout.check_bits(bits)
        weight = round_to_nearest(linear.weight.detach().T, bits, _groups(linear.in_features, group_size), symmetric)
        return cls.from_packed(weight, None if linear.bias is None else linear.bias.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        return packed_linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _set_bias(self, bias: Tensor | None) -> None:
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))


def packed_linear(input: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Does for a packed weight what `F.linear` does for a plain one."""
    device_type = input.device.type
    if not input.is_meta and torch.is_autocast_enabled(device_type):
        input = input.to(torch.get_autocast_dtype(device_type))
    # Traced by torch 2.11's Dynamo, `is_exporting()` is always true.
    if torch.compiler.is_compiling() and not torch.compiler._is_exporting_flag:
        return call_with(fusable.MIXED_MM, input, weight, bias, None)
    return mixed_mm(input, weight, bias=bias)


def _groups(k: int, group_size: int | None) -> int:
    if group_size is None:
        return 1
    if group_size not in packed_layout.GROUP_SIZES:
        raise ValueError(f"group_size is {group_size!r}; it must be None, {either(packed_layout.GROUP_SIZES)}")
    if k % group_size:
        raise ValueError(f"group_size is {group_size}; it must be None or divide in_features = {k}")
    return max(k // group_size, 1)


def round_to_nearest(weight: Tensor, bits: int, groups: int, symmetric: bool) -> PackedWeight:
    """Packs a `[K, N]` weight, with each value at the nearest step of its group."""
    k, n = weight.shape
    values = weight.float().reshape(groups, k // groups, n)
    if not values.is_meta and not values.isfinite().all():
        raise ValueError("linear has a weight that is NaN or infinite; it must be finite")
    low, high = packed_layout.integer_range(bits, symmetric)
    least, most = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
    steps = torch.maximum(most, -least) / high if symmetric else (most - least) / high
    scales = _rounded_up(steps, weight.dtype if weight.dtype in FLOATS else torch.float32)
    steps = scales.float().where(scales > 0, 1)
    zeros = torch.zeros_like(steps) if symmetric else (-least / steps).round()
    q = ((values / steps).round() + zeros).clamp(low, high).reshape(k, n).to(packed_layout.code_dtype(symmetric))
    return pack_weight(q, scales[:, 0], None if symmetric else zeros[:, 0].short(), bits=bits)


def _rounded_up(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """A step that was rounded down would clip the largest weights of its group."""
    nearest = steps.to(dtype)
    return nearest.where(nearest >= steps, nearest.nextafter(torch.full_like(nearest, torch.inf)))
