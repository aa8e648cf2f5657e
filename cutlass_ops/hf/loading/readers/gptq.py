"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it."""

from functools import partial

import torch

from cutlass_ops.hf.layers import Quantized
from cutlass_ops.hf.loading.readers.groups import as_signed, groups_in_order, pack_groups
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer
from cutlass_ops.hf.routes import LayoutError
from cutlass_ops.ops.checks import FLOATS, INDICES
from cutlass_ops.ops.packed_layout import BITS
from cutlass_ops.packing.checkpoints import GPTQ_FORMATS, gptq_integers


def reader(settings: Settings, version: str | None = None) -> Reader:
    """`version` overrules the config's."""
    default = "marlin" if settings.flag("is_marlin_format") else "gptq"
    bits = settings.number("bits", "wbits", "w_bit", among=BITS)
    return partial(
        read,
        version=version or settings.word("checkpoint_format", "format", default=default, among=GPTQ_FORMATS),
        widths=BITS if settings.get("dynamic") else (bits,),  # GPTQModel can set the bits of each layer.
        group_size=settings.number("group_size", "groupsize", "q_group_size", default=-1),
        is_symmetric=settings.flag("sym"),
        is_reordered=settings.flag("desc_act", "act_order"),
    )


def read(
    layer: StoredLayer, version: str, widths: tuple[int, ...], group_size: int, is_symmetric: bool, is_reordered: bool
) -> Quantized:
    n, k = layer.n, layer.k
    qweight = layer.take("qweight", [torch.int32], *[(k * bits // 32, n) for bits in widths])
    bits = len(qweight) * 32 // k
    scales = layer.take("scales", FLOATS, (None, n))
    qzeros = layer.take("qzeros", [torch.int32], (len(scales), n * bits // 32))
    if "g_idx" in layer or is_reordered:
        g_idx = layer.take("g_idx", INDICES, (k,))
    else:
        g_idx = groups_in_order(k, group_size, layer.device)
    q, zeros = gptq_integers(qweight, qzeros, bits, version)
    name, middle = f"GPTQ int{bits}", 2 ** (bits - 1)
    if is_symmetric and zeros.min() == zeros.max():
        if (zero := int(zeros[0, 0])) == middle:
            return Quantized(name, pack_groups(as_signed(q, bits), scales, None, g_idx, bits))
        if abs(zero - middle) == 1:
            raise LayoutError(
                f"it is symmetric, yet as {version!r} its zero points are {zero}, not {middle}; "
                "the config's checkpoint_format does not match the tensors"
            )
    return Quantized(name, pack_groups(q, scales, zeros, g_idx, bits))
