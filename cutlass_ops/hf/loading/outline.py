"""Gives a model of blank weights the quantized layers that loading it would, by its config and with no checkpoint."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.hf import quantizing
from cutlass_ops.hf.layers import Quantized, Scaled, has_experts, linear_sizes, set_experts, set_linear, stacked
from cutlass_ops.hf.loading.blank import blank, fill_with_blanks
from cutlass_ops.hf.loading.readers import compressed_tensors, method_of, reader_for
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.routes import LayoutError, Scheme
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.ops.scales import block_count
from cutlass_ops.packing.pack import pack_permuted

_E4M3 = torch.float8_e4m3fn
_LEFT_OUT = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules")

Weight = PackedWeight | Scaled  # on the meta device, but for the scale and the bound of its inputs
# From a layer's names in the checkpoint, its N and its K. A layer that is not quantized has None.
Outliner = Callable[[Sequence[str], int, int], Weight | None]


def outline_checkpoint(model: Any, source: Any) -> None:
    """`source` is the checkpoint's `quantization_config`. It raises `ValueError` for a format that is not read.

    The decoder's linears and experts count as quantized, unless the config leaves them out.
    """
    settings = Settings(source)
    reader_for(settings)
    outline, modules = _OUTLINERS[method := method_of(settings)](settings), dict(model.named_modules())
    patterns = [each for key in _LEFT_OUT for each in settings.get(key) or ()]
    patterns += [f"re:{key[2:]}" for key in settings.get("dynamic") or () if key.startswith("-:")]  # GPTQModel's
    for path in list(quantizing.candidates(model, modules)):
        layer = modules[path]
        names = _names_of(path if isinstance(layer, torch.nn.Linear) or linear_sizes(layer) else f"{path}.0.down_proj")
        if any(_names(pattern, name) for pattern in patterns for name in names):
            continue
        if not (has_experts(layer) or linear_sizes(layer)):
            raise LayoutError(f"{path} is a quantized {type(layer).__name__}; only linears and experts are read")
        _set(layer, method, functools.partial(outline, names))


def outline_quantizing(model: Any, weights: str) -> list[str]:
    """As `quantize_weights` on a GPU. Returns the reasons for which layers are left."""
    modules, reasons = dict(model.named_modules()), []

    @functools.cache
    def outline(n: int, k: int) -> Weight:
        return quantizing.quantize_matrix(_meta(n, k, dtype=model.dtype), weights).weight

    for path in list(quantizing.candidates(model, modules)):
        if reason := quantizing.why_left(path, modules, weights):
            reasons.append(reason)
        else:
            _set(modules[path], weights, outline)
    return list(dict.fromkeys(reasons))


def _names_of(path: str) -> list[str]:
    """Checkpoints of a vision-language model differ in what comes before its layers."""
    tail = path[max(path.find("layers."), 0) :]
    return [path, f"model.{tail}", f"language_model.model.{tail}"]


def _names(pattern: str, name: str) -> bool:
    """A pattern is a regular expression, or whole parts of a path, with `*` for any."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), name))
    return bool(re.search(rf"(^|\.){re.escape(pattern).replace(re.escape('*'), '.*')}($|\.)", name))


def _set(layer: Any, name: str, outline: Callable[[int, int], Weight | None]) -> None:
    found = {}
    for attribute, plain in quantizing.weights_of(layer).items():
        if (weight := outline(*plain.shape[-2:])) is not None:
            quantized = stacked([[Quantized(name, weight)]]) if has_experts(layer) else Quantized(name, weight)
            found[attribute] = quantized._replace(weight=_blank(quantized.weight, plain.shape[:-2]))
    if found:
        set_experts(layer, found) if has_experts(layer) else set_linear(layer, found["weight"])


def _blank(weight: Weight, experts: Sequence[int]) -> Weight:
    """Moves it to the CPU. A stack of one expert gets as many as `experts` says."""

    def grown(tensor: Tensor) -> Tensor:
        return tensor.new_ones(*experts, *tensor.shape[1:]) if experts else tensor

    if isinstance(weight, Scaled):
        input_scale = None if weight.input_scale is None else grown(weight.input_scale)
        return replace(
            weight, values=blank(grown(weight.values)), scale=blank(grown(weight.scale)), input_scale=input_scale
        )
    weight = copy.copy(weight)
    weight.experts = sum(experts)
    for name, tensor in list(weight.named_buffers()):
        setattr(weight, name, grown(tensor))
    fill_with_blanks(weight)
    return weight


