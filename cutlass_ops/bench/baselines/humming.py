"""Humming's matmuls with 4-bit weights, on the arguments of our calls.

It takes a weight as `[N, K]`, with the first of two codes in a byte's low half, and integers unsigned.
"""

import copy
import json
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.bench.baselines import Baseline, Calls
from cutlass_ops.ops.packed_weight import PackedWeight


def mixed_mm(ours: Calls) -> Baseline:
    a, weight = ours[0].args
    return _calls(a, _layers(weight, len(ours)), "dense")


def grouped_mm(ours: Calls) -> Baseline:
    """It gets its contiguous layout, which is ours."""
    a, stack, offs = ours[0].args
    return _calls(a, _layers(stack, len(ours)), "grouped_contiguous", expert_layout=F.pad(offs, (1, 0)).long())


def _calls(a: Tensor, layers: list[Any], kind: str, **options: Any) -> Baseline:
    """It is given its own table's config for these rows. Otherwise it would compile them all."""
    from humming.tune import get_heuristics_config

    table = get_heuristics_config(layers[0].humming_config, gemm_type=kind)
    config = next(config for fewest, most, config in table if fewest < len(a) <= most)
    options |= {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(config)}
    return Baseline([partial(layer, a, **options) for layer in layers])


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
