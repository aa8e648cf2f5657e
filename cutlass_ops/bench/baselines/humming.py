"""Humming's matmuls with 4-bit weights, on the arguments of our calls.

It takes a weight as `[N, K]`, with the first of two codes in a byte's low half, and integers unsigned.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.baselines import Baseline, Calls
from cutlass_ops.ops.packed_weight import PackedWeight


def mixed_mm(ours: Calls) -> Baseline:
    a, weight = ours[0].args
    return Baseline([partial(layer, a) for layer in _layers(weight, len(ours))])


def grouped_mm(ours: Calls) -> Baseline:
    """It gets its contiguous layout, which is ours."""
    a, stack, offs = ours[0].args
    options = {"expert_layout": F.pad(offs, (1, 0)).long(), "compute_config": '{"gemm_type": "grouped_contiguous"}'}
    return Baseline([partial(layer, a, **options) for layer in _layers(stack, len(ours))])


def _layers(weight: PackedWeight, copies: int) -> list[Any]:
    from humming.layer import HummingLayer

    config, tensors = _checkpoint(weight)
    layer = HummingLayer(
        weight.n, weight.k, config, pad_n_to_multiple=256, pad_k_to_multiple=128, num_experts=weight.experts or None,
        torch_dtype=torch.bfloat16,
    ).to(weight.device)  # fmt: skip
    layer.load_from_tensors(tensors)
    layer.transform()
    return [layer, *(copy.deepcopy(layer) for _ in range(copies - 1))]


def _checkpoint(weight: PackedWeight) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the weight's config and its tensors."""
    codes, scales = weight.unpack().mT, weight.scales.mT.contiguous()
    if weight.encoding == "mxfp4":
        return {"quant_method": "mxfp4"}, {"weight": _pairs(codes), "weight_scale": scales}
    tensors = {"weight": _pairs(codes + 8 * weight.signed).view(torch.int32), "weight_scale": scales.bfloat16()}
    if weight.zeros is not None:  # They are packed along N.
        tensors["zero_point"] = _pairs(weight.zeros + 8 * weight.signed).view(torch.int32).mT.contiguous()
    return {"dtype": "uint4", "group_size": weight.group_size, "has_zero_point": weight.zeros is not None}, tensors


def _pairs(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
