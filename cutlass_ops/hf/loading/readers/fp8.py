"""transformers' own FP8 formats: fine-grained, as DeepSeek's and Qwen's are, and FBGEMM's."""

from functools import partial

import torch

from cutlass_ops.hf.layers import Quantized, Scaled
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer
from cutlass_ops.hf.routes import Scheme
from cutlass_ops.ops.checks import FLOATS, FP8
from cutlass_ops.ops.scales import BLOCK, block_count

ONE_VALUE = (), (1,), (1, 1)
_SCALES = (*FLOATS, torch.float8_e8m0fnu)


def reader(settings: Settings) -> Reader:
    if (block := settings.get("weight_block_size")) is not None and block not in ([BLOCK, BLOCK], (BLOCK, BLOCK)):
        settings.refuse(["weight_block_size"], block, f"[{BLOCK}, {BLOCK}] or null")
    activations = settings.word("activation_scheme", default="dynamic", among=["dynamic", "static"])
    return partial(_read, is_static=activations == "static")


def _read(layer: StoredLayer, is_static: bool) -> Quantized:
    """AutoFP8 names the same scales `weight_scale` and `input_scale`. Both weight scales multiply."""
    n, k = layer.n, layer.k
    values = layer.take("weight", FP8, (n, k))
    blocks = block_count(n), block_count(k)
    name = "weight_scale" if "weight_scale" in layer else "weight_scale_inv"
    scale = layer.take(name, _SCALES, blocks, (n, 1), *ONE_VALUE).float()
    if scale.shape == blocks:
        scheme = Scheme("block", "block")
    else:
        scheme = Scheme("tensor" if scale.numel() == 1 else "row", "row")
    name = "input_scale" if "input_scale" in layer else "activation_scale"
    input_scale = layer.take(name, _SCALES, *ONE_VALUE).float() if is_static else None
    layer.discard(name, "output_scale")  # The latter is for an FP8 cache.
    return Quantized("fine-grained FP8", Scaled(values, scale, scheme, input_scale))


def fbgemm_reader(settings: Settings) -> Reader:
    bound = settings.get("activation_scale_ub")
    if bound is not None and not (isinstance(bound, (int, float)) and bound > 0):
        settings.refuse(["activation_scale_ub"], bound, "a positive number")
    return partial(_read_fbgemm, bound=bound or 1200.0)


def _read_fbgemm(layer: StoredLayer, bound: float) -> Quantized:
    values, scale = layer.take("weight", FP8, (layer.n, layer.k)), layer.take("weight_scale", FLOATS, (layer.n, 1))
    layer.discard("input_scale_ub")
    limit = torch.tensor([bound], dtype=torch.float32, device=layer.device)
    return Quantized("FBGEMM FP8", Scaled(values, scale, Scheme("row", "row", fast_accum=True), input_bound=limit))
