"""compressed-tensors, as llm-compressor writes it."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_ops.hf.formats import COMPRESSED_TENSORS, compressed_scheme
from cutlass_ops.hf.layers import Quantized, Scaled
from cutlass_ops.hf.loading.readers.fp8 import ONE_VALUE
from cutlass_ops.hf.loading.readers.groups import as_signed, groups_in_order, pack_groups
from cutlass_ops.hf.loading.readers.mxfp4 import EXPONENTS
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.stored import Reader, StoredLayer
from cutlass_ops.hf.routes import LayoutError, Scheme
from cutlass_ops.kernels.gemm.formats.fp8 import FP8 as WEIGHT_ONLY_FP8
from cutlass_ops.kernels.gemm.formats.mxfp4 import MXFP4
from cutlass_ops.kernels.gemm.formats.nvfp4 import NVFP4
from cutlass_ops.kernels.runtime.layout import ceil_div
from cutlass_ops.ops.checks import FLOATS, FP8, INDICES
from cutlass_ops.ops.packed_layout import BITS
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.checkpoints import fields
from cutlass_ops.packing.pack import pack_weight

_FORMATS = (
    *(f"{x}-quantized" for x in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")),
    "mixed-precision",
)
_ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point")


class Arguments(NamedTuple):
    """How one operand is quantized, under the package's own names."""

    num_bits: int
    type: str
    symmetric: bool
    strategy: str
    group_size: int
    block_structure: Sequence[int]
    dynamic: bool
    is_reordered: bool


class Group(NamedTuple):
    """A config group: the layers that it is for, and their scheme."""

    targets: Sequence[str]
    weights: Arguments
    inputs: Arguments | None


def reader(settings: Settings) -> Reader:
    return partial(_read_by_name, groups=groups_of(settings))


def groups_of(settings: Settings) -> list[Group]:
    if settings.get("config_groups") is None and settings.get("quantization_config"):  # The first releases nest it.
        inner = Settings(settings.get("quantization_config"))
    else:
        inner = settings
    if settings.get("transform_config"):
        raise ValueError("quantization_config has a transform_config; rotated weights are not read")
    sparsity = Settings(settings.get("sparsity_config") or {}, "sparsity_config")
    sparsity.word("format", default="dense", among=["dense"])
    inner.word("format", default="mixed-precision", among=_FORMATS)
    Settings(given := inner.get("config_groups"), "quantization_config's config_groups")
    return [group for name, each in given.items() if (group := group_of(Settings(each, f"config group {name}")))]


def group_of(settings: Settings) -> Group | None:
    """Returns a config group, or None if it leaves the weights as they are. It raises if they cannot be read."""
    if settings.get("weights") is None:
        return None
    settings.word("format", default="mixed-precision", among=_FORMATS)
    described = Settings(settings.get("weights"), f"{settings.name}'s weights")
    kind = described.word("type", default="int", among=["int", "float"])
    described.number("num_bits", default=8, among=BITS)
    given = settings.get("input_activations")
    inputs = None if given is None else _arguments(Settings(given, f"{settings.name}'s input_activations"))
    targets = settings.get("targets") or ["Linear"]
    group = Group([targets] if isinstance(targets, str) else targets, _arguments(described), inputs)
    if kind == "float":
        if not group.weights.symmetric:
            described.refuse(["symmetric"], False, "true for floats")
        if group.weights.num_bits == 4:
            described.number("group_size", among=[*NVFP4.groups, *MXFP4.groups])
    return group


def _arguments(settings: Settings) -> Arguments:
    size, block = settings.number("group_size"), settings.get("block_structure") or ()
    return Arguments(
        settings.number("num_bits", default=8),
        settings.word("type", default="int"),
        settings.flag("symmetric", default=True),
        settings.word("strategy", default="tensor" if size is None else "group" if size > 0 else "channel"),
        size or -1,
        [int(each) for each in (block.split("x") if isinstance(block, str) else block)],
        settings.word("dynamic") == "local" or settings.flag("dynamic"),
        settings.word("actorder") in ("group", "dynamic", "true"),
    )


def scheme_of(group: Group) -> tuple[Scheme, bool] | None:
    """Returns how the inputs are quantized and whether their scale is static, or None if they stay in 16 bits."""
    try:
        return compressed_scheme(group.weights, group.inputs)
    except LayoutError:
        return None


