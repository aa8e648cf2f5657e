"""A transformers model that is built from its config alone."""

from pathlib import Path
from typing import Any

import torch

from cutlass_ops.cli.subjects import PREFIX, SubjectError
from cutlass_ops.utils.errors import first_line


def read_config(name: str) -> Any:
    from transformers import AutoConfig

    path = Path(name).expanduser()
    if not name:
        raise SubjectError(f"{PREFIX} must be followed by a model's id or folder.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise SubjectError(f"The folder {name} has no config.json.")
    if not path.exists() and name.startswith(("/", ".", "~")):
        raise SubjectError(f"The folder {name} does not exist.")
    try:
        return AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
    except Exception as error:  # The hub's client and each config class raise kinds of their own.
        raise SubjectError(f"Cannot read the config of the model {name}: {first_line(error)}") from error


def keep_layers(config: Any, layers: int) -> None:
    config.num_hidden_layers = min(layers, config.num_hidden_layers)
    if "layer_types" in vars(config) and config.layer_types:
        config.layer_types = config.layer_types[:layers]


def maker_of(config: Any) -> Any:
    """Returns the auto class that loads the model: `AutoModel` for a text encoder, one that generates, or None."""
    import transformers

    kind = type(config)
    if not getattr(config, "is_encoder_decoder", False):
        if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            return transformers.AutoModel
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
    return None


def build(config: Any, dtype: torch.dtype, device: str) -> Any:
    """The weights are random, or absent on the meta device."""
    if (maker := maker_of(config)) is None:
        raise SubjectError(
            f"A {config.model_type} model is neither a causal language model nor a text encoder, so its inputs are "
            "unknown. Write a script that compiles and calls it, and explain that."
        )
    try:
        with torch.device(device):
            return maker.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except Exception as error:
        raise SubjectError(f"Cannot build a {config.model_type} model from the config: {first_line(error)}") from error


def take_quantization(config: Any) -> Any:
    """Removes the `quantization_config` from wherever its writer put it, and returns it, or None."""
    places = [vars(each) for each in (config, config.get_text_config(decoder=True))]
    found = [place.pop(key, None) for place in places for key in ("quantization_config", "compression_config")]
    return next(filter(None, found), None)
