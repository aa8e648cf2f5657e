"""bitsandbytes' NF4, with or without its double quantization."""

import json

import torch
from torch import Tensor

from cutlass_ops.hf.layers import Quantized
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer
from cutlass_ops.hf.routes import LayoutError
from cutlass_ops.kernels.gemm.formats.nf4 import NF4
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.ops.checks import FLOATS
from cutlass_ops.packing.checkpoints import fields
from cutlass_ops.packing.pack import pack_weight

_STATE = "weight.quant_state.bitsandbytes__nf4"


def reader(settings: Settings) -> Reader:
    if not settings.flag("load_in_4bit", "_load_in_4bit"):
        settings.refuse(["load_in_4bit"], False, "true; LLM.int8 is not read")
    settings.word("bnb_4bit_quant_type", default="fp4", among=["nf4"])
    return _read


def _read(layer: StoredLayer) -> Quantized:
    """The weight is one run of N × K codes, the first of a byte in its high half, and a block may span two rows."""
    n, k, state = layer.n, layer.k, _state(layer)
    if state.get("shape") != [n, k]:
        raise LayoutError(f"its shape is {state.get('shape')}; the model needs {[n, k]}")
    size = state.number("blocksize", among=[2**power for power in range(5, 13)])
    group = max((each for each in NF4.groups if each and size % each == 0 and k % each == 0), default=None)
    if group is None:
        raise LayoutError(f"its rows have {k} weights; they must have a multiple of 32")
    table = layer.take("weight.quant_map", FLOATS, (16,))
    if not torch.allclose(table, table.new_tensor(NF4.values)):
        raise LayoutError("its quant_map is not NF4's")
    octets = layer.take("weight", [torch.uint8, torch.int8, *FLOATS]).flatten().view(torch.uint8)
    if len(octets) != n * k // 2:
        raise LayoutError(f"its weight has {len(octets)} bytes; it must have {n * k // 2}")
    codes = fields(octets.view(n, -1), 4).unflatten(1, (-1, 2)).flip(2).flatten(1)
    scales = _absmax(layer, state, ceil_div(n * k, size)).repeat_interleave(size // group)[: n * k // group]
    return Quantized("bitsandbytes NF4", pack_weight(codes.T, scales.view(n, -1).T, encoding=NF4.name))


def _state(layer: StoredLayer) -> Settings:
    return Settings(json.loads(bytes(layer.take(_STATE, [torch.uint8], (None,)).tolist())), "its quant_state")


def _absmax(layer: StoredLayer, state: Settings, blocks: int) -> Tensor:
    """Under double quantization, each is itself a code of 8 bits, in blocks of their own."""
    if "weight.nested_absmax" not in layer:
        return layer.take("weight.absmax", FLOATS, (blocks,)).float()
    size, offset = (
        state.number("nested_blocksize", among=[2**power for power in range(5, 13)]),
        state.get("nested_offset"),
    )
    if not isinstance(offset, (int, float)):
        state.refuse(["nested_offset"], offset, "a number")
    table = layer.take("weight.nested_quant_map", FLOATS, (256,)).float()
    scales = layer.take("weight.nested_absmax", FLOATS, (ceil_div(blocks, size),)).float()
    codes = layer.take("weight.absmax", [torch.uint8], (blocks,))
    return table[codes.int()] * scales.repeat_interleave(size)[:blocks] + offset
