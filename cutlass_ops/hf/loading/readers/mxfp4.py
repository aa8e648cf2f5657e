"""MXFP4, as gpt-oss's experts are stored."""

import torch

from cutlass_ops.hf.layers import Quantized
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer
from cutlass_ops.kernels.gemm.formats.mxfp4 import MXFP4
from cutlass_ops.packing.checkpoints import fields
from cutlass_ops.packing.pack import pack_weight

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def reader(settings: Settings) -> Reader:
    return _read


def _read(layer: StoredLayer) -> Quantized:
    (size,) = MXFP4.groups
    groups = layer.n, layer.k // size
    blocks = layer.take("weight_blocks", [torch.uint8], (*groups, size // 2))
    scales = layer.take("weight_scales", EXPONENTS, groups).view(torch.uint8)
    return Quantized("MXFP4", pack_weight(fields(blocks.flatten(1), 4).T, scales.T, encoding=MXFP4.name))