def group_for(names: Sequence[str], groups: list[Group]) -> Group | None:
    """A target that is the layer's name goes before a pattern, and that before a class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 * any(re.match(target.removeprefix("re:"), name) for name in names)
        return 3 if target in names else int(target == "Linear")

    ranks = [max(map(rank, group.targets)) for group in groups]
    return groups[ranks.index(max(ranks))] if any(ranks) else None


def _read_by_name(layer: StoredLayer, groups: list[Group]) -> Quantized:
    if (group := groups[0] if len(groups) == 1 else group_for(layer.names, groups)) is None:
        raise LayoutError("it is quantized, but no config group has it among its targets")
    return read(layer, group)


def read(layer: StoredLayer, group: Group) -> Quantized:
    weights = group.weights
    name = f"{COMPRESSED_TENSORS} {'int' if weights.type == 'int' else 'FP'}{weights.num_bits}"
    if "weight_shape" in layer and (shape := layer.take("weight_shape", INDICES).tolist()) != [layer.n, layer.k]:
        raise LayoutError(f"its weight_shape is {shape}; the model needs {[layer.n, layer.k]}")
    if weights.symmetric:
        layer.discard_zeros("weight_zero_point")
    weight: Any
    if "weight" in layer and (found := scheme_of(group)):
        scheme, is_static = found
        values = layer.take("weight", FP8 if weights.type == "float" else [torch.int8], (layer.n, layer.k))
        scale, input_scale = layer.take("weight_scale", FLOATS), None
        if is_static:
            input_scale = layer.take("input_scale", FLOATS, *ONE_VALUE)
        weight = Scaled(values, scale, scheme, input_scale)
    else:
        weight = (_integers if weights.type == "int" else _fp4 if weights.num_bits == 4 else _fp8)(layer, weights)
        name += "" if group.inputs is None else ", with its inputs left in 16 bits"
    layer.discard(*_ACTIVATION_TENSORS)
    return Quantized(name, weight)


def _fp4(layer: StoredLayer, weights: Arguments) -> PackedWeight:
    n, k, size = layer.n, layer.k, weights.group_size
    codes = fields(layer.take("weight_packed", [torch.uint8], (n, k // 2)), 4).T
    if size in MXFP4.groups:
        exponents = layer.take("weight_scale", EXPONENTS, (n, k // size)).view(torch.uint8)
        return pack_weight(codes, exponents.T, encoding=MXFP4.name)
    scales = layer.take("weight_scale", NVFP4.scales, (n, k // size))
    divisor = layer.take("weight_global_scale", FLOATS, *ONE_VALUE).float()
    return pack_weight(codes, scales.T, encoding=NVFP4.name, column_scales=1 / divisor)


def _fp8(layer: StoredLayer, weights: Arguments) -> PackedWeight:
    values = layer.take("weight", [torch.float8_e4m3fn], (layer.n, layer.k))
    scales, g_idx = _scales(layer, weights)
    return pack_groups(values.T, scales, None, g_idx, 8, WEIGHT_ONLY_FP8.name)


def _integers(layer: StoredLayer, weights: Arguments) -> PackedWeight:
    n, k, bits = layer.n, layer.k, weights.num_bits
    if "weight" in layer:
        q = layer.take("weight", [torch.int8], (n, k))
    else:
        q = _unpacked(layer.take("weight_packed", [torch.int32], (n, ceil_div(k * bits, 32))), bits)[:, :k]
    scales, g_idx = _scales(layer, weights)
    zeros = None
    if not weights.symmetric:
        zeros = layer.take("weight_zero_point", [torch.int32, torch.int8])
        zeros = _unpacked(zeros.mT, bits)[:, :n] if zeros.dtype == torch.int32 else _by_group(zeros, n)
        if zeros.shape != scales.shape:
            raise LayoutError(f"its weight_zero_point holds {zeros.numel()} values for {scales.numel()} scales")
    return pack_groups(q.T, scales, zeros, g_idx, bits)


def _scales(layer: StoredLayer, weights: Arguments) -> tuple[Tensor, Tensor]:
    """Returns the scales as `[groups, N]`, and the group of each row."""
    n, k, size = layer.n, layer.k, weights.group_size if weights.strategy == "group" else -1
    if weights.strategy == "block" and len(weights.block_structure) == 2:
        height, size = weights.block_structure
        scales = layer.take("weight_scale", FLOATS, (ceil_div(n, height), None)).repeat_interleave(height, 0)[:n]
    else:
        scales = layer.take("weight_scale", FLOATS, (n, None), *ONE_VALUE)
    g_idx = groups_in_order(k, size, layer.device)
    if "weight_g_idx" in layer and ((stored := layer.take("weight_g_idx", INDICES, (k,))) != -1).any():
        g_idx = stored
    return _by_group(scales, n), g_idx


def _by_group(table: Tensor, n: int) -> Tensor:
    return table.reshape(1, 1).expand(1, n) if table.numel() == 1 else table.mT


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Each field holds a signed integer plus half its range."""
    return as_signed(fields(words, bits), bits)
