"""AWQ, in AutoAWQ's "gemm" layout."""

from functools import partial

import torch

from cutlass_ops.hf.layers import Quantized
from cutlass_ops.hf.loading.readers.groups import groups_in_order, pack_groups
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer
from cutlass_ops.ops.checks import FLOATS
from cutlass_ops.packing.checkpoints import awq_integers


def reader(settings: Settings) -> Reader:
    settings.number("bits", "w_bit", default=4, among=[4])
    settings.word("version", "format", "checkpoint_format", default="gemm", among=["gemm"])
    if settings.word("backend") in ("llm-awq", "llmawq"):
        settings.refuse(["backend"], settings.get("backend"), "'autoawq'")
    return partial(read, group_size=settings.number("group_size", "q_group_size", default=128))


def read(layer: StoredLayer, group_size: int) -> Quantized:
    n, k = layer.n, layer.k
    q = awq_integers(layer.take("qweight", [torch.int32], (k, n // 8)))
    scales = layer.take("scales", FLOATS, (None, n))
    zeros = awq_integers(layer.take("qzeros", [torch.int32], (len(scales), n // 8)))
    return Quantized("AWQ int4", pack_groups(q, scales, zeros, groups_in_order(k, group_size, layer.device), 4))