def _meta(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@functools.cache
def _packed(
    n: int, k: int, bits: int, group: int, encoding: str = "int", has_zeros: bool = False, is_reordered: bool = False
) -> PackedWeight:
    """A `group` of -1 is all of K. A larger one than the kernels take is cut into several."""
    kind = packed_layout.encoding_of(encoding)
    sizes = [size for size in kind.groups if size and group % size == 0 and k % size == 0]
    if not (is_whole := 0 in kind.groups and not 0 < group < k) and not sizes:
        raise LayoutError(f"its groups have {group} of {k} rows, which the kernels do not take")
    groups = 1 if is_whole else k // max(sizes)
    return pack_permuted(
        _meta(k, n, dtype=packed_layout.code_dtype(encoding == "int" and not has_zeros, kind)),
        _meta(groups, n, dtype=torch.float32 if encoding == "nf4" else kind.scales[0]),
        _meta(groups, n, dtype=torch.int16) if has_zeros else None,
        bits,
        _meta(k, dtype=torch.int32) if is_reordered and groups > 1 else None,
        encoding,
        _meta(n, dtype=torch.float32) if kind.has_column_scales else None,
    )


def _scaled(n: int, k: int, scheme: Scheme, is_static: bool = False) -> Scaled:
    shape = {"tensor": (), "row": (n, 1), "block": (block_count(n), block_count(k))}[scheme.weights]
    input_scale = torch.ones(()) if is_static else None
    return Scaled(_meta(n, k, dtype=scheme.dtype), _meta(*shape, dtype=torch.float32), scheme, input_scale)


def _gptq(settings: Settings) -> Outliner:
    bits, group = settings.number("bits", "wbits", "w_bit"), _group_size(settings, -1)
    has_zeros, is_reordered = not settings.flag("sym"), settings.flag("desc_act", "act_order")
    is_reordered &= not settings.flag("static_groups")
    return lambda _, n, k: _packed(n, k, bits, group, "int", has_zeros, is_reordered)


def _awq(settings: Settings) -> Outliner:
    return lambda _, n, k: _packed(n, k, 4, _group_size(settings, 128), has_zeros=True)


def _group_size(settings: Settings, default: int) -> int:
    return settings.number("group_size", "groupsize", "q_group_size", default=default)


def _fp8(settings: Settings) -> Outliner:
    scheme = Scheme("block", "block") if settings.get("weight_block_size") else Scheme("tensor", "row")
    return lambda _, n, k: _scaled(n, k, scheme, settings.word("activation_scheme") == "static")


def _fbgemm(settings: Settings) -> Outliner:
    return lambda _, n, k: replace(_scaled(n, k, Scheme("row", "row", fast_accum=True)), input_bound=torch.ones(1))


def _bitsandbytes(settings: Settings) -> Outliner:
    """It quantizes linears alone, in blocks of 64 that may span two rows."""
    return lambda names, n, k: None if ".experts." in names[0] else _packed(n, k, 4, 64 if k > 64 else 32, "nf4")


def _mxfp4(settings: Settings) -> Outliner:
    return lambda names, n, k: _packed(n, k, 4, 32, "mxfp4") if ".experts." in names[0] else None


def _compressed_tensors(settings: Settings) -> Outliner:
    groups = compressed_tensors.groups_of(settings)

    def outline(names: Sequence[str], n: int, k: int) -> Weight | None:
        if (group := compressed_tensors.group_for(names, groups)) is None:
            return None
        if found := compressed_tensors.scheme_of(group):
            return _scaled(n, k, *found)
        weights = group.weights
        size = {"group": weights.group_size, "tensor_group": weights.group_size}.get(weights.strategy, -1)
        size = weights.block_structure[-1] if weights.strategy == "block" else size
        floats = "fp8" if weights.num_bits == 8 else "nvfp4" if size == 16 else "mxfp4"
        encoding = "int" if weights.type == "int" else floats
        return _packed(n, k, weights.num_bits, size, encoding, not weights.symmetric, weights.is_reordered)

    return outline


_OUTLINERS: dict[str, Callable[[Settings], Outliner]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
}
