"""The quantizer by which transformers leaves a checkpoint's quantized tensors to us."""

import logging
import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cutlass_ops.hf.checkpoints import METHOD
from cutlass_ops.hf.layers import Quantized, set_experts, set_linear, stacked
from cutlass_ops.hf.loading.cache_scheme import SCALE_NAME, wanted_cache
from cutlass_ops.hf.loading.readers import reader_for
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.sources import Source, find_sources
from cutlass_ops.hf.loading.stored import Reader, StoredLayer, naming
from cutlass_ops.ops.checks import FLOATS, HALF, either

log = logging.getLogger("cutlass_ops")


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`source` is the checkpoint's own config. `device` takes the quantized layers if there is no `device_map`."""

    def __init__(self, source: Any = None, device: str | None = None, quant_method: str = METHOD) -> None:
        self.source, self.device, self.quant_method = source, device, quant_method


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True
    is_compileable = True
    is_trainable = False

    kv_cache: str | None = None  # as the checkpoint asks
    _loading: tuple[Any, list[str]] | None = None
    _sources: tuple[Source, ...] = ()

    def is_serializable(self, *_: object, **__: object) -> bool:
        log.warning("The layers are in the layout of our kernels, which no checkpoint format has. Keep the original.")
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in HALF:
            raise ValueError(f"dtype is {dtype}; it must be {either(HALF)} for a quantized checkpoint")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: object) -> None:
        self._loading = model, checkpoint_files

    def update_weight_conversions(self, weight_conversions: list[Any], *_: object) -> list[Any]:
        """Takes the quantized weights out of the model. Only here are the checkpoint's names for them known."""
        if self._loading is not None:
            (model, files), self._loading = self._loading, None
            self._sources = tuple(find_sources(model, files, weight_conversions))
            self.kv_cache = wanted_cache(Settings(self.quantization_config.source), files)
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), SCALE_NAME}
            for source in self._sources:
                _reserve(model, source)
        return weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        sources, self._sources = self._sources, ()
        config = self.quantization_config
        places = set(map(str, getattr(model, "hf_device_map", {}).values()))
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("device_map offloads a part of the model; a quantized one must fit on its GPUs")
        by_module: dict[nn.Module, list[tuple[Source, torch.device]]] = defaultdict(list)
        # The largest come first, so that the room to repack them is taken while the device is still empty.
        for source in sorted(sources, key=lambda source: -source.nbytes):
            room = source.module.get_buffer(source.attribute)
            by_module[source.module].append((source, torch.device(config.device or room.device)))
            room.data = room.new_empty(0)
        torch.cuda.empty_cache()
        reader = reader_for(Settings(config.source))
        for module, own in by_module.items():
            first, device = own[0]
            if first.experts:
                stacks = {source.attribute: _read_experts(source, device, reader) for source, _ in own}
                with naming(first.name):
                    set_experts(module, stacks)
            else:
                _load_linear(module, next(first.layers(0, device)), reader, model.config.dtype)


def mark_as_ours(model: Any) -> None:
    """Tells transformers that a loaded model's layers are now ours, so that it does not save them as another format."""
    source: Any = getattr(model.config, "quantization_config", None)
    if not isinstance(source, Config):
        model.config.quantization_config = Config(source.to_dict() if hasattr(source, "to_dict") else source)
        model.hf_quantizer = Quantizer(model.config.quantization_config)
        model.is_quantized, model.quantization_method = True, METHOD


def _reserve(model: Any, source: Source) -> None:
    """Replaces a weight by a buffer that is not loaded, and that tells a `device_map` how much room it will take."""
    module, dtype = source.module, getattr(source.module, source.attribute).dtype
    delattr(module, source.attribute)
    room = torch.empty(source.nbytes // dtype.itemsize, dtype=dtype, device="meta")
    module.register_buffer(source.attribute, room, persistent=False)
    module._is_hf_initialized = True
    model.all_tied_weights_keys.pop(f"{source.name}.{source.attribute}", None)
    anywhere = re.sub(r"\d+", r"\\d+", re.escape(source.name.removeprefix(f"{model.base_model_prefix}.")))
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, rf"(^|\.){anywhere}\."}


def _load_linear(module: Any, stored: StoredLayer, reader: Reader, dtype: torch.dtype) -> None:
    with naming(stored.names[0]):
        if module.bias is not None:  # transformers has loaded it.
            stored.discard("bias")
        stored.discard_zeros("bias")  # AutoGPTQ writes one for every layer.
        if "bias" in stored:
            module.bias = nn.Parameter(stored.take("bias", FLOATS, (stored.n,)).to(dtype))
        set_linear(module, stored.read(reader))


def _read_experts(source: Source, device: torch.device, reader: Reader) -> Quantized:
    def read(stored: StoredLayer) -> Quantized:
        with naming(stored.names[0]):
            stored.discard_zeros("bias")
            return stored.read(reader)

    experts = [list(map(read, source.layers(expert, device))) for expert in range(source.experts)]
    with naming(source.name):
        return stacked(experts)
