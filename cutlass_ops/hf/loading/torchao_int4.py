"""torchao's default int4 layout, `Int4Tensor`, whose own matmul needs MSLK."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from cutlass_ops.hf.layers import Quantized, linear_sizes
from cutlass_ops.hf.loading.readers.groups import groups_in_order, pack_groups
from cutlass_ops.hf.loading.stored import naming
from cutlass_ops.hf.routes import LayoutError


def layers(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Quantized]]:
    for name, layer in modules.items():
        kind = type(weight := layer._parameters.get("weight"))
        if kind.__name__ == "Int4Tensor" and kind.__module__.startswith("torchao.") and linear_sizes(layer):
            with naming(name):
                quantized = _read(weight)
            yield name, quantized


def _read(weight: Any) -> Quantized:
    """A byte has two signed values along K, the first in its low half. A weight is `value * scale + zero_point`."""
    if weight.act_pre_scale is not None:
        raise LayoutError("it scales its inputs, as torchao's AWQ does")
    if weight.is_meta:
        raise LayoutError("it is offloaded")
    group, pairs = weight.block_size[-1], weight.qdata.view(torch.int8)
    zeros = -weight.zero_point.float() / weight.scale.float()
    if not zeros.isfinite().all():
        raise LayoutError("it has a scale of 0, or a zero point that is not finite")
    values = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=2).flatten(1)
    groups = groups_in_order(values.shape[1], group, values.device)
    return Quantized(f"torchao int4, groups of {group}", pack_groups(values.T, weight.scale, zeros, groups, 4))
