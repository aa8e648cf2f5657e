"""`from_pretrained`: transformers' own, for every format that we read, followed by `optimize`."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from cutlass_ops.hf.loading.quantizer import Config
from cutlass_ops.hf.loading.readers import TORCHAO, method_of, reader_for
from cutlass_ops.hf.loading.settings import Settings
from cutlass_ops.hf.loading.sources import QUANTIZED_NAME
from cutlass_ops.hf.optimization import check_cache_choice, optimize
from cutlass_ops.hf.quantizing import check_choice, quantize_weights, why_none_changed
from cutlass_ops.ops.checks import HALF

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_NEED_PLAIN_LAYERS = ("quantization_config", "distributed_config", "tp_plan", "tp_size", "device_mesh")


def from_pretrained(
    name: str | os.PathLike[str], *, weights: str | None = None, kv_cache: str | None = None, **options: Any
) -> Any:
    """Loads a model from the hub or a folder, plain or quantized, and optimizes it. `options` are transformers'.

    Without a `device_map` it goes to the current GPU, if there is one. No quantized weight is ever held widened.
    `weights` is as in `optimize`, and each layer is then quantized on its way to the GPU.
    So is `kv_cache`, which by default follows the checkpoint's own scheme.
    """
    check_choice(weights)
    check_cache_choice(kv_cache)
    name, hub = os.fspath(name), {key: options[key] for key in _HUB_OPTIONS if key in options}
    config, options = _config(name, options)
    device = "cuda" if options.get("device_map") is None and torch.cuda.is_available() else None
    source = _take_quantization_config(config, name, hub)
    if source is not None and method_of(Settings(source)) == TORCHAO:
        config.quantization_config = source
    elif source is not None:
        _hand_to_our_quantizer(config, source, device, options)

    wants_info = options.pop("output_loading_info", False)
    model, info = _model_class(config, options).from_pretrained(
        name, config=config, output_loading_info=True, **options | hub
    )
    _check_is_whole(name, info, is_plain=source is None)
    if weights is not None and (why_not := why_none_changed(quantize_weights(model, weights, device))):
        raise ValueError(f"weights is {weights!r}, but no layer of {name} can be quantized: {why_not}")
    if device:
        model.to(device)
    if kv_cache is None:
        kv_cache = getattr(getattr(model, "hf_quantizer", None), "kv_cache", None)
    optimize(model, kv_cache=kv_cache)
    return (model, info) if wants_info else model


def _config(name: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the model's config, and the options that are not changes to it."""
    options = dict(options)
    given = options.pop("config", name)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    own = {key: options.pop(key) for key in ("dtype", "torch_dtype", "quantization_config") if key in options}
    config, unused = transformers.AutoConfig.from_pretrained(given, return_unused_kwargs=True, **options)
    kept = {key: value for key, value in options.items() if key in unused or key == "trust_remote_code"}
    return config, kept | own


def _take_quantization_config(config: Any, name: str, hub: dict[str, Any]) -> Any:
    """Removes the config from wherever its writer put it, and returns it. A plain checkpoint has None."""
    places = [vars(each) for each in (config, config.get_text_config(decoder=True))]
    found = [place.pop(key, None) for place in places for key in ("quantization_config", "compression_config")]
    if (source := next(filter(None, found), None)) is not None:
        return source.to_dict() if hasattr(source, "to_dict") else source
    for side_file in _SIDE_FILES:
        if path := cached_file(name, side_file, _raise_exceptions_for_missing_entries=False, **hub):
            try:
                source = json.loads(Path(path).read_bytes())
            except ValueError as error:
                raise ValueError(f"{path} is not valid JSON: {error}") from error
            if side_file == "hf_quant_config.json":
                return {"quant_method": "modelopt"}
            # AutoGPTQ names the weights' file after the format.
            file = f"{Settings(source, side_file).get('model_file_base_name') or 'model'}.safetensors"
            if cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub):
                config.transformers_weights = file
            return source
    return None


def _hand_to_our_quantizer(config: Any, source: Any, device: str | None, options: dict[str, Any]) -> None:
    settings = Settings(source)
    reader_for(settings)  # What the config alone rules out is refused before any weight is downloaded.
    for key in _NEED_PLAIN_LAYERS:
        if options.get(key) is not None:
            raise ValueError(f"{key} was given; it must be None for a checkpoint in {method_of(settings)}")
    if all(options.get(key) in (None, "auto") for key in ("dtype", "torch_dtype")):
        options.pop("torch_dtype", None)
        options["dtype"] = config.dtype if config.dtype in HALF else torch.bfloat16
    config.quantization_config = Config(source, device).to_dict()


def _model_class(config: Any, options: dict[str, Any]) -> Any:
    """Returns the class that wrote the checkpoint, or else the causal model for its config."""
    is_remote = options.get("trust_remote_code") and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    written = None if is_remote or not config.architectures else getattr(transformers, config.architectures[0], None)
    return written if written and isinstance(config, written.config_class) else transformers.AutoModelForCausalLM


def _check_is_whole(name: str, info: dict[str, Any], is_plain: bool) -> None:
    """transformers only warns of these, and goes on with random or unscaled weights."""
    scales = [key for key in info["unexpected_keys"] if QUANTIZED_NAME.fullmatch(key.rpartition(".")[2])]
    if is_plain and scales:
        raise ValueError(f"{name} has quantized tensors, such as {min(scales)}, but no quantization_config")
    if missing := sorted(info["missing_keys"]):
        more = f", and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ValueError(f"{name} lacks the tensors {', '.join(missing[:3])}{more}")
