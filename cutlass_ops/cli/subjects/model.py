"""One step of a transformers model that is built from its config alone."""

import argparse
import importlib.util
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch

from cutlass_ops.cli.subjects import SubjectError
from cutlass_ops.utils.errors import first_line

log = logging.getLogger("cutlass_ops")

PREFIX = "hf:"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ENCODER_TOKENS = 128


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SubjectError(f"{self.prog}: {message}\n{self.format_usage().strip()}")


def load(name: str, arguments: Sequence[str], device: str) -> Callable[[], None]:
    """Returns a function that compiles and runs one step. The weights are random, or absent on the meta device."""
    options = _parse(arguments)
    for package in ("transformers", *["torchao"] * options.fp8):
        if importlib.util.find_spec(package) is None:
            raise SubjectError(f"This needs {package}: pip install {package}")
    config = _read_config(name)
    if options.layers:
        _keep_layers(config.get_text_config(), options.layers)
    if getattr(config, "quantization_config", None) is not None and not options.fp8:
        log.warning("The checkpoint is quantized, but the model is built in %s. See --fp8.", options.dtype)
    model, is_decoder = _build(config, _DTYPES[options.dtype], device)
    if options.fp8:
        _quantize(model)
    if not is_decoder and options.context:
        raise SubjectError("--context is for a model with a KV cache; this one is an encoder.")
    if max(options.context or 0, options.tokens or 0) > _positions(model) and device != "meta":
        raise SubjectError(f"The model has only {_positions(model)} positions, so it cannot run on more tokens.")

    def run() -> None:
        inputs = (_decoder_inputs if is_decoder else _encoder_inputs)(model, options, torch.device(device))
        with torch.no_grad():
            torch.compile(model)(**inputs)

    return run


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
        return int(text)

    parser = _Parser(prog=f"{PREFIX}MODEL", add_help=False, allow_abbrev=False)
    parser.add_argument("--batch", type=count, default=1)
    parser.add_argument("--tokens", type=count)
    parser.add_argument("--context", type=count)
    parser.add_argument("--layers", type=count)
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16")
    parser.add_argument("--fp8", action="store_true")
    options = parser.parse_args(arguments)
    if options.tokens and options.context and options.tokens > options.context:
        parser.error(f"--tokens {options.tokens} do not fit in --context {options.context}")
    if options.fp8 and options.dtype != "bf16":
        parser.error("--fp8 needs --dtype bf16")
    return options


def _read_config(name: str) -> Any:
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


def _keep_layers(config: Any, layers: int) -> None:
    config.num_hidden_layers = min(layers, config.num_hidden_layers)
    if "layer_types" in vars(config) and config.layer_types:
        config.layer_types = config.layer_types[:layers]


def _build(config: Any, dtype: torch.dtype, device: str) -> tuple[Any, bool]:
    import transformers

    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if getattr(config, "is_encoder_decoder", False) or not (
        is_encoder or kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise SubjectError(
            f"A {config.model_type} model is neither a causal language model nor a text encoder, so its inputs are "
            "unknown. Write a script that compiles and calls it, and explain that."
        )
    maker = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    try:
        with torch.device(device):
            return maker.from_config(config, dtype=dtype, trust_remote_code=False).eval(), not is_encoder
    except Exception as error:
        raise SubjectError(f"Cannot build a {config.model_type} model from the config: {first_line(error)}") from error


def _quantize(model: Any) -> None:
    """Quantizes the linears as torchao's rowwise FP8 does, without `quantize_`, which would ask for a GPU."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.common import KernelPreference
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    recipe = dict(
        granularity=PerRow(), mm_config=Float8MMConfig(use_fast_accum=True), kernel_preference=KernelPreference.TORCH
    )
    linears = [x for x in model.modules() if type(x) is torch.nn.Linear and x is not model.get_output_embeddings()]
    linears = [x for x in linears if x.in_features % 16 == 0 and x.out_features % 16 == 0]
    if not linears:
        raise SubjectError("--fp8 found no torch.nn.Linear to quantize in this model.")
    for linear in linears:
        weight = Float8Tensor.from_hp(linear.weight, act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**recipe), **recipe)
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)


def _encoder_inputs(model: Any, options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    tokens = _random_tokens(model, options.batch, options.tokens or min(_ENCODER_TOKENS, _positions(model)), device)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _decoder_inputs(model: Any, options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Returns the inputs of the step that fills a static cache, as `generate` would pass it."""
    from transformers import StaticCache

    count = options.tokens or 1
    context = options.context or max(count, min(2048, _positions(model)))
    tokens = _random_tokens(model, options.batch, context, device)
    positions = torch.arange(context, device=device).repeat(options.batch, 1)
    shared = {"attention_mask": torch.ones_like(tokens), "past_key_values": StaticCache(model.config, context)}

    def inputs(part: slice) -> dict[str, Any]:
        own = {"input_ids": tokens[:, part].clone(), "position_ids": positions[:, part].clone()}
        return own | shared | {"use_cache": True}

    if count < context:
        # transformers reads its masks on the host unless it is being compiled, and a meta tensor has no values.
        with torch.no_grad(), mock.patch("torch.compiler.is_compiling", return_value=device.type == "meta"):
            model(**inputs(slice(-count)))
    return inputs(slice(-count, None))


def _positions(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2048


def _random_tokens(model: Any, batch: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch, count), device=device)
